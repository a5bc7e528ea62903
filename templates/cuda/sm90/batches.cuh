/* A launch of products has a batch of items for each: how it is cut, and in which order. */
#pragma once

#include "cuda/sm90/grid.cuh"

namespace {

/* The width of the items of Y and dX, and the one below kItemCols that any product may have. */
#if LAYER_ADDS_WIDTH
constexpr int kHiddenCols = LAYER_KERNEL_WIDTH, kNarrowCols = 192;
#else
constexpr int kHiddenCols = LAYER_KERNEL_WIDTH, kNarrowCols = kHiddenCols;
#endif

struct Batch {
  const tilemlp_product *product;
  Tiling tiling;
  int steps;

  /* A ticket's items go side by side only where that wastes fewer of them. */
  static Batch of(const tilemlp_product &product, int cols) {
    const Tiling upright = Tiling::of(product.sum.out.rows, product.sum.out.cols, cols);
    const Tiling abreast = Tiling::of(product.sum.out.rows, product.sum.out.cols, cols, true);
    const auto needed = static_cast<int>(ceil_div<int64_t>(product.left[0].cols, kStepDepth));
    return {&product, abreast.tickets() < 0.95 * upright.tickets() ? abreast : upright,
            ceil_div(padded_steps(needed * product.terms), product.terms) * product.terms};
  }

  /* Roughly: a narrow step costs more than its share, and an item's start and end two steps. */
  int64_t cycles() const { return int64_t{steps + 2} * (170 + (tiling.item_cols * 10 / 3)); }
};

/* The longest items go first, and the short ones fill the gaps at the end. */
struct Batches {
  Batch of[TILEMLP_MAX_PRODUCTS];
  int count = 0;

  void add(const Batch &batch) {
    int at = count++;
    for (; at > 0 && of[at - 1].cycles() < batch.cycles(); at--) of[at] = of[at - 1];
    of[at] = batch;
  }
};

} // namespace
