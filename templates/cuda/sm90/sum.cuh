/* The epilogue of a plain product: adds an item to a tilemlp_sum.
 *
 * An item must wait for its epilogue with more than 16 bits, or every tile would round the sum.
 * So registers hold the top half of each fp32 value and the warp's scratch its next byte: 16
 * significant bits, as many as the top half of fp32 and a carry have. */
#pragma once

#include "cuda/sm90/epilogue.cuh"

namespace {

struct Destination {
  tilemlp_sum sum;
#if LAYER_BIAS
  const Element *bias; /* only Y has one, and it is scaled as the output is */
#endif
  int item_cols;
#if LAYER_FP8
  const float *row_scales, *col_scales;
#endif
};

/* One thread's chunks of an item in a Destination, worked out once so that slices stay short. */
struct Cursor {
  enum : uint32_t {
    kFp32 = 1U << 16,
    kAdd = 1U << 17,
    kReadCarry = 1U << 18,
    kWriteCarry = 1U << 19,
#if LAYER_BIAS
    kBias = 1U << 20,
#endif
  };

  uint32_t bits = 0; /* those above, and bit i if patch i is inside the result */
  char *out = nullptr;
#if LAYER_BIAS
  char *aside = nullptr; /* the carry or the bias; no sum has both */
#else
  char *aside = nullptr; /* the carry */
#endif

  /* Bytes from an upper patch to the lower one. */
  uint32_t out_down = 0, carry_down = 0;

  static DEVICE Cursor of(const Destination &to, const Corner &corner) {
    const tilemlp_sum &sum = to.sum;
    const Place first = corner.patch(0);
    const int rows_left = static_cast<int>(sum.out.rows) - first.row;
    const int cols_left = max(0, min(static_cast<int>(sum.out.cols) - first.col, to.item_cols));
    const uint32_t by_row = (rows_left > 0 ? 0x5555 : 0) | (rows_left > kPatchRows ? 0xaaaa : 0);
    const uint32_t by_col = (1U << (2 * ceil_div(cols_left, kPatchCols))) - 1;
    const int64_t size = sum.fp32 ? sizeof(float) : sizeof(Element);
    const uint32_t flags = (sum.fp32 ? kFp32 : 0) | (sum.add ? kAdd : 0) |
#if LAYER_BIAS
                           (to.bias ? kBias : 0) |
#endif
                           (sum.read_carry ? kReadCarry : 0) | (sum.write_carry ? kWriteCarry : 0);
    void *aside = sum.carry + (first.row * sum.carry_stride) + first.col;
#if LAYER_BIAS
    if (to.bias) aside = const_cast<Element *>(to.bias) + first.col;
#endif
    return {(by_row & by_col) | flags,
            static_cast<char *>(sum.out.data) + (((first.row * sum.out.stride) + first.col) * size),
            static_cast<char *>(aside), static_cast<uint32_t>(kPatchRows * sum.out.stride * size),
            static_cast<uint32_t>(kPatchRows * sum.carry_stride)};
  }

  DEVICE bool has(uint32_t bit) const { return bits & bit; }
  DEVICE bool adds_to_16_bits() const { return (bits & (kAdd | kFp32)) == kAdd; }

  template <class T> DEVICE T *out_at(unsigned patch) const {
    return reinterpret_cast<T *>(out + (patch % 2 * out_down)) + (patch / 2 * kPatchCols);
  }

#if LAYER_BIAS
  DEVICE const Element *bias_at(unsigned patch) const {
    return reinterpret_cast<const Element *>(aside) + (patch / 2 * kPatchCols);
  }
#endif

  DEVICE uint2 *carry_at(unsigned patch) const {
    return reinterpret_cast<uint2 *>(aside + (patch % 2 * carry_down) + (patch / 2 * kPatchCols));
  }
};

struct SumEpilogue {
  static constexpr int kSlices = 2 * kItemCols / kPatchCols, kUnroll = 2;
  static_assert(kSlices / 2 * kPatchBytes <= kWarpScratchBytes);

  Cursor to{};
  Held<kSlices> held{};
  Chunk next_bytes{}; /* of an upper patch and the one below it */

  /* What a slice is added to, which is on its way while the steps before the slice run. */
  Chunk start{};
  uint2 start_carry{};

  /* Value `which` of a word of top halves, in an upper or lower patch. Repeating its byte in the
   * lowest place makes up for the truncation, on average. */
  static DEVICE float join(uint32_t top_halves, uint32_t bytes, int lower, int which) {
    const uint32_t pick = (which ? 0x3200 : 0x1000) + (0x11 * (4 + (2 * lower) + which));
    return __uint_as_float(__byte_perm(top_halves, bytes, pick));
  }

  template <int kCount> DEVICE void hold(const Consumer &consumer, const float (&sums)[kCount]) {
    const auto top_halves = ptx::pick_bytes<0x7632>;
    const auto bytes_of = [&](int group) {
      const auto two = [&](int i) { return ptx::pick_bytes<0x0051>(sums[i], sums[i + 1]); };
      return __byte_perm(two(4 * group), two((4 * group) + 2), 0x5410);
    };
    __syncwarp();
#pragma unroll
    for (int patch = 0; patch < kCount / 8; patch += 2) {
      const int group = 2 * patch;
      held.fragments[patch] = pack_fragment(sums, group, 1, 0, top_halves);
      held.fragments[patch + 1] = pack_fragment(sums, group, 1, 1, top_halves);
      write_fragment(consumer.scratch() + (patch / 2 * kPatchBytes),
                     make_uint4(bytes_of(group), bytes_of(group + 1), bytes_of(group + 2),
                                bytes_of(group + 3)));
    }
    __syncwarp();
  }

  DEVICE void prepare_slice(int slice) {
    start = Chunk{};
    start_carry = make_uint2(0, 0);
    if (!to.has(1U << slice)) return;
#if LAYER_BIAS
    if (to.has(Cursor::kBias)) start = load_chunk(to.bias_at(slice));
#endif
    if (to.adds_to_16_bits()) start = load_chunk(to.out_at<Element>(slice));
    if (to.has(Cursor::kReadCarry)) start_carry = *to.carry_at(slice);
  }

  /* An element has one owner, so adding without waiting still gives the same bits every run. */
  DEVICE void store_fp32(int slice, const float (&values)[kChunk]) const {
    float *out = to.out_at<float>(slice);
#pragma unroll
    for (int i = 0; i < kChunk; i += 4) {
      const float4 four = make_float4(values[i], values[i + 1], values[i + 2], values[i + 3]);
      if (to.has(Cursor::kAdd)) {
        ptx::add_to_global(out + i, four);
      } else {
        *reinterpret_cast<float4 *>(out + i) = four;
      }
    }
  }

  DEVICE void store_16_bit(int slice, float (&values)[kChunk]) const {
    if (to.has(Cursor::kAdd)) {
#pragma unroll
      for (int i = 0; i < kChunk; i++) {
        const uint32_t word = i < 4 ? start_carry.x : start_carry.y;
        const auto carry = static_cast<int8_t>(word >> (i % 4 * 8));
        values[i] += tilemlp_carry_join(start[i], carry);
      }
    }
    Chunk rounded;
#pragma unroll
    for (int i = 0; i < kChunk; i += 2) rounded.set_pair(i, values[i], values[i + 1]);
    store_chunk(to.out_at<Element>(slice), rounded);
    if (!to.has(Cursor::kWriteCarry)) return;

    const auto one = [&](int i) {
      return static_cast<uint8_t>(tilemlp_carry_split(values[i], rounded[i]));
    };
    const auto four = [&](int i) {
      return __byte_perm(__byte_perm(one(i), one(i + 1), 0x40),
                         __byte_perm(one(i + 2), one(i + 3), 0x40), 0x5410);
    };
    *to.carry_at(slice) = make_uint2(four(0), four(4));
  }

  DEVICE void run_slice(const Consumer &consumer, int slice) {
    const int lower = slice % 2;
    const uint32_t scratch = consumer.scratch() + (slice / 2 * kPatchBytes);
    if (!lower) next_bytes = bit_cast<Chunk>(read_swapped(scratch)); /* which frees that scratch */
    const Chunk top_halves = to_chunk(scratch, held.take());
    if (!to.has(1U << slice)) return;

    float values[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; i++) {
      values[i] = join(top_halves.words[i / 2], next_bytes.words[i / 2], lower, i % 2);
#if LAYER_BIAS
      if (to.has(Cursor::kBias)) values[i] += float{LAYER_OUTPUT_SCALE} * start[i];
#endif
    }
    if (to.has(Cursor::kFp32)) {
      store_fp32(slice, values);
    } else {
      store_16_bit(slice, values);
    }
  }
};

} // namespace
