/* The library path's thin terms: low * factor, added to a product's sum before its other terms.
 *
 * Where one call of cuBLAS makes a 16-bit result, the thin term waits in the result itself. That
 * rounds it, but only to its own size, so a small update is not lost. */
#pragma once

#include "cuda/cublas/gemm.cuh"

#include "adapters/mask.h"

namespace {

/* For a sum that does not lie in chunks. */
DEVICE void add_one_by_one(const tilemlp_sum &sum, int64_t row, int64_t col,
                           const float (&values)[kChunk]) {
#pragma unroll
  for (int i = 0; i < kChunk; i++) {
    float value[] = {values[i]};
    if (col + i < sum.out.cols) add_to_sum(sum, row, col + i, value);
  }
}

/* A thread makes a chunk of so many rows, from one read of the factor. */
constexpr int kTermRows = 4;

/* cuBLAS knows no mask. A term is only a rank deep, so plain arithmetic will do. */
__global__ void __launch_bounds__(kPointwiseThreads)
    thin_term_kernel(const tilemlp_sum sum, const tilemlp_thin_term term, bool in_chunks) {
  const tilemlp_matrix &out = sum.out;
  const auto multiply = [&](int64_t nth, int64_t chunk) {
    const int64_t top = nth * kTermRows;
    const int64_t col = chunk * kChunk;
    float totals[kTermRows][kChunk] = {};
    for (int64_t k = 0; k < term.low.cols; k++) {
      const Chunk factor = load_unaligned(at(term.factor, k, col), out.cols - col);
#pragma unroll
      for (int r = 0; r < kTermRows; r++) {
        const auto low = float(*at(term.low, min(top + r, out.rows - 1), k));
#pragma unroll
        for (int i = 0; i < kChunk; i++) totals[r][i] += low * factor[i];
      }
    }
#pragma unroll
    for (int r = 0; r < kTermRows; r++) {
      if (top + r >= out.rows) break;
      const uint64_t key = mask_key(&term.mask, top + r);
#pragma unroll
      for (int i = 0; i < kChunk; i++) {
        if (mask_drops(&term.mask, key, col + i)) totals[r][i] = 0;
      }
      if (in_chunks) {
        add_to_sum(sum, top + r, col, totals[r]);
      } else {
        add_one_by_one(sum, top + r, col, totals[r]);
      }
    }
  };
  for_my_elements(ceil_div<int64_t>(out.rows, kTermRows), ceil_div<int64_t>(out.cols, kChunk),
                  multiply);
}

/* sum (+)= the part of a term that starts at (row, col). The sum has no carry. */
inline const char *add_thin_term(const tilemlp_queue *queue, const tilemlp_thin_term &whole,
                                 int64_t row, int64_t col, const tilemlp_sum &sum) {
  const tilemlp_matrix &out = sum.out;
  const int64_t rank = whole.low.cols;
  const tilemlp_thin_term term = {part_of(whole.low, row, out.rows, 0, rank),
                                  part_of(whole.factor, 0, rank, col, out.cols),
                                  mask_from(whole.mask, row, col)};
  if (!term.mask.threshold && safe_depth(rank) == rank) {
    return gemm(state_of(queue), term.low, term.factor, out, sum.fp32, sum.add);
  }
  return launch(over_matrix(queue, ceil_div<int64_t>(out.rows, kTermRows),
                            ceil_div<int64_t>(out.cols, kChunk)),
                thin_term_kernel, sum, term, lies_in_chunks(out.data, out.stride, out.cols));
}

} // namespace
