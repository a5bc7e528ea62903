/* Products through cuBLAS, for any card, type and alignment. */
#pragma once

#include "pointwise.cuh"

#include <cmath>

namespace {

constexpr cudaDataType kCublasElement = LAYER_BF16   ? CUDA_R_16BF
                                        : LAYER_FP16 ? CUDA_R_16F
                                                     : CUDA_R_32F;

template <class T>
tilemlp_matrix part_of(const tilemlp_matrix &m, int64_t row, int64_t rows, int64_t col,
                       int64_t cols) {
  return {m.transposed ? at<T>(m, col, row) : at<T>(m, row, col), rows, cols, m.stride,
          m.transposed};
}

/* out (+)= the part of a product that starts at (row, col). cuBLAS is column-major, so it computes
 * the transpose, with the factors swapped. */
inline const char *add_terms(const tilemlp_queue *queue, const tilemlp_product &product,
                             int64_t row, int64_t col, const tilemlp_matrix &out, bool fp32,
                             bool add) {
  const State &state = state_of(queue);
  for (int i = 0; i < product.terms; i++) {
    const int64_t depth = product.left[i].cols;
    const tilemlp_matrix left = part_of<Element>(product.left[i], row, out.rows, 0, depth);
    const tilemlp_matrix right = part_of<Element>(product.right[i], 0, depth, col, out.cols);
    const float alpha = 1;
    const float beta = add || i > 0 ? 1 : 0;
    STEP(cublasGemmEx_64(
        state.cublas, right.transposed ? CUBLAS_OP_T : CUBLAS_OP_N,
        left.transposed ? CUBLAS_OP_T : CUBLAS_OP_N, out.cols, out.rows, depth, &alpha, right.data,
        kCublasElement, right.stride, left.data, kCublasElement, left.stride, &beta, out.data,
        fp32 ? CUDA_R_32F : kCublasElement, out.stride, state.compute_type, CUBLAS_GEMM_DEFAULT));
  }
  return nullptr;
}

inline const char *multiply_directly(const tilemlp_queue *queue, const tilemlp_product &product) {
  const tilemlp_sum &sum = product.sum;
  STEP(cublasSetWorkspace(state_of(queue).cublas, queue->staging, queue->staging_bytes));

  /* The bias goes in first, so that the product is rounded with it. */
  if (product.bias) STEP(merge(queue, sum, tilemlp_matrix{}, product.bias, product.bias_scale));
  return add_terms(queue, product, 0, 0, sum.out, sum.fp32, sum.add || product.bias);
}

/* cuBLAS knows no carry, so such a sum passes through fp32 panels in half of the staging. */
inline const char *multiply_in_panels(const tilemlp_queue *queue, const tilemlp_product &product) {
  const tilemlp_matrix &out = product.sum.out;
  const int64_t half = queue->staging_bytes / 512 * 256;
  STEP(cublasSetWorkspace(state_of(queue).cublas, queue->staging, half));

  const int64_t room = half / int64_t{sizeof(float)};
  const int64_t side = static_cast<int64_t>(std::sqrt(static_cast<double>(room))) / 64 * 64;
  const int64_t width = std::min(side, ceil_div<int64_t>(out.cols, kChunk) * kChunk);
  const int64_t height = room / width / kChunk * kChunk;
  for (int64_t row = 0; row < out.rows; row += height) {
    for (int64_t col = 0; col < out.cols; col += width) {
      const tilemlp_matrix panel = {static_cast<char *>(queue->staging) + half,
                                    std::min(height, out.rows - row),
                                    std::min(width, out.cols - col), width, false};
      tilemlp_sum sum = product.sum;
      sum.out = part_of<Element>(out, row, panel.rows, col, panel.cols);
      if (sum.carry) sum.carry += (row * sum.carry_stride) + col;
      STEP(add_terms(queue, product, row, col, panel, true, false));
      STEP(settle(queue, &sum, &panel));
    }
  }
  return nullptr;
}

inline const char *multiply_by_library(const tilemlp_queue *queue, const tilemlp_product *products,
                                       int count) {
  for (const tilemlp_product *product = products; product < products + count; product++) {
    const bool rounds_twice = !product->sum.fp32 && product->round_once && product->terms > 1;
    const bool in_panels = product->sum.carry || rounds_twice;
    STEP(in_panels ? multiply_in_panels(queue, *product) : multiply_directly(queue, *product));
  }
  return nullptr;
}

} // namespace
