/* The library path's thin products. Each is summed in fp32 in the staging, and then rounded once.
 */
#pragma once

#include "cuda/cublas/products.cuh"

namespace {

/* to = from, with zeros for what the mask drops. The rows of `to` are whole chunks. */
__global__ void __launch_bounds__(kPointwiseThreads)
    dropout_kernel(const tilemlp_matrix from, const tilemlp_matrix to, const tilemlp_mask mask) {
  for_my_elements(to.rows, to.stride / kChunk, [&](int64_t row, int64_t chunk) {
    const int64_t col = chunk * kChunk;
    const uint64_t key = mask_key(&mask, row);
    Chunk values = load_unaligned(at(from, row, col), from.cols - col);
    const auto left = [&](int i) { return mask_drops(&mask, key, col + i) ? 0.0F : values[i]; };
#pragma unroll
    for (int i = 0; i < kChunk; i += 2) values.set_pair(i, left(i), left(i + 1));
    store_chunk(at(to, row, col), values);
  });
}

inline tilemlp_matrix matrix_in(void *space, int64_t rows, int64_t cols) {
  return {space, rows, cols, ceil_div<int64_t>(cols, kChunk) * kChunk, false};
}

/* A thin product's result is the rank by one axis of its wide operand, here called its length. The
 * other axis is summed. The staging is in quarters: cuBLAS's workspace, a stretch of the result,
 * and two for what dropout leaves of a part of the wide operand. */
class ThinProduct {
public:
  ThinProduct(const tilemlp_queue *queue, const tilemlp_thin_product &product)
      : queue(queue), product(product), is_low(product.form == TILEMLP_LOW),
        rank(is_low ? product.thin.rows : product.thin.cols),
        quarter(queue->staging_bytes / 4 / kCublasBytes * kCublasBytes) {}

  const char *multiply() const {
    int64_t lent = quarter;
    TRY(lend_staging(queue, lent));
    const int64_t length = is_low ? product.wide.rows : product.wide.cols;
    int64_t most = quarter / int64_t{sizeof(float)} / (ceil_div<int64_t>(rank, kChunk) * kChunk);
    if (product.mask.threshold) most = std::min(most, copy_room() / kSafeDepth);
    most -= most % kChunk;
    for (int64_t start = 0; start < length; start += most) {
      TRY(multiply_stretch({start, std::min(most, length - start)}));
    }
    return nullptr;
  }

private:
  const tilemlp_queue *queue;
  const tilemlp_thin_product &product;
  bool is_low;
  int64_t rank, quarter;

  void *staging(int quarters) const {
    return static_cast<char *>(queue->staging) + (quarters * quarter);
  }

  int64_t copy_room() const { return 2 * quarter / int64_t{sizeof(Element)}; }

  const char *multiply_stretch(tilemlp_range along) const {
    const bool lies_across = product.form == TILEMLP_A_GRAD;
    tilemlp_sum sum = product.sum;
    const int64_t row = lies_across ? 0 : along.start;
    const int64_t col = lies_across ? along.start : 0;
    const tilemlp_matrix total = lies_across ? matrix_in(staging(1), rank, along.count)
                                             : matrix_in(staging(1), along.count, rank);
    const int64_t element_bytes = sum.fp32 ? sizeof(float) : sizeof(Element);
    sum.out = {static_cast<char *>(sum.out.data) + (((row * sum.out.stride) + col) * element_bytes),
               total.rows, total.cols, sum.out.stride, false};
    if (sum.carry) sum.carry += (row * sum.carry_stride) + col;

    const int64_t depth = is_low ? product.wide.cols : product.wide.rows;
    const int64_t padded = ceil_div<int64_t>(along.count, kChunk) * kChunk;
    const int64_t most = product.mask.threshold ? copy_room() / padded : depth;
    for (tilemlp_range summed{}; summed.start < depth; summed.start += summed.count) {
      summed.count = safe_depth(std::min(most, depth - summed.start));
      TRY(add_part(total, is_low ? along : summed, is_low ? summed : along, summed.start > 0));
    }
    return merge(queue, sum, Addend{total});
  }

  const char *add_part(const tilemlp_matrix &total, tilemlp_range tokens, tilemlp_range cols,
                       bool add) const {
    tilemlp_matrix wide = part_of(product.wide, tokens.start, tokens.count, cols.start, cols.count);
    if (product.mask.threshold) {
      const tilemlp_matrix copy = matrix_in(staging(2), wide.rows, wide.cols);
      TRY(launch(over_matrix(queue, copy.rows, copy.stride / kChunk), dropout_kernel, wide, copy,
                 mask_from(product.mask, tokens.start, cols.start)));
      wide = copy;
    }
    const State &state = state_of(queue);
    if (is_low) {
      const tilemlp_matrix factor = part_of(product.thin, 0, rank, cols.start, cols.count);
      return gemm(state, wide, tilemlp_transposed(factor), total, true, add, product.scale);
    }
    const tilemlp_matrix low = part_of(product.thin, tokens.start, tokens.count, 0, rank);
    return product.form == TILEMLP_A_GRAD
               ? gemm(state, tilemlp_transposed(low), wide, total, true, add)
               : gemm(state, tilemlp_transposed(wide), low, total, true, add);
  }
};

inline const char *multiply_thin_by_library(const tilemlp_queue *queue,
                                            const tilemlp_thin_product *products, int count) {
  for (int i = 0; i < count; i++) TRY(ThinProduct(queue, products[i]).multiply());
  return nullptr;
}

} // namespace
