/* The spec's element type, and the chunk: eight neighbouring elements of a row, which is what one
 * thread of any kernel here loads, computes and stores at a time. */
#pragma once

#include "bundle/kernels.h"

#if LAYER_BF16 || LAYER_FP8
#include <cuda_bf16.h>
#endif
#if LAYER_FP16 || LAYER_FP8
#include <cuda_fp16.h>
#endif
#include <string.h>

#define DEVICE __device__ __forceinline__

namespace {

#if LAYER_BF16
using Element = __nv_bfloat16;
#elif LAYER_FP16
using Element = __half;
#else
using Element = float;
#endif

template <class To, class From> DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void *>(&to), static_cast<const void *>(&from), sizeof to);
  return to;
}

template <class T> __host__ DEVICE constexpr T ceil_div(T a, T b) { return (a + b - 1) / b; }

template <class T = Element>
__host__ DEVICE T *at(const tilemlp_matrix &m, int64_t row, int64_t col) {
  return static_cast<T *>(m.data) + (row * m.stride) + col;
}

#if !LAYER_FP32
/* Two neighbouring 16-bit elements share a register. */
DEVICE uint32_t pack_pair(float low, float high) {
#if LAYER_BF16
  return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
#else
  return bit_cast<uint32_t>(__floats2half2_rn(low, high));
#endif
}

DEVICE float unpack_pair(uint32_t pair, int which) {
#if LAYER_BF16
  return __uint_as_float(which ? pair & 0xffff0000U : pair << 16);
#else
  return which ? __high2float(bit_cast<__half2>(pair)) : __low2float(bit_cast<__half2>(pair));
#endif
}
#endif

constexpr int kChunk = 8;

struct alignas(16) Chunk {
  uint32_t words[kChunk * sizeof(Element) / 4];

#if LAYER_FP32
  DEVICE float operator[](int i) const { return __uint_as_float(words[i]); }
  DEVICE void set_pair(int i, float low, float high) {
    words[i] = __float_as_uint(low);
    words[i + 1] = __float_as_uint(high);
  }
#else
  DEVICE float operator[](int i) const { return unpack_pair(words[i / 2], i % 2); }
  DEVICE void set_pair(int i, float low, float high) { words[i / 2] = pack_pair(low, high); }
#endif
};

/* These two need 16-byte alignment, which the workspace and the fused path always have. */
DEVICE Chunk load_chunk(const Element *from) { return *reinterpret_cast<const Chunk *>(from); }
DEVICE void store_chunk(Element *to, const Chunk &chunk) { *reinterpret_cast<Chunk *>(to) = chunk; }

/* Elements past `count` are not read, and come back as zeros. */
DEVICE Chunk load_unaligned(const Element *from, int64_t count = kChunk) {
  if (count >= kChunk && reinterpret_cast<uintptr_t>(from) % 16 == 0) return load_chunk(from);
  Chunk chunk;
#pragma unroll
  for (int i = 0; i < kChunk; i += 2) {
    chunk.set_pair(i, i < count ? float(from[i]) : 0.0F, i + 1 < count ? float(from[i + 1]) : 0.0F);
  }
  return chunk;
}

} // namespace
