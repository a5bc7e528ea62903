/* What every epilogue needs: a place for a finished item while the next one is multiplied, and a
 * way from the accumulators' layout to chunks.
 *
 * A warp owns 16 rows. Its epilogue goes through them in patches of 8 rows by 32 columns, in which
 * each thread has one chunk: first the upper patch, then the one below it, then on to the right. */
#pragma once

#include "cuda/sm90/grid.cuh"

#include <climits>

namespace {

constexpr int kPatchRows = 8, kPatchCols = 32, kPatchBytes = 512;

struct Place {
  int row, col;

  DEVICE bool inside(int64_t rows, int64_t cols) const {
    return row < static_cast<int>(rows) && col < static_cast<int>(cols);
  }
};

/* Where a warp's rows of an item start in the result. */
struct Corner {
  int row = INT_MAX - kWarpRows; /* before the first item: outside every result */
  int col = 0;
#if LAYER_EXPERTS
  int end = 0; /* rows from here on are another expert's, and count as outside */

  static DEVICE Corner of(const Consumer &consumer, const Item &item) {
    return {item.row + (consumer.warp * kWarpRows), item.col, item.end};
  }

  /* This thread's chunk of a patch. */
  DEVICE Place patch(int index) const {
    const int lane = ptx::lane();
    const int mine = row + (index % 2 * kPatchRows) + (lane / 4);
    return {mine < end ? mine : INT_MAX, col + (index / 2 * kPatchCols) + (lane % 4 * kChunk)};
  }
#else

  static DEVICE Corner of(const Consumer &consumer, const Item &item) {
    return {item.row + (consumer.warp * kWarpRows), item.col};
  }

  /* This thread's chunk of a patch. */
  DEVICE Place patch(int index) const {
    const int lane = ptx::lane();
    return {row + (index % 2 * kPatchRows) + (lane / 4),
            col + (index / 2 * kPatchCols) + (lane % 4 * kChunk)};
  }
#endif
};

/* A consumer's whole work, where the epilogue fetches `ahead` slices ahead, into its next item. */
template <class Epilogue, class Multiply>
DEVICE void consume_fetching(Consumer &consumer, Mailbox &mailbox, Epilogue &epilogue, int ahead,
                             Multiply multiply) {
  for (bool first = true; const Item item = mailbox.receive(); first = false) {
    if (!first) epilogue.next = Corner::of(consumer, item);
    multiply(item);
    epilogue.corner = Corner::of(consumer, item);
    if (!first) continue;

    /* The first item could not fetch ahead: the kernel before was still at work. */
#if LAYER_EXPERTS
    if (mailbox.waits) ptx::wait_for_previous_grid();
#else
    ptx::wait_for_previous_grid();
#endif
#pragma unroll
    for (int slice = 0; slice < ahead; slice++) epilogue.fetch(consumer, slice);
  }
  epilogue.next = Corner{};
  consumer.drain(epilogue);
}

/* A finished item, packed to 16 bits: one fragment per patch, as a queue. Registers cannot be
 * indexed at run time, so taking the first moves up the rest, which is free in an unrolled loop. */
template <int kPatches> struct Held {
  uint4 fragments[kPatches] = {};

  DEVICE uint4 take() {
    const uint4 first = fragments[0];
#pragma unroll
    for (int i = 1; i < kPatches; i++) fragments[i - 1] = fragments[i];
#if LAYER_ADAPTER && LAYER_KERNEL_WIDTH == 256
    fragments[kPatches - 1] = {}; /* or the compiler keeps copies of it, and spills */
#endif
    return first;
  }
};

/* Packs the upper or lower row's pairs from four groups of 8 columns, `spacing` groups apart. */
template <int kCount, class Pack>
DEVICE uint4 pack_fragment(const float (&sums)[kCount], int group, int spacing, int lower,
                           Pack pack) {
  const auto word = [&](int i) {
    const int first = (4 * (group + (i * spacing))) + (2 * lower);
    return pack(sums[first], sums[first + 1]);
  };
  return make_uint4(word(0), word(1), word(2), word(3));
}

template <int kCount> DEVICE uint4 round_patch(const float (&sums)[kCount], int patch) {
  return pack_fragment(sums, patch / 2 * 4, 1, patch % 2, pack_pair);
}

/* A fragment has two columns from each of four groups. Writing and reading it back swaps them
 * among the four threads of a row, so that each has one whole group. The XOR avoids bank conflicts.
 */
DEVICE uint32_t swap_offset(int group, int row) { return ((group * 8) + (row ^ (2 * group))) * 16; }

DEVICE void write_fragment(uint32_t scratch, uint4 fragment) {
  const int lane = ptx::lane();
  ptx::store_matrices(scratch + swap_offset(lane / 8, lane % 8), fragment);
}

DEVICE uint4 read_swapped(uint32_t scratch) {
  const int lane = ptx::lane();
  return ptx::load_shared(scratch + swap_offset(lane % 4, lane / 4));
}

DEVICE Chunk to_chunk(uint32_t scratch, uint4 fragment) {
  __syncwarp();
  write_fragment(scratch, fragment);
  __syncwarp();
  return bit_cast<Chunk>(read_swapped(scratch));
}

} // namespace
