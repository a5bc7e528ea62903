/* Gives each product of a launch the width of items that ends the launch soonest.
 *
 * A small layer has few items. GPT-2's two weight gradients have 144, so on 132 multiprocessors
 * twelve of them would take a second wave. With one gradient in narrower items, dX fills that wave.
 * No width changes the order of a sum, so the results are the same. */
#pragma once

#include "cuda/sm90/batches.cuh"

#include <utility>

namespace {

/* The cycles of a launch. Those that a cluster idles count for less, since the others then run
 * faster on the power that it saves. */
inline double predict_cycles(const Batches &batches, int clusters) {
  struct Team {
    int64_t clusters, free_at;
  } teams[TILEMLP_MAX_PRODUCTS + 1] = {{clusters, 0}};
  Team *end = teams + 1;
  int64_t busy = 0;
  int64_t last = 0;
  for (const Batch *batch = batches.of; batch < batches.of + batches.count; batch++) {
    busy += batch->tiling.tickets() * batch->cycles();
    for (int64_t left = batch->tiling.tickets(); left > 0;) {
      Team &next =
          *std::min_element(teams, end, [](Team a, Team b) { return a.free_at < b.free_at; });
      if (left < next.clusters) *end++ = {std::exchange(next.clusters, left) - left, next.free_at};
      left -= next.clusters;
      last = std::max(last, next.free_at += batch->cycles());
    }
  }
  return (0.4 * static_cast<double>(last)) + (0.6 * static_cast<double>(busy) / clusters);
}

/* Where Y and dX are narrow in any case, the kernel has no wide loops for them. In FP8 they share
 * the other products' loops, but adapters' terms come in one width only. */
inline bool has_two_widths(const tilemlp_product &product) {
  if (kHiddenCols == kItemCols) return true;
  return LAYER_FP8 ? !LAYER_ADAPTER : product.left[0].transposed;
}

/* Tries the other width for each product in turn. */
inline void choose_widths(Batches &best, int clusters) {
  const Batches first = best;
  double least = predict_cycles(best, clusters);
  for (const Batch *batch = first.of; batch < first.of + first.count; batch++) {
    if (!has_two_widths(*batch->product)) continue;
    const int other = batch->tiling.item_cols == kItemCols ? kNarrowCols : kItemCols;
    Batches trial{};
    for (const Batch *old = best.of; old < best.of + best.count; old++) {
      trial.add(old->product == batch->product ? Batch::of(*old->product, other) : *old);
    }
    const double cycles = predict_cycles(trial, clusters);
    if (cycles > 0.98 * least) continue; /* narrow items draw more power for the same work */
    best = trial;
    least = cycles;
  }
}

} // namespace
