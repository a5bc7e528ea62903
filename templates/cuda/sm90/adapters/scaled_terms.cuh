/* Adapters' terms in FP8's G, U and dA. A term has 16 bits and no scales, so the sum of codes takes
 * its scales first, as Y's does. */
#pragma once

#include "cuda/sm90/adapters/terms.cuh"
#include "cuda/sm90/fp8/sum.cuh"

namespace {

template <int kCount, bool kMasked> struct ScaledTerms : SideBySideTerms<kCount, kMasked> {
  const float *row_scales, *col_scales[kCount];
  int rows, cols; /* of each product */

  const char *fill(const tilemlp_queue *queue, const tilemlp_product *products) {
    row_scales = products->row_scales;
    for (int i = 0; i < kCount; i++) col_scales[i] = products[i].col_scales;
    rows = static_cast<int>(products->left[0].rows);
    cols = static_cast<int>(products->right[0].cols);
    return SideBySideTerms<kCount, kMasked>::fill(queue, products);
  }

  /* As ItemScales::fetch(), for products side by side. */
  DEVICE void fetch_scales(const Consumer &consumer, const Item &item, int first_col,
                           ItemScales &to) const {
    const int lane = ptx::lane();
    const int row = Corner::of(consumer, item).row;
    ptx::copy_16_bytes_async_if(4 * lane < kWarpRows && row < rows,
                                ItemScales::rows_at(consumer) + (16 * lane),
                                row_scales + row + (4 * lane));
    to.offset ^= kColValuesBytes;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int within = (half * kItemCols / 2) + (4 * lane);
      const int col = first_col + (within % (kItemCols / kCount));
      ptx::copy_16_bytes_async_if(col < cols,
                                  shared_base() + kColValuesOffset + to.offset + (4 * within),
                                  col_scales[half % kCount] + col);
    }
    ptx::commit_copies();
  }
};

} // namespace
