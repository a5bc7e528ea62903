/* A running sum in a 16-bit gradient buffer plus one byte of scratch, for C and CUDA alike.
 *
 * The buffer holds the sum rounded to its type. The byte holds what that rounding lost, in 256ths
 * of the buffer's last place, so each addition costs 1/256 of a rounding error and the sum needs a
 * quarter of the scratch of an fp32 accumulator. */
#ifndef TILEMLP_CARRY_H
#define TILEMLP_CARRY_H

#include "tilemlp.h"

#include <string.h>

#ifdef __CUDACC__
#define TILEMLP_INLINE static __device__ __forceinline__
#else
#define TILEMLP_INLINE static inline
#endif

TILEMLP_INLINE uint32_t tilemlp_float_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

TILEMLP_INLINE float tilemlp_bits_float(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

/* The bits of the power of two that one step of an fp16 carry is worth beside `rounded`. It stops
 * shrinking where fp16 turns subnormal. */
TILEMLP_INLINE uint32_t tilemlp_fp16_carry_step(float rounded) {
  const uint32_t least = (127U - 14U) << 23;
  const uint32_t exponent = tilemlp_float_bits(rounded) & 0x7f800000U;
  return (exponent > least ? exponent : least) - (18U << 23);
}

/* `rounded` is `sum` rounded to nearest in `dtype`. An infinity or NaN in `sum` survives. */
TILEMLP_INLINE int8_t tilemlp_carry_split(float sum, float rounded, tilemlp_dtype dtype) {
  if (dtype == TILEMLP_BF16) {
    /* bf16 is the top half of fp32, so the carry is the second byte of the bits' difference. */
    const int32_t lost = (int32_t)(tilemlp_float_bits(sum) - tilemlp_float_bits(rounded) + 0x80U);
    return (int8_t)((uint32_t)(lost < 0x7fff ? lost : 0x7fff) >> 8);
  }
  const float per_step = tilemlp_bits_float(0x7f000000U - tilemlp_fp16_carry_step(rounded));
  const float steps = (sum - rounded) * per_step;

  /* Adding 1.5 * 2^23 leaves the nearest integer in the low bits. */
  return (int8_t)tilemlp_float_bits((steps < 127.0F ? steps : 127.0F) + 12582912.0F);
}

TILEMLP_INLINE float tilemlp_carry_join(float rounded, int8_t carry, tilemlp_dtype dtype) {
  if (dtype == TILEMLP_BF16) {
    return tilemlp_bits_float(tilemlp_float_bits(rounded) + (uint32_t)(carry * 256));
  }
  return rounded + ((float)carry * tilemlp_bits_float(tilemlp_fp16_carry_step(rounded)));
}

#endif
