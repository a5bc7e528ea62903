/* What a plain product does besides in FP8: it sums in runs, and scales the total. */
#pragma once

#include "cuda/sm90/fp8/ptx.cuh"
#include "cuda/sm90/sum.cuh"

namespace {

/* FP8 tensor cores cut their running sum to about 14 bits, which shrinks a long sum of like signs.
 * So a sum is made in runs of about this many steps, and those are added up outside them. */
constexpr int kRunSteps = 32;

struct NoEpilogue {
  static constexpr int kSlices = 0, kUnroll = 1;
  DEVICE void prepare_slice(int /*slice*/) const {}
  DEVICE void run_slice(const Consumer & /*consumer*/, int /*slice*/) const {}
};

DEVICE uint4 read_fragment(uint32_t scratch) {
  const int lane = ptx::lane();
  return ptx::load_matrices(scratch + swap_offset(lane / 8, lane % 8));
}

/* sums += what the epilogue holds */
template <int kCount>
DEVICE void add_held(const SumEpilogue &epilogue, const Consumer &consumer, float (&sums)[kCount]) {
#pragma unroll
  for (int patch = 0; patch < kCount / 8; patch += 2) {
    const auto bytes =
        bit_cast<Chunk>(read_fragment(consumer.scratch() + (patch / 2 * kPatchBytes)));
#pragma unroll
    for (int i = 0; i < 16; i++) {
      const int lower = i / 2 % 2;
      const auto top_halves = bit_cast<Chunk>(epilogue.held.fragments[patch + lower]);
      sums[(8 * patch) + i] +=
          SumEpilogue::join(top_halves.words[i / 4], bytes.words[i / 4], lower, i % 2);
    }
  }
}

/* The item before has left the epilogue by the end of the first run, so the total waits there. The
 * warpgroups end their runs at different steps, so that one of them keeps the tensor cores busy. */
template <int kCount>
DEVICE void multiply_in_runs(Consumer &consumer, float (&sums)[kCount], int steps,
                             SumEpilogue &epilogue) {
  const int stagger = consumer.warp < kConsumerWarps / 2 ? 3 : 0;
  const int first = steps <= kRunSteps ? steps : kRunSteps - stagger;
  consumer.multiply<true, true>(sums, first, epilogue);
#pragma unroll 1
  for (int left = steps - first; left > 0;) {
    const int run = left <= kRunSteps + stagger ? left : kRunSteps;
    NoEpilogue none;
    epilogue.hold(consumer, sums);
    consumer.multiply<true, true>(sums, run, none);
    add_held(epilogue, consumer, sums);
    left -= run;
  }
}

/* An item's scales, which travel during its main loop. Every warp copies all of the columns' to the
 * one place, so that none has to wait for another. */
struct ItemScales {
  uint32_t offset = 0;

  static DEVICE uint32_t rows_at(const Consumer &consumer) {
    return shared_base() + kRowValuesOffset + (consumer.warp * kWarpRows * 4);
  }

  DEVICE void fetch(const Consumer &consumer, const Destination &to, const Corner &corner) {
    const int lane = ptx::lane();
    ptx::copy_16_bytes_async_if(4 * lane < kWarpRows && corner.row < to.sum.out.rows,
                                rows_at(consumer) + (16 * lane),
                                to.row_scales + corner.row + (4 * lane));
    offset ^= kColValuesBytes;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int col = (half * kItemCols / 2) + (4 * lane);
      ptx::copy_16_bytes_async_if(corner.col + col < to.sum.out.cols,
                                  shared_base() + kColValuesOffset + offset + (4 * col),
                                  to.col_scales + corner.col + col);
    }
    ptx::commit_copies();
  }

  /* kLater groups of copies, committed since, may still be on their way. */
  template <int kLater = 0, int kCount>
  DEVICE void apply(const Consumer &consumer, float (&sums)[kCount]) const {
    ptx::wait_for_copies<kLater>();
    __syncwarp();
    const int lane = ptx::lane();
    const uint32_t row = rows_at(consumer) + (lane / 4 * 4);
    const float upper = __uint_as_float(ptx::load_shared_word(row));
    const float lower = __uint_as_float(ptx::load_shared_word(row + (4 * kPatchRows)));
    const uint32_t mine = shared_base() + kColValuesOffset + offset + (lane % 4 * 8);
#pragma unroll
    for (int group = 0; group < kCount / 4; group++) {
      const float2 cols = ptx::load_shared_floats(mine + (32 * group));
#pragma unroll
      for (int i = 0; i < 4; i++) {
        float &sum = sums[(4 * group) + i];
        sum = sum * (i < 2 ? upper : lower) * (i % 2 ? cols.y : cols.x);
      }
    }
  }
};

} // namespace
