/* How FP8 copies lie, and how accumulators get there.
 *
 * A piece, 8 rows by 16 codes, is 128 bytes in a row: what wgmma reads at once without a swizzle,
 * and what a warp stores at once. Within each row the codes go 0, 8, 1, 9 ... 7, 15. Both factors
 * have that order, so a sum does not notice, and it is the order in which the accumulators of 16
 * tokens by 16 units give whole pieces both ways round. */
#pragma once

#include "cuda/sm90/fp8/format.cuh"
#include "cuda/sm90/fp8/ptx.cuh"

namespace {

/* Entry `index` of the piece in slab `slab` and span `span` of a matrix, where a span is 16 columns
 * and a piece has kCount entries. Pieces are counted in 32 bits, which keeps an address to a few
 * instructions. */
template <class T, int kCount>
DEVICE T *in_piece(const tilemlp_matrix &m, uint32_t slab, uint32_t span, uint32_t index) {
  const uint32_t piece = (slab * (static_cast<uint32_t>(m.stride) / kAlignment)) + span;
  return static_cast<T *>(m.data) + index + (uint64_t{piece} * kCount);
}

/* The 16 codes of one row, from an aligned column. */
DEVICE uint4 *codes_at(const tilemlp_matrix &copy, uint32_t row, uint32_t col) {
  return in_piece<uint4, kSlab>(copy, row / kSlab, col / kAlignment, row % kSlab);
}

/* A fragment is one thread's share of 16 tokens by 16 columns in bf16, two groups of 8 columns. In
 * memory the warp's fragments follow each other. */
DEVICE uint4 *fragment_at(const tilemlp_matrix &sums, uint32_t token, uint32_t col) {
  return in_piece<uint4, 32>(sums, token / kAlignment, col / kAlignment, ptx::lane());
}

template <int kCount> DEVICE uint4 round_fragment(const float (&sums)[kCount], int index) {
  const auto word = [&](int i) {
    return bit_cast<uint32_t>(
        __floats2bfloat162_rn(sums[(8 * index) + i], sums[(8 * index) + i + 1]));
  };
  return make_uint4(word(0), word(2), word(4), word(6));
}

/* One thread's share of a group: two neighbouring columns of a token, and of the token 8 below. */
struct Quad {
  float values[2][2]; /* by token, then column */

  static DEVICE Quad of(uint32_t upper, uint32_t lower) {
    return {{{__uint_as_float(upper << 16), __uint_as_float(upper & 0xffff0000U)},
             {__uint_as_float(lower << 16), __uint_as_float(lower & 0xffff0000U)}}};
  }

  DEVICE Quad times_tokens(float2 by) const {
    return {
        {{values[0][0] * by.x, values[0][1] * by.x}, {values[1][0] * by.y, values[1][1] * by.y}}};
  }

  DEVICE Quad times_columns(float2 by) const {
    return {
        {{values[0][0] * by.x, values[0][1] * by.y}, {values[1][0] * by.x, values[1][1] * by.y}}};
  }

  DEVICE Quad plus_columns(float2 by) const {
    return {
        {{values[0][0] + by.x, values[0][1] + by.y}, {values[1][0] + by.x, values[1][1] + by.y}}};
  }

  /* Each half has a column's two tokens. An infinity would saturate, so it becomes a NaN first. */
  DEVICE uint32_t encode() const {
    const auto at = [&](int token, int col) {
      const float value = values[token][col];
      return ACTIVATION_MAY_OVERFLOW ? __fmaf_rn(value, 0.0F, value) : value;
    };
    return ptx::to_e4m3(at(0, 0), at(1, 0), at(0, 1), at(1, 1));
  }
};

} // namespace
