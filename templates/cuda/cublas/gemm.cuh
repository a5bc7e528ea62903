/* One call to cuBLAS. */
#pragma once

#include "cuda/common/sums.cuh"

namespace {

#if LAYER_BF16
constexpr cudaDataType kCublasElement = CUDA_R_16BF;
#elif LAYER_FP16
constexpr cudaDataType kCublasElement = CUDA_R_16F;
#else
constexpr cudaDataType kCublasElement = CUDA_R_32F;
#endif

/* The least workspace that cuBLAS asks for. */
constexpr int64_t kCublasBytes = 16 << 10;

/* One of cuBLAS's algorithms for deep sums drops the terms after the last multiple of this
 * (versions 12.8 to 13.2). So it gets those terms in a call of their own. */
constexpr int64_t kSafeDepth = 64;

/* How many of a sum's terms go into the next call. */
constexpr int64_t safe_depth(int64_t depth) {
  return depth < kSafeDepth ? depth : depth - (depth % kSafeDepth);
}

/* Whether one call gives a product's sum, rounded once. cuBLAS knows no carry. */
inline bool is_one_call(const tilemlp_product &product) {
#if LAYER_ADAPTER
  /* A thin term waits in the result, where it would be rounded together with what is there. */
  if (product.thin[0].low.data && product.sum.add) return false;
#if LAYER_BIAS
  if (product.thin[0].low.data && product.bias) return false;
#endif
#endif
  const int64_t depth = product.left[0].cols;
  return product.terms == 1 && safe_depth(depth) == depth && !product.sum.carry;
}

inline cublasOperation_t operation_on(const tilemlp_matrix &m) {
  return m.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

inline tilemlp_matrix part_of(tilemlp_matrix m, int64_t row, int64_t rows, int64_t col,
                              int64_t cols) {
  m.data = m.transposed ? at(m, col, row) : at(m, row, col);
  m.rows = rows;
  m.cols = cols;
  return m;
}

/* out (+)= left * right. cuBLAS is column-major, so it computes the transpose. */
inline const char *gemm(const State &state, const tilemlp_matrix &left, const tilemlp_matrix &right,
                        const tilemlp_matrix &out, bool fp32, bool add, float alpha = 1) {
  const float beta = add ? 1 : 0;
  return why_failed(cublasGemmEx_64(state.cublas, operation_on(right), operation_on(left), out.cols,
                                    out.rows, left.cols, &alpha, right.data, kCublasElement,
                                    right.stride, left.data, kCublasElement, left.stride, &beta,
                                    out.data, fp32 ? CUDA_R_32F : kCublasElement, out.stride,
                                    state.compute_type, CUBLAS_GEMM_DEFAULT));
}

} // namespace
