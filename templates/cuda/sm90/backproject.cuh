/* dA = dY Wd for an item, and the kernel that only stores it. */
#pragma once

#include "cuda/sm90/units.cuh"

#if LAYER_ADAPTER
#include "cuda/sm90/adapters/terms.cuh"
#endif

namespace {

struct Backprojection {
  static constexpr int kUnits = kItemCols, kPatches = 2 * kUnits / kPatchCols;

  /* Whether hidden, which dA sums over, is the down weight's contiguous direction. */
#if LAYER_IN_OUT != LAYER_TIE_DOWN
  static constexpr bool kWeightKMajor = true;
#else
  static constexpr bool kWeightKMajor = false;
#endif

  struct Operands {
    CUtensorMap dy, weight;
#if LAYER_ADAPTER
    SideBySideTerms<1, true> adapter;
#endif

    const char *fill(const tilemlp_queue *queue, const tilemlp_product *backproject) {
#if LAYER_ADAPTER
      TRY(adapter.fill(queue, backproject));
#endif
      TRY(map_operand(queue, backproject->left[0], &dy));
      return map_operand(queue, backproject->right[0], &weight);
    }
  };

  Held<kPatches> held;

  static DEVICE void produce(Producer &producer, const Operands &from, const Item &item) {
    const Panel dy{&from.dy, item.row, kLeftBoxes, true, false};
    const Panel weight{&from.weight, item.col, kUnits / kBox, kWeightKMajor, true};
#pragma unroll 1
    for (int step = 0; step < kHiddenSteps; step++) producer.load_step(step, dy, weight);
#if LAYER_ADAPTER
    from.adapter.produce(producer, item.row, item.col);
#endif
  }

  /* Multiplies while `epilogue` runs, then holds the result. */
  template <class Epilogue>
  DEVICE void consume(Consumer &consumer, [[maybe_unused]] const Operands &from,
                      [[maybe_unused]] const Item &item, Epilogue &epilogue) {
    Accumulators<kUnits> sums;
    consumer.multiply<true, kWeightKMajor>(sums, kHiddenSteps, epilogue);
#if LAYER_ADAPTER
    from.adapter.add(consumer, item, sums);
#endif
#pragma unroll
    for (int patch = 0; patch < kPatches; patch++) held.fragments[patch] = round_patch(sums, patch);
  }

  DEVICE Chunk take(uint32_t scratch) { return to_chunk(scratch, held.take()); }
};

struct StoreValueGrad {
#if LAYER_DENSE_UNGATED
  static constexpr int kUnroll = Backprojection::kPatches;

  static DEVICE void store(const Chunk &grad, const tilemlp_pointwise &out, const Place &here) {
    store_chunk(at(out.value_grad, here.row, here.col), grad);
  }
#else
  static DEVICE void store(Backprojection &factor, uint32_t scratch, const tilemlp_pointwise &out,
                           const Place &here, bool inside) {
    const Chunk value_grad = factor.take(scratch);
    if (inside) store_chunk(at(out.value_grad, here.row, here.col), value_grad);
  }
#endif
};

using Backproject = MultiplyAndStore<Backprojection, StoreValueGrad>;

} // namespace
