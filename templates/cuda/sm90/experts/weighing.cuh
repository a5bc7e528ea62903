/* What routing adds to the derivative's epilogue: each row's weight, and its value . value_grad. */
#pragma once

#include "cuda/common/activate.cuh"
#include "cuda/experts/warps.cuh"
#include "cuda/sm90/epilogue.cuh"

namespace {

struct RowWeigher {
  static constexpr int kPatchesInPart = 2 * TILEMLP_DOT_UNITS / kPatchCols;

  Weighing weighing{};
  float other_dot = 0; /* patches alternate between a thread's two rows */

  DEVICE void prepare(const tilemlp_pointwise &out, const Place &here) {
    if (here.row < static_cast<int>(out.rows)) weighing.weight = out.row_weights[here.row];
  }

  /* The whole warp calls this, since four threads share a row's dot product. */
  DEVICE void store(const tilemlp_pointwise &out, int patch, const Place &here, const Pre &pre,
                    const Chunk &value_grad) {
    if (here.inside(out.rows, out.units)) {
      store_activation_grad(out, here.row, here.col, pre, value_grad, weighing);
    }
    float dot = weighing.dot;
    if (patch % kPatchesInPart >= kPatchesInPart - 2) {
      dot = sum_of_lanes<kPatchCols / kChunk>(dot);
      const int part = here.col / TILEMLP_DOT_UNITS;
      const Place start{here.row, part * TILEMLP_DOT_UNITS};
      if (out.dots.data && ptx::lane() % 4 == 0 && start.inside(out.rows, out.units)) {
        *at<float>(out.dots, here.row, part) = dot;
      }
      dot = 0;
    }
    weighing.dot = other_dot;
    other_dot = dot;
  }
};

} // namespace
