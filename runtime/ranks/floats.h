/* Elements of any type as floats, for C and CUDA alike. */
#ifndef TILEMLP_RANKS_FLOATS_H
#define TILEMLP_RANKS_FLOATS_H

#include "tilemlp_carry.h"

#include <math.h>

TILEMLP_INLINE float tilemlp_widen_fp16(uint32_t half) {
  const uint32_t size = half & 0x7fffU;
  const uint32_t normal = (size << 13) + (size >= 0x7c00 ? 224U << 23 : 112U << 23);
  const uint32_t wide = size < 0x400 ? tilemlp_float_bits((float)size * 0x1p-24F) : normal;
  return tilemlp_bits_float(wide | ((half & 0x8000U) << 16));
}

/* Drops the low bits, rounding to nearest even. */
TILEMLP_INLINE uint32_t tilemlp_round_bits(uint32_t bits, unsigned dropped) {
  return (bits + (1U << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped;
}

TILEMLP_INLINE uint32_t tilemlp_narrow_fp16(float value) {
  const uint32_t sign = (tilemlp_float_bits(value) >> 16) & 0x8000U;
  const uint32_t size = tilemlp_float_bits(value) & 0x7fffffffU;
  if (size >= 143U << 23) return sign | 0x7c00U;
  if (size < 113U << 23) return sign | (uint32_t)lrintf(fabsf(value) * 0x1p24F);
  return sign | tilemlp_round_bits(size - (112U << 23), 13);
}

/* A half is fp16 or bf16. */
TILEMLP_INLINE float tilemlp_widen_half(uint32_t half, tilemlp_dtype dtype) {
  return dtype == TILEMLP_FP16 ? tilemlp_widen_fp16(half) : tilemlp_bits_float(half << 16);
}

TILEMLP_INLINE uint16_t tilemlp_narrow_half(float value, tilemlp_dtype dtype) {
  const uint32_t bits = tilemlp_float_bits(value);
  const uint32_t half =
      dtype == TILEMLP_FP16 ? tilemlp_narrow_fp16(value) : tilemlp_round_bits(bits, 16);
  return (uint16_t)((bits & 0x7fffffffU) <= 0x7f800000U ? half : 0x7fff); /* NaN in both types */
}

TILEMLP_INLINE float tilemlp_load_float(const void *data, tilemlp_dtype dtype, int64_t index) {
  if (dtype == TILEMLP_FP32) return ((const float *)data)[index];
  return tilemlp_widen_half(((const uint16_t *)data)[index], dtype);
}

TILEMLP_INLINE void tilemlp_store_float(void *data, tilemlp_dtype dtype, int64_t index,
                                        float value) {
  if (dtype == TILEMLP_FP32) {
    ((float *)data)[index] = value;
  } else {
    ((uint16_t *)data)[index] = tilemlp_narrow_half(value, dtype);
  }
}

TILEMLP_INLINE void tilemlp_convert_floats(void *to, tilemlp_dtype to_dtype, const void *from,
                                           tilemlp_dtype from_dtype, int64_t count, bool add) {
  for (int64_t i = 0; i < count; i++) {
    const float value = tilemlp_load_float(from, from_dtype, i);
    tilemlp_store_float(to, to_dtype, i, add ? value + tilemlp_load_float(to, to_dtype, i) : value);
  }
}

#endif
