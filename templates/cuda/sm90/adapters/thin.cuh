/* Launches thin products: pairs those that read the same operand, and cuts the operands up.
 *
 * Small rectangles fill the card, and large ones leave fewer parts to store and add up. The parts
 * must fit in the staging. A product on its own can always do without any. */
#pragma once

#include "cuda/sm90/adapters/parts.cuh"
#include "cuda/sm90/adapters/sweep.cuh"

#include <cmath>

namespace {

/* The parts start after the fused kernels' counters. A wave of rectangles needs about this much. */
constexpr int64_t kPartsOffset = 256, kPartsBytesWanted = int64_t{kRankSlice} * (5 << 18);

inline int64_t whole_chunks(int64_t floats) { return ceil_div<int64_t>(floats, kChunk) * kChunk; }

/* The products of one sweep. Either may be null. */
struct ThinPair {
  const tilemlp_thin_product *low, *grad;

  const tilemlp_thin_product &any() const { return low ? *low : *grad; }

  static int64_t rank_of(const tilemlp_thin_product &product) {
    return product.form == TILEMLP_LOW ? product.thin.rows : product.thin.cols;
  }

  /* Takes `other` too, if it is of the missing kind and reads the very same elements. */
  bool join(const tilemlp_thin_product &other) {
    const tilemlp_thin_product &own = any();
    const tilemlp_thin_product *&place = other.form == TILEMLP_LOW ? low : grad;
    const bool same_mask = own.mask.threshold == other.mask.threshold &&
                           (!own.mask.threshold || own.mask.weight == other.mask.weight);
    if (place || own.wide.data != other.wide.data || own.wide.cols != other.wide.cols ||
        rank_of(own) != rank_of(other) || !same_mask) {
      return false;
    }
    place = &other;
    return true;
  }

  /* Into even rectangles of about `area` squares, as long as possible along what is summed. */
  Cut cut(int64_t area) const {
    const auto even = [](int length, int64_t most) {
      const auto longest = static_cast<int>(std::clamp<int64_t>(most, 1, length));
      return ceil_div(length, ceil_div(length, longest));
    };
    const auto down = static_cast<int>(ceil_div<int64_t>(any().wide.rows, kSquare));
    const auto across = static_cast<int>(ceil_div<int64_t>(any().wide.cols, kSquare));
    const int run = even(across, kLongestRun);
    int width = grad || area < across ? run : across;
    if (!low) width = even(across, std::min<int64_t>(area / down, kMostAcross));
    const int slices = ceil_div(static_cast<int>(rank_of(any())), kRankSlice);
    return {down, across, even(down, area / width), width, run, slices};
  }

  int64_t parts_bytes(const Cut &cut) const {
    const auto of = [](const tilemlp_thin_product *product, int parts) {
      return product && parts > 1
                 ? whole_chunks(product->sum.out.rows * product->sum.out.cols * parts)
                 : 0;
    };
    return (of(low, cut.strips()) + of(grad, cut.bands())) * int64_t{sizeof(float)};
  }
};

struct SweepPlan {
  ThinPair pairs[TILEMLP_MAX_BATCH] = {};
  int count = 0;
  int64_t area = 0;
  double cost = INFINITY; /* in the time that a block takes for one square */

  SweepPlan(const tilemlp_queue *queue, const tilemlp_thin_product *products, int product_count,
            bool joins, bool independent) {
    for (const tilemlp_thin_product *next = products; next < products + product_count; next++) {
      if (kCanPair && joins && count > 0 && pairs[count - 1].join(*next)) continue;
      pairs[count++] =
          next->form == TILEMLP_LOW ? ThinPair{next, nullptr} : ThinPair{nullptr, next};
    }
    choose_area(state_of(queue).multiprocessors, queue->staging_bytes - kPartsOffset, independent);
  }

  /* The kernel that adds up parts waits for all before it, which ends an independent sweep's
   * overlap. */
  void choose_area(int64_t workers, int64_t room, bool independent) {
    constexpr int kSquaresToStart = 3; /* a rectangle, or a kernel */
    const int squares_to_add_up = independent ? 4 * kSquaresToStart : kSquaresToStart;
    int64_t squares = 0;
    for (int i = 0; i < count; i++) {
      const Cut cut = pairs[i].cut(1);
      squares += int64_t{cut.down} * cut.across * cut.slices;
    }
    for (int64_t most = ceil_div(squares, workers);; most += 1 + (most / 16)) {
      int64_t rectangles = 0;
      int64_t largest = 0;
      int64_t bytes = 0;
      for (int i = 0; i < count; i++) {
        const Cut cut = pairs[i].cut(most);
        rectangles += cut.rectangles();
        largest = std::max(largest, int64_t{cut.height} * cut.width);
        bytes += pairs[i].parts_bytes(cut);
      }
      const double time =
          static_cast<double>(ceil_div(rectangles, workers) * (kSquaresToStart + largest)) +
          (bytes > 0 ? squares_to_add_up : 0) +
          (2 * static_cast<double>(bytes) / static_cast<double>(kSquareBytes * workers));
      if (bytes <= room && time < cost) {
        cost = time;
        area = most;
      }
      if (most >= squares || static_cast<double>(most) >= cost) return;
    }
  }
};

/* Fills in a launch's two kernels' arguments. */
struct ThinLaunch {
  const tilemlp_queue *queue;
  float *free_floats;
  Sweeps sweeps{};
  AllParts parts{};
  int64_t rectangles = 0, threads = 0;

  ThinOutput output(const tilemlp_thin_product &product, int count) {
    const float scale = product.form == TILEMLP_LOW ? product.scale : 1.0F;
    ThinOutput to{product.sum, 0, scale, product.form == TILEMLP_A_GRAD};
    if (count == 1) return to;
    const tilemlp_matrix &out = product.sum.out;
    to.part_floats = out.rows * out.cols;
    Parts &added = parts.list[parts.count++];
    added = {product.sum,
             free_floats,
             scale,
             static_cast<uint32_t>(count),
             static_cast<uint32_t>(to.part_floats),
             lies_in_chunks(out.data, out.stride, out.cols) &&
                 lies_in_chunks(product.sum.carry, product.sum.carry_stride, out.cols)};
    to.scale = 1;
    to.sum = {};
    to.sum.out = {free_floats, out.rows, out.cols, out.cols, false};
    to.sum.fp32 = true;
    free_floats += whole_chunks(count * to.part_floats);
    threads += added.threads();
    return to;
  }

  const char *add(const ThinPair &pair, const Cut &cut) {
    const tilemlp_thin_product &any = pair.any();
    Sweep &sweep = sweeps.list[sweeps.count++];
    sweep.cut = cut;
    sweep.mask = any.mask;
    rectangles += cut.rectangles();
    if (pair.low) {
      sweep.low = output(*pair.low, cut.strips());
      TRY(map_16_bit(queue, pair.low->thin, kRankSlice, &sweep.factor));
    }
    if (pair.grad) {
      sweep.grad = output(*pair.grad, cut.bands());
      TRY(map_16_bit(queue, pair.grad->thin, kBox, &sweep.thin));
    }
#if LAYER_FP8
    if (any.token_scales) {
      sweep.scales = {any.token_scales, any.col_scales, static_cast<int>(any.wide.rows),
                      static_cast<int>(any.wide.cols)};
      return map_operand(queue, any.wide, &sweep.wide);
    }
#endif
    return map_16_bit(queue, any.wide, kBox, &sweep.wide);
  }

  /* As launch_job() does, this lets a kernel start up while the one before it ends. */
  template <class Argument>
  const char *start(void (*kernel)(Argument), int64_t blocks, int block_threads, int shared_bytes,
                    const Argument &argument) const {
    State &state = state_of(queue);
    Grid grid{queue, dim3(blocks), dim3(block_threads), state.fused_launches > 0};
    grid.shared_bytes = shared_bytes;

    /* The kernels on either side may overlap, so they must go on taking turns at the counters. */
    state.fused_launches = std::max(state.fused_launches, 1U);
    return launch(grid, kernel, argument);
  }

  const char *run() const {
    const int64_t blocks = std::min<int64_t>(rectangles, state_of(queue).multiprocessors);
    TRY(start(sweep_kernel, blocks, kThreads, SweepRing::kBytes, sweeps));
    if (parts.count == 0) return nullptr;
    return start(parts_kernel, blocks_allowed(queue, ceil_div<int64_t>(threads, kPartsThreads)),
                 kPartsThreads, 0, parts);
  }
};

inline const char *multiply_thin_on_hopper(const tilemlp_queue *queue,
                                           const tilemlp_thin_product *products, int count) {
  bool &follows_products = state_of(queue).follows_products;
  const bool independent =
      follows_products &&
      std::all_of(products, products + count, [](const auto &one) { return one.of_input; });
  const SweepPlan joined(queue, products, count, true, independent);
  const SweepPlan apart =
      joined.count < count ? SweepPlan(queue, products, count, false, independent) : joined;
  const SweepPlan &plan = joined.cost < apart.cost ? joined : apart;
  ThinLaunch job{queue, static_cast<float *>(queue->staging) + (kPartsOffset / sizeof(float))};
  for (int i = 0; i < plan.count; i++) TRY(job.add(plan.pairs[i], plan.pairs[i].cut(plan.area)));
  job.sweeps.independent = independent;

  /* Two sweeps may overlap only if the first leaves the staging alone. */
  follows_products = independent && job.parts.count == 0;
  return job.run();
}

inline const char *load_thin_kernels() {
  TRY(load(parts_kernel));
  TRY(load(sweep_kernel));
  return why_failed(cudaFuncSetAttribute(sweep_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                         SweepRing::kBytes));
}

} // namespace
