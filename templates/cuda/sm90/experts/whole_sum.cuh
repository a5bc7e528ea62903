/* The epilogue of an item that is all of its sum, and so is only rounded and stored.
 *
 * Most items of an expert's gradient are, and their sums are short. So this has few instructions,
 * and works out its addresses only once the next item's first step is under way. */
#pragma once

#include "cuda/sm90/experts/transposed_sum.cuh"

namespace {

template <bool kTransposed> DEVICE Cursor cursor_of(const tilemlp_sum &sum, const Corner &corner) {
  if (kTransposed) return TransposedSumEpilogue::cursor_of(sum, corner);
  Destination to{};
  to.sum = sum;
  to.item_cols = kItemCols;
  return Cursor::of(to, corner);
}

/* It holds its item in the same registers as the epilogue of the other items does. */
template <bool kTransposed> struct WholeSumEpilogue {
  static constexpr int kSlices = SumEpilogue::kSlices, kUnroll = kSlices;
  const tilemlp_sum *sums;
  const tilemlp_group *groups;
  Held<kSlices> &held;
  Cursor to{};
  Corner corner{};
  int product = 0, expert = 0;

  DEVICE void hold(const Accumulators<kItemCols> &totals) const {
#pragma unroll
    for (int patch = 0; patch < kSlices; patch++) {
      const auto pair = [&](int i) {
        return pack_pair(totals[(8 * patch) + i], totals[(8 * patch) + i + 1]);
      };
      held.fragments[patch] =
          kTransposed ? make_uint4(pair(0), pair(2), pair(4), pair(6)) : round_patch(totals, patch);
    }
  }

  DEVICE void prepare_slice(int slice) {
    if (slice > 0) return;
    tilemlp_sum sum = sums[product];
    sum.fp32 = sum.add = sum.read_carry = sum.write_carry = false; /* as the compiler cannot know */
    sum.out.data = static_cast<Element *>(sum.out.data) + (expert * groups[product].stride);
    to = cursor_of<kTransposed>(sum, corner);
  }

  DEVICE void run_slice(const Consumer &consumer, int slice) {
    if constexpr (kTransposed) {
      const Chunk chunk = TransposedSumEpilogue::to_chunk(consumer.scratch(), held.take());
      if (to.has(1U << slice)) store_chunk(to.out_at<Element>(0), chunk);
      to.out += to.out_down;
    } else {
      const Chunk chunk = to_chunk(consumer.scratch(), held.take());
      if (to.has(1U << slice)) store_chunk(to.out_at<Element>(slice), chunk);
    }
  }
};

} // namespace
