/* Elements of any type as floats, on the host. */
#ifndef TILEMLP_RANKS_FLOATS_H
#define TILEMLP_RANKS_FLOATS_H

#include "tilemlp.h"

#include <math.h>

typedef union tilemlp_float_bits {
  float value;
  uint32_t bits;
} tilemlp_float_bits;

static inline float tilemlp_widen_fp16(uint32_t half) {
  const uint32_t size = half & 0x7fffU;
  tilemlp_float_bits wide = {.bits = (size << 13) + (size >= 0x7c00 ? 224U << 23 : 112U << 23)};
  if (size < 0x400) wide.value = (float)size * 0x1p-24F;
  wide.bits |= (half & 0x8000U) << 16;
  return wide.value;
}

/* Drops the low bits, rounding to nearest even. */
static inline uint32_t tilemlp_round_bits(uint32_t bits, unsigned dropped) {
  return (bits + (1U << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped;
}

static inline uint32_t tilemlp_narrow_fp16(tilemlp_float_bits wide) {
  const uint32_t sign = (wide.bits >> 16) & 0x8000U;
  const uint32_t size = wide.bits & 0x7fffffffU;
  if (size >= 143U << 23) return sign | 0x7c00U;
  if (size < 113U << 23) return sign | (uint32_t)lrintf(fabsf(wide.value) * 0x1p24F);
  return sign | tilemlp_round_bits(size - (112U << 23), 13);
}

static inline float tilemlp_load_float(const void *data, tilemlp_dtype dtype, int64_t index) {
  if (dtype == TILEMLP_FP32) return ((const float *)data)[index];
  const uint32_t half = ((const uint16_t *)data)[index];
  if (dtype == TILEMLP_FP16) return tilemlp_widen_fp16(half);
  return (tilemlp_float_bits){.bits = half << 16}.value;
}

static inline void tilemlp_store_float(void *data, tilemlp_dtype dtype, int64_t index,
                                       float value) {
  if (dtype == TILEMLP_FP32) {
    ((float *)data)[index] = value;
    return;
  }
  const tilemlp_float_bits wide = {value};
  uint32_t half = 0x7fff; /* NaN in both types */
  if ((wide.bits & 0x7fffffffU) <= 0x7f800000U) {
    half = dtype == TILEMLP_FP16 ? tilemlp_narrow_fp16(wide) : tilemlp_round_bits(wide.bits, 16);
  }
  ((uint16_t *)data)[index] = (uint16_t)half;
}

static inline void tilemlp_convert_floats(void *to, tilemlp_dtype to_dtype, const void *from,
                                          tilemlp_dtype from_dtype, int64_t count, bool add) {
  for (int64_t i = 0; i < count; i++) {
    const float value = tilemlp_load_float(from, from_dtype, i);
    tilemlp_store_float(to, to_dtype, i, add ? value + tilemlp_load_float(to, to_dtype, i) : value);
  }
}

#endif
