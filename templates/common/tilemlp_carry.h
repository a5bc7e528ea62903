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
#define TILEMLP_INLINE static __device__ __forceinline__ __attribute__((unused))
#else
#define TILEMLP_INLINE static inline __attribute__((unused))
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

/* tilemlp_carry_split gives the carry of `sum`, where `rounded` is `sum` rounded to nearest in the
 * spec's type. An infinity or NaN in `sum` survives. tilemlp_carry_join puts the two together. */
#if LAYER_FP16
/* The bits of the power of two that a carry of 1 is worth beside `rounded`. It stops shrinking
 * where fp16 turns subnormal. */
TILEMLP_INLINE uint32_t tilemlp_carry_worth(float rounded) {
  const uint32_t least = (127U - 14U) << 23;
  const uint32_t exponent = tilemlp_float_bits(rounded) & 0x7f800000U;
  return (exponent > least ? exponent : least) - (18U << 23);
}

TILEMLP_INLINE int8_t tilemlp_carry_split(float sum, float rounded) {
  const float inverse_worth = tilemlp_bits_float(0x7f000000U - tilemlp_carry_worth(rounded));
  const float carry = (sum - rounded) * inverse_worth;

  /* Adding 1.5 * 2^23 leaves the nearest integer in the low bits. */
  return (int8_t)tilemlp_float_bits((carry < 127.0F ? carry : 127.0F) + 12582912.0F);
}

TILEMLP_INLINE float tilemlp_carry_join(float rounded, int8_t carry) {
  return rounded + ((float)carry * tilemlp_bits_float(tilemlp_carry_worth(rounded)));
}
#elif LAYER_BF16
TILEMLP_INLINE int8_t tilemlp_carry_split(float sum, float rounded) {
  /* bf16 is the top half of fp32, so the carry is the second byte of the bits' difference. */
  const int32_t lost = (int32_t)(tilemlp_float_bits(sum) - tilemlp_float_bits(rounded) + 0x80U);
  return (int8_t)((uint32_t)(lost < 0x7fff ? lost : 0x7fff) >> 8);
}

TILEMLP_INLINE float tilemlp_carry_join(float rounded, int8_t carry) {
  return tilemlp_bits_float(tilemlp_float_bits(rounded) + (uint32_t)(carry * 256));
}
#else
TILEMLP_INLINE int8_t tilemlp_carry_split(float sum, float rounded) {
  (void)sum, (void)rounded; /* in fp32 nothing is lost */
  return 0;
}

TILEMLP_INLINE float tilemlp_carry_join(float rounded, int8_t carry) {
  (void)carry;
  return rounded;
}
#endif

#endif
