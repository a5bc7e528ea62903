/* Adds an item to a sum that is the item's transpose.
 *
 * Here a patch is all 16 of a warp's rows by 16 columns. Transposed, that is 32 bytes of each of
 * 16 rows of the result, so two neighbouring threads fill a sector. */
#pragma once

#include "cuda/sm90/sum.cuh"

namespace {

/* The cursor moves down a patch with each slice, so that the patch in hand is always its first. */
struct TransposedSumEpilogue : SumEpilogue {
  static constexpr uint32_t kPatchBits = (1U << kSlices) - 1;

  static DEVICE Cursor cursor_of(const tilemlp_sum &sum, const Corner &corner) {
    const int row = corner.col + (ptx::lane() / 2);
    const int col = corner.row + (ptx::lane() % 2 * kChunk);
    const int rows_left = max(0, min(static_cast<int>(sum.out.rows) - row, kItemCols));
    const uint32_t inside = col < LAYER_HIDDEN ? (1U << ceil_div(rows_left, kWarpRows)) - 1 : 0;
    const int64_t size = sum.fp32 ? sizeof(float) : sizeof(Element);
    const uint32_t flags = (sum.fp32 ? Cursor::kFp32 : 0) | (sum.add ? Cursor::kAdd : 0) |
                           (sum.read_carry ? Cursor::kReadCarry : 0) |
                           (sum.write_carry ? Cursor::kWriteCarry : 0);
    return {inside | flags,
            static_cast<char *>(sum.out.data) + (((row * sum.out.stride) + col) * size),
            reinterpret_cast<char *>(sum.carry + (row * sum.carry_stride) + col),
            static_cast<uint32_t>(kWarpRows * sum.out.stride * size),
            static_cast<uint32_t>(kWarpRows * sum.carry_stride)};
  }

  /* A fragment has four squares of 8 x 8: upper and lower, of one group of columns and the next.
   * The XOR avoids bank conflicts. */
  static DEVICE uint32_t offset_of(int square, int col) {
    return ((square * 8) + (col ^ (square % 2 * 4))) * 16;
  }

  static DEVICE void write(uint32_t scratch, uint4 fragment) {
    const int lane = ptx::lane();
    ptx::store_matrices_transposed(scratch + offset_of(lane / 8, lane % 8), fragment);
  }

  static DEVICE Chunk read(uint32_t scratch) {
    const int lane = ptx::lane();
    const int square = (lane / 16 * 2) + (lane % 2);
    return bit_cast<Chunk>(ptx::load_shared(scratch + offset_of(square, lane / 2 % 8)));
  }

  static DEVICE Chunk to_chunk(uint32_t scratch, uint4 fragment) {
    __syncwarp();
    write(scratch, fragment);
    __syncwarp();
    return read(scratch);
  }

  /* The transpose moves 16 bits at a time, so two patches' next bytes travel side by side. */
  DEVICE void hold(const Consumer &consumer, const Accumulators<kItemCols> &sums) {
    const auto four = [](int first, auto word) {
      return make_uint4(word(first), word(first + 2), word(first + 4), word(first + 6));
    };
    const auto top_halves = [&](int i) { return ptx::pick_bytes<0x7632>(sums[i], sums[i + 1]); };
    const auto bytes = [&](int i) {
      const auto two = [&](int j) { return ptx::pick_bytes<0x0051>(sums[j], sums[j + 8]); };
      return __byte_perm(two(i), two(i + 1), 0x5410);
    };
    __syncwarp();
#pragma unroll
    for (int patch = 0; patch < kSlices; patch += 2) {
      held.fragments[patch] = four(8 * patch, top_halves);
      held.fragments[patch + 1] = four(8 * (patch + 1), top_halves);
      write(consumer.scratch() + (patch / 2 * kPatchBytes), four(8 * patch, bytes));
    }
    __syncwarp();
  }

  DEVICE void prepare_slice(int /*slice*/) { SumEpilogue::prepare_slice(0); }

  DEVICE void run_slice(const Consumer &consumer, int slice) {
    const int odd = slice % 2;
    const uint32_t scratch = consumer.scratch() + (slice / 2 * kPatchBytes);
    if (!odd) next_bytes = read(scratch);
    const Chunk top_halves = to_chunk(scratch, held.take());
    if (!to.has(1)) return;

    float values[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; i++) {
      const uint32_t pick = (i % 2 ? 0x3266 : 0x1044) + (0x11 * odd);
      values[i] =
          __uint_as_float(__byte_perm(top_halves.words[i / 2], next_bytes.words[i / 2], pick));
    }
    if (to.has(Cursor::kFp32)) {
      store_fp32(0, values);
    } else {
      store_16_bit(0, values);
    }
    to.out += to.out_down;
    to.aside += to.carry_down;
    to.bits = (to.bits & ~kPatchBits) | ((to.bits & kPatchBits) >> 1);
  }
};

} // namespace
