/* The epilogue of a plain product: adds an item to a tilemlp_sum.
 *
 * An item must wait for its epilogue with more than 16 bits, or every tile would round the sum.
 * So registers hold the top half of each fp32 value and the warp's scratch its next byte: 16
 * significant bits, as many as a bf16 gradient and its carry have. */
#pragma once

#include "hopper_epilogue.cuh"

namespace {

struct Destination {
  tilemlp_sum sum;
  const Element *bias;
  float bias_scale;
  int patches; /* that an item's columns fill */
};

struct SumEpilogue {
  static constexpr int kSlices = 2 * kItemCols / kPatchCols, kUnroll = 2;
  static_assert(kSlices / 2 * kPatchBytes <= kWarpScratchBytes);

  const Destination *destinations;
  int product = 0;
  Corner corner{};
  Held<kSlices> held{};
  Chunk next_bytes{}; /* of an upper patch and the one below it */

  /* What the sum holds so far, on its way while the steps before a slice run. */
  Chunk old{};
  uint2 old_carry{};

  template <int kCount>
  DEVICE void hold(const Consumer &consumer, const Item &item, const float (&sums)[kCount]) {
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
    product = item.product;
    corner = Corner::of(consumer, item);
  }

  static DEVICE uint2 *carry_at(const tilemlp_sum &sum, const Place &here) {
    return reinterpret_cast<uint2 *>(sum.carry + (here.row * sum.carry_stride) + here.col);
  }

  DEVICE bool exists(int slice, const Place &here) const {
    const Destination &to = destinations[product];
    return slice < to.patches && here.inside(to.sum.out.rows, to.sum.out.cols);
  }

  DEVICE void prepare_slice(int slice) {
    const tilemlp_sum &sum = destinations[product].sum;
    const Place here = corner.patch(slice);
    old = Chunk{};
    old_carry = make_uint2(0, 0);
    if (!sum.add || sum.fp32 || !exists(slice, here)) return;
    old = Aligned::load(at(sum.out, here.row, here.col));
    if (sum.read_carry) old_carry = *carry_at(sum, here);
  }

  /* An element has one owner, so adding without waiting still gives the same bits every run. */
  static DEVICE void store_fp32(const tilemlp_sum &sum, const Place &here,
                                const float (&values)[kChunk]) {
    float *out = at<float>(sum.out, here.row, here.col);
#pragma unroll
    for (int i = 0; i < kChunk; i += 4) {
      const float4 four = make_float4(values[i], values[i + 1], values[i + 2], values[i + 3]);
      if (sum.add) {
        ptx::add_to_global(out + i, four);
      } else {
        *reinterpret_cast<float4 *>(out + i) = four;
      }
    }
  }

  DEVICE void store_16_bit(const tilemlp_sum &sum, const Place &here,
                           float (&values)[kChunk]) const {
    if (sum.add) {
#pragma unroll
      for (int i = 0; i < kChunk; i++) {
        const uint32_t word = i < 4 ? old_carry.x : old_carry.y;
        const auto carry = static_cast<int8_t>(word >> (i % 4 * 8));
        values[i] += tilemlp_carry_join(old[i], carry, LAYER_DTYPE);
      }
    }
    Chunk rounded;
#pragma unroll
    for (int i = 0; i < kChunk; i += 2) rounded.set_pair(i, values[i], values[i + 1]);
    Aligned::store(at(sum.out, here.row, here.col), rounded);
    if (!sum.write_carry) return;

    const auto two = [&](int i) {
      return __byte_perm(tilemlp_carry_split(values[i], rounded[i], LAYER_DTYPE),
                         tilemlp_carry_split(values[i + 1], rounded[i + 1], LAYER_DTYPE), 0x0040);
    };
    *carry_at(sum, here) =
        make_uint2(__byte_perm(two(0), two(2), 0x5410), __byte_perm(two(4), two(6), 0x5410));
  }

  DEVICE void run_slice(const Consumer &consumer, int slice) {
    const Destination &to = destinations[product];
    const int lower = slice % 2;
    const uint32_t scratch = consumer.scratch() + (slice / 2 * kPatchBytes);
    if (!lower) next_bytes = bit_cast<Chunk>(read_swapped(scratch)); /* which frees that scratch */
    const Chunk top_halves = to_chunk(scratch, held.take());
    const Place here = corner.patch(slice);
    if (!exists(slice, here)) return;

    /* Repeating the byte in the lowest place undoes the truncation's bias, on average. */
    float values[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; i++) {
      const uint32_t pick = (i % 2 ? 0x3200 : 0x1000) + (0x11 * (4 + (2 * lower) + (i % 2)));
      values[i] =
          __uint_as_float(__byte_perm(top_halves.words[i / 2], next_bytes.words[i / 2], pick));
    }
    if (LAYER_BIAS && to.bias) {
      const Chunk bias = Aligned::load(to.bias + here.col);
#pragma unroll
      for (int i = 0; i < kChunk; i++) values[i] += to.bias_scale * bias[i];
    }
    if (to.sum.fp32) {
      store_fp32(to.sum, here, values);
    } else {
      store_16_bit(to.sum, here, values);
    }
  }
};

} // namespace
