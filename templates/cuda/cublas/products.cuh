/* Products through cuBLAS, for any card, type and alignment. */
#pragma once

#include "cuda/common/sums.cuh"

#include <cmath>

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
  return why_failed(cublasGemmEx_64(state.cublas, right.transposed ? CUBLAS_OP_T : CUBLAS_OP_N,
                                    left.transposed ? CUBLAS_OP_T : CUBLAS_OP_N, out.cols, out.rows,
                                    left.cols, &alpha, right.data, kCublasElement, right.stride,
                                    left.data, kCublasElement, left.stride, &beta, out.data,
                                    fp32 ? CUDA_R_32F : kCublasElement, out.stride,
                                    state.compute_type, CUBLAS_GEMM_DEFAULT));
}

#if LAYER_ADAPTER
/* sum (+)= the part of a term that starts at (row, col). */
inline const char *add_thin_term(const tilemlp_queue *queue, const tilemlp_thin_term &whole,
                                 int64_t row, int64_t col, const tilemlp_sum &sum);

#endif
/* out (+)= the part of a product that starts at (row, col). */
inline const char *add_terms(const tilemlp_queue *queue, const tilemlp_product &product,
                             int64_t row, int64_t col, const tilemlp_matrix &out, bool fp32,
                             bool add) {
#if LAYER_ADAPTER
  for (int i = 0; i < TILEMLP_MAX_TERMS && product.thin[i].low.data; i++, add = true) {
    TRY(add_thin_term(queue, product.thin[i], row, col, {out, fp32, add, false, false, {}, 0}));
  }
#endif
  for (int i = 0; i < product.terms; i++) {
    for (int64_t done = 0, depth = 0; done < product.left[i].cols; done += depth, add = true) {
      depth = safe_depth(product.left[i].cols - done);
      TRY(gemm(state_of(queue), part_of(product.left[i], row, out.rows, done, depth),
               part_of(product.right[i], done, depth, col, out.cols), out, fp32, add));
    }
  }
  return nullptr;
}

/* Gives cuBLAS the start of the staging as its workspace: `bytes` of it, as far as that helps. */
inline const char *lend_staging(const tilemlp_queue *queue, int64_t &bytes) {
  const State &state = state_of(queue);
  bytes = std::clamp(bytes - (bytes % kCublasBytes), kCublasBytes, state.advised_workspace);
  return why_failed(cublasSetWorkspace(state.cublas, queue->staging, bytes));
}

inline const char *multiply_directly(const tilemlp_queue *queue, const tilemlp_product &product) {
  const tilemlp_sum &sum = product.sum;
  int64_t lent = queue->staging_bytes;
  TRY(lend_staging(queue, lent));
#if LAYER_BIAS
  if (product.bias) {
    TRY(merge(queue, sum, {{}, static_cast<const Element *>(product.bias), product.bias_scale}));
    return add_terms(queue, product, 0, 0, sum.out, sum.fp32, true);
  }
#endif
  return add_terms(queue, product, 0, 0, sum.out, sum.fp32, sum.add);
}

/* cuBLAS knows no carry, and rounds a 16-bit result in every call. So a sum that takes more than
 * one call passes through fp32 panels in the staging, after cuBLAS's own workspace. */
inline const char *multiply_in_panels(const tilemlp_queue *queue, const tilemlp_product &product) {
  const tilemlp_matrix &out = product.sum.out;
  int64_t lent = queue->staging_bytes / 4;
  TRY(lend_staging(queue, lent));
  const int64_t room = (queue->staging_bytes - lent) / int64_t{sizeof(float)};
  const auto side = static_cast<int64_t>(std::sqrt(static_cast<double>(room)));
  const int64_t across = ceil_div(out.cols, 2 * side);
  const int64_t width = ceil_div<int64_t>(ceil_div(out.cols, across), kChunk) * kChunk;
  const int64_t rows_that_fit = room / width;
  const int64_t height = rows_that_fit - (rows_that_fit % (rows_that_fit < 256 ? kChunk : 128));
  Addend addend{};
  tilemlp_matrix &panel = addend.matrix;
  panel.data = static_cast<char *>(queue->staging) + lent;
  panel.stride = width;
  for (int64_t row = 0; row < out.rows; row += height) {
    for (int64_t col = 0; col < out.cols; col += width) {
      panel.rows = std::min(height, out.rows - row);
      panel.cols = std::min(width, out.cols - col);
      tilemlp_sum sum = product.sum;
      sum.out = part_of(out, row, panel.rows, col, panel.cols);
      if (sum.carry) sum.carry += (row * sum.carry_stride) + col;
#if LAYER_BIAS
      if (product.bias) addend.bias = static_cast<const Element *>(product.bias) + col;
      addend.bias_scale = product.bias_scale;
#endif
      TRY(add_terms(queue, product, row, col, panel, true, false));
      TRY(merge(queue, sum, addend));
    }
  }
  return nullptr;
}

inline bool takes_one_call(const tilemlp_product &product) {
#if LAYER_BIAS
  if (product.bias) return false;
#endif
  const int64_t depth = product.left[0].cols;
  return product.terms == 1 && safe_depth(depth) == depth && !product.sum.add && !product.sum.carry;
}

inline const char *multiply_by_library(const tilemlp_queue *queue, const tilemlp_product *products,
                                       int count) {
  for (const tilemlp_product *product = products; product < products + count; product++) {
    TRY(product->sum.fp32 || takes_one_call(*product) ? multiply_directly(queue, *product)
                                                      : multiply_in_panels(queue, *product));
  }
  return nullptr;
}

} // namespace
