/* G and U for an item, and forward's kernel: A = f(X Wg^T, X Wu^T).
 *
 * The gate's and the up weight's rows share a stage, so both values of a unit end up in the same
 * thread with no repacking of the weights. */
#pragma once

#include "cuda/common/activate.cuh"
#include "cuda/sm90/units.cuh"

#if LAYER_ADAPTER
#include "cuda/sm90/adapters/terms.cuh"
#endif

namespace {

struct Projection {
  static constexpr int kUnits = kItemCols / kSides, kPatches = 2 * kUnits / kPatchCols;
  static constexpr int kColsEach = kItemCols / LAYER_PROJECTIONS;
#if LAYER_IN_OUT
  static constexpr bool kWeightKMajor = false;
#else
  static constexpr bool kWeightKMajor = true;
#endif

  struct Operands {
    CUtensorMap x, weights[LAYER_PROJECTIONS];
#if LAYER_ADAPTER
    SideBySideTerms<LAYER_PROJECTIONS, false> adapters;
#endif
#if LAYER_BIAS
    const Element *biases[LAYER_PROJECTIONS];
    int cols; /* of each projection */
#endif
#if LAYER_BIAS && LAYER_EXPERTS
    int64_t bias_stride; /* from one expert's to the next one's */
#endif

    const char *fill(const tilemlp_queue *queue, const tilemlp_product *project) {
      for (int i = 0; i < LAYER_PROJECTIONS; i++) {
        TRY(map_operand(queue, project[i].right[0], &weights[i]));
#if LAYER_BIAS
        biases[i] = static_cast<const Element *>(project[i].bias);
        cols = static_cast<int>(project[i].sum.out.cols);
#endif
      }
#if LAYER_ADAPTER
      TRY(adapters.fill(queue, project));
#endif
      return map_operand(queue, project->left[0], &x);
    }
  };

  Held<kPatches> held[kSides];
#if LAYER_BIAS
  uint32_t bias_offset = 0;
#endif

  static DEVICE int first_col(const Item &item) { return item.col * (kColsEach / kUnits); }

  static DEVICE void produce(Producer &producer, const Operands &from, const Item &item) {
    const Panel x{&from.x, item.row, kLeftBoxes, true, false};
    const auto weight = [&](int i) {
      return Panel{&from.weights[i], first_col(item), kColsEach / kBox, kWeightKMajor, true};
    };
#pragma unroll 1
    for (int step = 0; step < kHiddenSteps; step++) {
#if LAYER_PROJECTIONS == 2
      producer.load_step(step, x, weight(0), weight(1));
#else
      producer.load_step(step, x, weight(0));
#endif
    }
#if LAYER_ADAPTER
    from.adapters.produce(producer, item.row, first_col(item));
#endif
  }

  /* Multiplies while `epilogue` runs, then holds the result. */
  template <class Epilogue>
  DEVICE void consume(Consumer &consumer, [[maybe_unused]] const Operands &from,
                      [[maybe_unused]] const Item &item, Epilogue &epilogue) {
#if LAYER_BIAS
    fetch_bias(from, item);
#endif
    Accumulators<kItemCols> sums;
    consumer.multiply<true, kWeightKMajor>(sums, kHiddenSteps, epilogue);
#if LAYER_ADAPTER
    from.adapters.add(consumer, item, sums);
#endif
#if LAYER_BIAS
    ptx::wait_for_copies<Epilogue::kCopyGroups>();
    add_bias(sums);
#endif
#pragma unroll
    for (int i = 0; i < kSides * kPatches; i++) {
      const int side = i / kPatches;
      const int patch = i % kPatches;
#if LAYER_PAIRED

      /* A chunk of units is two neighbouring groups of pairs: take even groups, then odd ones. */
      held[side].fragments[patch] =
          pack_fragment(sums, (patch / 2 * 8) + side, 2, patch % 2, pack_pair);
#else
      held[side].fragments[patch] = round_patch(sums, i);
#endif
    }
  }

  DEVICE Pre take(uint32_t scratch) {
    Pre pre;
#pragma unroll
    for (int side = 0; side < kSides; side++)
      pre.chunks[side] = to_chunk(scratch, held[side].take());
    return pre;
  }
#if LAYER_BIAS

  /* The bias goes in before the rounding, or a value near a kink could change sides. It travels to
   * shared memory during the main loop. Every warp copies all of it to the one place, so that none
   * has to wait for another. */
  DEVICE void fetch_bias(const Operands &from, const Item &item) {
    const int within = ptx::lane() * kChunk;
    const int col = first_col(item) + (within % kColsEach);
    bias_offset ^= kColValuesBytes;
    if (col < from.cols) {
#if LAYER_EXPERTS
      const Element *bias = from.biases[within / kColsEach] + col;
      bias += item.expert * from.bias_stride;
      ptx::copy_16_bytes_async(shared_base() + kColValuesOffset + bias_offset + (2 * within), bias);
#else
      ptx::copy_16_bytes_async(shared_base() + kColValuesOffset + bias_offset + (2 * within),
                               from.biases[within / kColsEach] + col);
#endif
    }
    ptx::commit_copies();
  }

  DEVICE void add_bias(Accumulators<kItemCols> &sums) const {
    __syncwarp();
    const uint32_t mine = shared_base() + kColValuesOffset + bias_offset + (ptx::lane() % 4 * 4);
#pragma unroll
    for (int group = 0; group < kItemCols / 8; group++) {
      const uint32_t pair = ptx::load_shared_word(mine + (16 * group));
#pragma unroll
      for (int i = 0; i < 4; i++) sums[(4 * group) + i] += unpack_pair(pair, i % 2);
    }
  }
#endif
};

#if LAYER_DENSE_UNGATED
/* U reaches memory only if it is kept. */
struct StoreActivation {
  static constexpr int kUnroll = kUnrolledActivations;

  static DEVICE void store(const Pre &pre, const tilemlp_pointwise &out, const Place &here) {
    if (out.pre[0].data) pre.store(out.pre, here.row, here.col);
    store_chunk(at(out.value, here.row, here.col), activate(pre));
  }
};
#else
/* G and U reach memory only if they are kept. Otherwise the activation, which does not care where
 * its units lie, comes first, and only its result is made into a chunk. */
struct StoreActivation {
  static DEVICE void store(Projection &factor, uint32_t scratch, const tilemlp_pointwise &out,
                           const Place &here, bool inside) {
    Chunk value;
#if LAYER_PAIRED
    const bool needs_chunks = true; /* to bring each unit's gate and up together */
#else
    const bool needs_chunks = out.pre[0].data;
#endif
    if (needs_chunks) {
      const Pre pre = factor.take(scratch);
      if (inside && out.pre[0].data) pre.store(out.pre, here.row, here.col);
      value = activate(pre);
    } else {
      Pre fragments;
#pragma unroll
      for (int side = 0; side < kSides; side++) {
        fragments.chunks[side] = bit_cast<Chunk>(factor.held[side].take());
      }
      value = to_chunk(scratch, bit_cast<uint4>(activate(fragments)));
    }
    if (inside) store_chunk(at(out.value, here.row, here.col), value);
  }
};
#endif

using Activate = MultiplyAndStore<Projection, StoreActivation>;

inline const char *fused_activate(const tilemlp_queue *queue, const tilemlp_product *project,
                                  const tilemlp_pointwise *pointwise) {
  return launch_over_units<Activate>(queue, project, pointwise);
}

} // namespace
