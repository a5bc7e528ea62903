/* Elements of any type as floats, for C and CUDA alike. */
#ifndef TILEMLP_RANKS_FLOATS_H
#define TILEMLP_RANKS_FLOATS_H

/* This code serves every spec, so it takes only the part of that header that depends on none. */
#define LAYER_FP16 0
#define LAYER_BF16 0
#include "tilemlp_carry.h"

#include <math.h>

/* IEEE's arithmetic, whatever flags a trainer compiles this with. nvcc's --use_fast_math leaves
 * written PTX alone. On the host, a volatile divisor cannot be traded for its reciprocal, and
 * cpu/environment.h sees to subnormal numbers. */
#ifdef __CUDACC__
#define TILEMLP_IEEE(name, instruction)                                                            \
  TILEMLP_INLINE float name(float a, float b) {                                                    \
    float result;                                                                                  \
    asm(instruction " %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));                               \
    return result;                                                                                 \
  }
TILEMLP_IEEE(tilemlp_add, "add.rn.f32")
TILEMLP_IEEE(tilemlp_multiply, "mul.rn.f32")
TILEMLP_IEEE(tilemlp_divide, "div.rn.f32")
#else
TILEMLP_INLINE float tilemlp_multiply(float a, float b) { return a * b; }

TILEMLP_INLINE float tilemlp_divide(float a, float b) {
  const volatile float divisor = b;
  return a / divisor;
}
#endif

/* -ffast-math assumes that isnan() is false. */
TILEMLP_INLINE bool tilemlp_is_nan(float value) {
  return (tilemlp_float_bits(value) & 0x7fffffffU) > 0x7f800000U;
}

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
  return (uint16_t)(tilemlp_is_nan(value) ? 0x7fff : half); /* NaN in both types */
}

/* A carry is what rounding a sum to a half has lost, in 256ths of the half's last place. This gives
 * the bits of the power of two that a carry of 1 is worth. */
TILEMLP_INLINE uint32_t tilemlp_carry_unit(float rounded, tilemlp_dtype dtype) {
  const uint32_t places = dtype == TILEMLP_FP16 ? 10 + 8 : 7 + 8;
  const uint32_t least = dtype == TILEMLP_FP16 ? 127 - 14 : places + 1;
  const uint32_t exponent = (tilemlp_float_bits(rounded) >> 23) & 0xffU;
  return ((exponent > least ? exponent : least) - places) << 23;
}

TILEMLP_INLINE int8_t tilemlp_carry_of(float sum, float rounded, tilemlp_dtype dtype) {
  if ((tilemlp_float_bits(rounded) & 0x7f800000U) == 0x7f800000U) return 0;
  const float per_unit = tilemlp_bits_float(0x7f000000U - tilemlp_carry_unit(rounded, dtype));
  return (int8_t)lrintf(fminf((sum - rounded) * per_unit, 127));
}

TILEMLP_INLINE float tilemlp_with_carry(float rounded, int8_t carry, tilemlp_dtype dtype) {
  return rounded + ((float)carry * tilemlp_bits_float(tilemlp_carry_unit(rounded, dtype)));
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
