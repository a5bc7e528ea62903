/* G and U for an item, in one pass: the gate's and the up weight's rows share a stage, so both
 * values of a unit end up in the same thread with no repacking of the weights. */
#pragma once

#include "activate.cuh"
#include "hopper_epilogue.cuh"

namespace {

constexpr int kHiddenSteps = padded_steps(ceil_div(LAYER_HIDDEN, kBox));
constexpr bool kUpKMajor = !LAYER_IN_OUT;

struct ProjectOperands {
  CUtensorMap x, weights[LAYER_PROJECTIONS];
  const Element *biases[LAYER_PROJECTIONS];
  int cols; /* of each projection */

  const char *fill(const tilemlp_queue *queue, const tilemlp_product *project) {
    for (int i = 0; i < LAYER_PROJECTIONS; i++) {
      STEP(map_operand(queue, project[i].right[0], &weights[i]));
      biases[i] = static_cast<const Element *>(project[i].bias);
    }
    cols = static_cast<int>(project->sum.out.cols);
    return map_operand(queue, project->left[0], &x);
  }
};

template <int kUnits> struct Projection {
  static constexpr int kCols = kSides * kUnits, kColsEach = kCols / LAYER_PROJECTIONS;
  static constexpr int kPatches = 2 * kUnits / kPatchCols;
  static constexpr int kBiasOffset = kWarpScratchBytes / 2;

  Held<kPatches> held[kSides];

  static DEVICE int first_col(const Item &item) { return LAYER_PAIRED ? 2 * item.col : item.col; }

  static DEVICE void produce(Producer &producer, const ProjectOperands &from, const Item &item) {
    const Panel x{&from.x, item.row, kLeftBoxes, true, false};
    const auto weight = [&](int i) {
      return Panel{&from.weights[i], first_col(item), kColsEach / kBox, kUpKMajor, true};
    };
#pragma unroll 1
    for (int step = 0; step < kHiddenSteps; step++) {
      if constexpr (LAYER_PROJECTIONS == 2) {
        producer.load_step(step, x, weight(0), weight(1));
      } else {
        producer.load_step(step, x, weight(0));
      }
    }
  }

  /* Multiplies while `epilogue` runs, then holds the result. */
  template <class Epilogue>
  DEVICE void consume(Consumer &consumer, const ProjectOperands &from, const Item &item,
                      Epilogue &&epilogue) {
    if (LAYER_BIAS) fetch_bias(consumer, from, item);
    Accumulators<kCols> sums;
    consumer.multiply<true, kUpKMajor>(sums, kHiddenSteps, epilogue);
    if (LAYER_BIAS) add_bias(consumer, sums);
#pragma unroll
    for (int i = 0; i < kSides * kPatches; i++) {
      const int side = i / kPatches;
      const int patch = i % kPatches;

      /* A chunk of units is two neighbouring groups of pairs: take even groups, then odd ones. */
      held[side].fragments[patch] =
          LAYER_PAIRED ? pack_fragment(sums, (patch / 2 * 8) + side, 2, patch % 2, pack_pair)
                       : round_patch(sums, i);
    }
  }

  DEVICE Pre take(const Consumer &consumer) {
    Pre pre;
#pragma unroll
    for (int side = 0; side < kSides; side++) {
      pre.chunks[side] = to_chunk(consumer.scratch() + (side * kPatchBytes), held[side].take());
    }
    return pre;
  }

  /* The bias goes in before the rounding, or a value near a kink could change sides. It travels to
   * the warp's scratch during the main loop. */
  static DEVICE void fetch_bias(const Consumer &consumer, const ProjectOperands &from,
                                const Item &item) {
    const int within = ptx::lane() * kChunk;
    const int col = first_col(item) + (within % kColsEach);
    __syncwarp();
    if (within < kCols && col < from.cols) {
      ptx::copy_16_bytes_async(consumer.scratch() + kBiasOffset + (2 * within),
                               from.biases[within / kColsEach] + col);
    }
  }

  static DEVICE void add_bias(const Consumer &consumer, Accumulators<kCols> &sums) {
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
    __syncwarp();
    const uint32_t mine = consumer.scratch() + kBiasOffset + (ptx::lane() % 4 * 4);
#pragma unroll
    for (int group = 0; group < kCols / 8; group++) {
      const uint32_t pair = ptx::load_shared_word(mine + (16 * group));
#pragma unroll
      for (int i = 0; i < 4; i++) sums[(4 * group) + i] += unpack_pair(pair, i % 2);
    }
  }
};

} // namespace
