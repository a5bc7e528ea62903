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
constexpr int64_t kFloatBytes = sizeof(float);

/* One of cuBLAS's algorithms for deep sums drops the terms after the last multiple of this
 * (versions 12.8 to 13.2). So it gets those terms in a call of their own. */
constexpr int64_t kSafeDepth = 64;

/* How many of a sum's terms go into the next call. */
constexpr int64_t safe_depth(int64_t depth) {
  return depth < kSafeDepth ? depth : depth - (depth % kSafeDepth);
}

inline tilemlp_matrix part_of(const tilemlp_matrix &m, int64_t row, int64_t rows, int64_t col,
                              int64_t cols) {
  return {m.transposed ? at(m, col, row) : at(m, row, col), rows, cols, m.stride, m.transposed};
}

/* out (+)= left * right. cuBLAS is column-major, so it computes the transpose. */
inline const char *gemm(const State &state, const tilemlp_matrix &left, const tilemlp_matrix &right,
                        const tilemlp_matrix &out, bool fp32, bool add, float alpha = 1) {
  const float beta = add ? 1 : 0;
  return why_failed(cublasGemmEx_64(state.cublas, right.transposed ? CUBLAS_OP_T : CUBLAS_OP_N,
                                    left.transposed ? CUBLAS_OP_T : CUBLAS_OP_N, out.cols, out.rows,
                                    left.cols, &alpha, right.data, kCublasElement, right.stride,
                                    left.data, kCublasElement, left.stride, &beta, out.data,
                                    fp32 ? CUDA_R_32F : kCublasElement, out.stride,
                                    state.compute_type, CUBLAS_GEMM_DEFAULT));
}

} // namespace
