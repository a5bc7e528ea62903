/* Products through cuBLAS, for any card, type and alignment. */
#pragma once

#include "cuda/common/pointwise.cuh"

#include <cmath>

namespace {

constexpr cudaDataType kCublasElement = LAYER_BF16   ? CUDA_R_16BF
                                        : LAYER_FP16 ? CUDA_R_16F
                                                     : CUDA_R_32F;

/* The least that cuBLAS asks for. With more, cuBLAS 13.0 gets some weight gradients wrong, probably
 * by splitting them along their depth: 264 x 328 over 4097 tokens, on an H200. */
constexpr int64_t kCublasBytes = 16 << 10;

template <class T>
tilemlp_matrix part_of(const tilemlp_matrix &m, int64_t row, int64_t rows, int64_t col,
                       int64_t cols) {
  return {m.transposed ? at<T>(m, col, row) : at<T>(m, row, col),
          rows,
          cols,
          m.stride,
          m.transposed,
          nullptr};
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
  if (product.bias) STEP(merge(queue, sum, tilemlp_matrix{}, product.bias, product.bias_scale));
  return add_terms(queue, product, 0, 0, sum.out, sum.fp32, sum.add || product.bias);
}

/* cuBLAS knows no carry, and may round a product before it adds it to a 16-bit result. So such sums
 * pass through fp32 panels in the staging, after cuBLAS's own workspace. */
inline const char *multiply_in_panels(const tilemlp_queue *queue, const tilemlp_product &product) {
  const tilemlp_matrix &out = product.sum.out;
  const int64_t room = (queue->staging_bytes - kCublasBytes) / int64_t{sizeof(float)};
  const int64_t side = static_cast<int64_t>(std::sqrt(static_cast<double>(room)));
  const int64_t across = ceil_div(out.cols, 2 * side);
  const int64_t width = ceil_div<int64_t>(ceil_div(out.cols, across), kChunk) * kChunk;
  const int64_t rows_that_fit = room / width;
  const int64_t height = rows_that_fit - (rows_that_fit % (rows_that_fit < 256 ? kChunk : 128));
  for (int64_t row = 0; row < out.rows; row += height) {
    for (int64_t col = 0; col < out.cols; col += width) {
      const tilemlp_matrix panel = {static_cast<char *>(queue->staging) + kCublasBytes,
                                    std::min(height, out.rows - row),
                                    std::min(width, out.cols - col),
                                    width,
                                    false,
                                    nullptr};
      tilemlp_sum sum = product.sum;
      sum.out = part_of<Element>(out, row, panel.rows, col, panel.cols);
      if (sum.carry) sum.carry += (row * sum.carry_stride) + col;
      STEP(add_terms(queue, product, row, col, panel, true, false));
      const Element *bias =
          product.bias ? static_cast<const Element *>(product.bias) + col : nullptr;
      STEP(merge(queue, sum, panel, bias, product.bias_scale));
    }
  }
  return nullptr;
}

inline const char *multiply_by_library(const tilemlp_queue *queue, const tilemlp_product *products,
                                       int count) {
  for (const tilemlp_product *product = products; product < products + count; product++) {
    const tilemlp_sum &sum = product->sum;
    const bool is_plain = product->terms == 1 && !product->bias && !sum.add && !sum.carry;
    STEP(sum.fp32 || is_plain ? multiply_directly(queue, *product)
                              : multiply_in_panels(queue, *product));
  }
  return nullptr;
}

inline const char *open_library(State &state) {
  STEP(cublasCreate(&state.cublas));
  STEP(cublasSetMathMode(state.cublas, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
  if (state.shares_card) STEP(cublasSetSmCountTarget(state.cublas, state.multiprocessors));
  return nullptr;
}

inline const char *begin_with_library(const tilemlp_queue *queue) {
  const State &state = state_of(queue);
  STEP(cublasSetStream(state.cublas, static_cast<cudaStream_t>(queue->stream)));
  if (!queue->staging) return nullptr; /* no tokens */
  return why_failed(cublasSetWorkspace(state.cublas, queue->staging, kCublasBytes));
}

} // namespace
