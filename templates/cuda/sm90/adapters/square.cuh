/* A square is 128 tokens by 128 columns of a thin product's wide operand, in shared memory: four
 * boxes, the upper two first. These edit one in place, between TMA and the tensor cores. Each warp
 * owns 16 of its rows. */
#pragma once

#include "cuda/sm90/adapters/boxes.cuh"

#if LAYER_FP8
#include "cuda/sm90/fp8/ptx.cuh"
#endif

namespace {

constexpr int kSquare = 2 * kBox, kSquareBytes = 4 * kBoxBytes, kBoxChunks = kBox / kChunk;
static_assert(kSquare == kConsumerWarps * kWarpRows);

namespace ptx {

DEVICE void store_shared(uint32_t to, uint4 value) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(value.x), "r"(value.y),
               "r"(value.z), "r"(value.w)
               : "memory");
}

/* Makes every consumer's stores to shared memory visible to the tensor cores. */
DEVICE void publish_to_wgmma() {
  asm volatile("fence.proxy.async.shared::cta;\nbar.sync 1, %0;" ::"n"(32 * kConsumerWarps)
               : "memory");
}

} // namespace ptx

DEVICE uint32_t box_of(uint32_t square, int down, int across) {
  return square + (((2 * down) + across) * kBoxBytes);
}

/* Where the swizzle puts a chunk of a row. */
DEVICE uint32_t chunk_of(uint32_t square, uint32_t row, uint32_t chunk) {
  return box_of(square, static_cast<int>(row / kBox), static_cast<int>(chunk / kBoxChunks)) +
         (row % kBox * kBoxRowBytes) + (((chunk ^ row) % kBoxChunks) * sizeof(Chunk));
}

/* Zeroes what dropout drops, in the squares from token `top` on. A thread takes half a row. */
struct Dropper {
  const tilemlp_mask &mask;
  uint64_t key;

  static DEVICE uint32_t row() {
    return (threadIdx.x / 32 * kWarpRows) + (threadIdx.x % kWarpRows);
  }

  DEVICE Dropper(const tilemlp_mask &from, int top)
      : mask(from), key(from.threshold ? mask_key(&from, top + static_cast<int>(row())) : 0) {}

  DEVICE void drop(uint32_t square, int left) const {
    const uint32_t first = threadIdx.x % 32 / kWarpRows * kBoxChunks;
    const uint32_t first_pair = (mask.col + left + (first * kChunk)) / 2;
    Chunk next = bit_cast<Chunk>(ptx::load_shared(chunk_of(square, row(), first)));
#pragma unroll
    for (int i = 0; i < kBoxChunks; i++) {
      Chunk chunk = next;
      if (i + 1 < kBoxChunks) {
        next = bit_cast<Chunk>(ptx::load_shared(chunk_of(square, row(), first + i + 1)));
      }
#pragma unroll
      for (int pair = 0; pair < kChunk / 2; pair++) {
        const uint32_t bits = mask_bits(key, first_pair + (i * kChunk / 2) + pair);
        if (!keeps(mask, bits, 0)) chunk.words[pair] &= 0xffff0000U;
        if (!keeps(mask, bits, 1)) chunk.words[pair] &= 0xffffU;
      }
      ptx::store_shared(chunk_of(square, row(), first + i), bit_cast<uint4>(chunk));
    }
  }
};
#if LAYER_FP8

/* What an FP8 copy's codes are worth. The vectors are null if the operand has 16 bits. */
struct CodeScales {
  const float *tokens, *cols;
  int token_count, col_count;
};

/* Widens codes to 16 bits. They arrive in the square's two left boxes, where each slab lies just
 * where its own rows will, so a warp overwrites only what it has read itself. A thread takes one
 * piece in each of four rows. */
struct Widener {
  static constexpr int kRows = 4;

  const CodeScales &scales;
  float of_tokens[kRows], of_cols[kAlignment];

  static DEVICE uint32_t piece() { return threadIdx.x % 32 / 4; }

  /* Eight neighbouring lanes have eight different rows, and so different banks. */
  static DEVICE uint32_t row(int i) {
    return (threadIdx.x / 32 * kWarpRows) + ((threadIdx.x % kSlab) ^ (4 * i));
  }

  DEVICE Widener(const CodeScales &from, int top) : scales(from), of_tokens{}, of_cols{} {
#pragma unroll
    for (int i = 0; i < kRows; i++) {
      const int token = top + static_cast<int>(row(i));
      if (token < scales.token_count) of_tokens[i] = scales.tokens[token];
    }
  }

  DEVICE void fetch_scales(int left) {
    const int col = left + static_cast<int>(piece() * kAlignment);
#pragma unroll
    for (int i = 0; i < kAlignment; i += 4) {
      const float4 four = col < scales.col_count
                              ? *reinterpret_cast<const float4 *>(scales.cols + col + i)
                              : float4{};
      memcpy(of_cols + i, &four, sizeof four);
    }
  }

  DEVICE void widen(uint32_t square) const {
    Chunk codes[kRows];
#pragma unroll
    for (int i = 0; i < kRows; i++) {
      const uint32_t slab = box_of(square, static_cast<int>(row(i) / kBox), 0) +
                            (row(i) % kBox / kSlab * kSlab * kSquare);
      codes[i] = bit_cast<Chunk>(
          ptx::load_shared(slab + (((piece() * kSlab) + (row(i) % kSlab)) * kAlignment)));
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kRows; i++) {
      const auto worth = [&](float code, int col) { return code * of_cols[col] * of_tokens[i]; };
      Chunk halves[2];
#pragma unroll
      for (int col = 0; col < kChunk; col += 2) {
        const float2 even = ptx::from_e4m3(codes[i].words[col / 2]);
        const float2 odd = ptx::from_e4m3(codes[i].words[col / 2] >> 16);
        halves[0].set_pair(col, worth(even.x, col), worth(odd.x, col + 1));
        halves[1].set_pair(col, worth(even.y, kChunk + col), worth(odd.y, kChunk + col + 1));
      }
#pragma unroll
      for (int half = 0; half < 2; half++) {
        ptx::store_shared(chunk_of(square, row(i), (2 * piece()) + half),
                          bit_cast<uint4>(halves[half]));
      }
    }
    __syncwarp();
  }
};
#endif

} // namespace
