/* The two 8-bit formats of the OCP specification, for C and CUDA alike.
 *
 * Both round to nearest, ties to even, and a finite value beyond the range becomes the largest one.
 * A NaN stays a NaN. An infinity stays one in E5M2, and becomes a NaN in E4M3, which has none. */
#ifndef TILEMLP_FP8_H
#define TILEMLP_FP8_H

#include "tilemlp_carry.h"

#define TILEMLP_E4M3_MAX 448.0F
#define TILEMLP_E5M2_MAX 57344.0F

/* The code of a finite magnitude, which is given as its bits in fp32. */
TILEMLP_INLINE uint32_t tilemlp_fp8_round(uint32_t size, uint32_t fraction_bits, uint32_t bias,
                                          uint32_t largest) {
  const uint32_t dropped = 23 - fraction_bits;
  const uint32_t rebias = (127 - bias) << 23;
  const uint32_t half = (1U << (dropped - 1)) - 1 + ((size >> dropped) & 1U);
  const uint32_t normal = (size - rebias + half) >> dropped;

  /* The last place of `shift` in fp32 is that of a subnormal. */
  const uint32_t shift = rebias + ((dropped + 1) << 23);
  const uint32_t subnormal =
      tilemlp_float_bits(tilemlp_bits_float(size) + tilemlp_bits_float(shift)) - shift;
  const uint32_t code = size < rebias + (1U << 23) ? subnormal : normal;
  return code < largest ? code : largest;
}

/* The bits in fp32 of a finite code without its sign. No subnormal float is involved. */
TILEMLP_INLINE uint32_t tilemlp_fp8_widen(uint32_t code, uint32_t fraction_bits, uint32_t bias) {
  const uint32_t normal = (code << (23 - fraction_bits)) + ((127 - bias) << 23);
  const float step = tilemlp_bits_float((128 - bias - fraction_bits) << 23);
  return code >> fraction_bits ? normal : tilemlp_float_bits((float)(int32_t)code * step);
}

TILEMLP_INLINE uint8_t tilemlp_float_to_e4m3(float value) {
  const uint32_t bits = tilemlp_float_bits(value);
  const uint32_t size = bits & 0x7fffffffU;
  const uint32_t code = size < 0x7f800000U ? tilemlp_fp8_round(size, 3, 7, 0x7e) : 0x7f;
  return (uint8_t)(code | ((bits >> 24) & 0x80U));
}

TILEMLP_INLINE float tilemlp_e4m3_to_float(uint8_t code) {
  const uint32_t size = code & 0x7fU;
  const uint32_t bits = size < 0x7f ? tilemlp_fp8_widen(size, 3, 7) : 0x7fc00000U;
  return tilemlp_bits_float(bits | ((code & 0x80U) << 24));
}

TILEMLP_INLINE uint8_t tilemlp_float_to_e5m2(float value) {
  const uint32_t bits = tilemlp_float_bits(value);
  const uint32_t size = bits & 0x7fffffffU;
  const uint32_t special = size == 0x7f800000U ? 0x7c : 0x7f;
  const uint32_t code = size < 0x7f800000U ? tilemlp_fp8_round(size, 2, 15, 0x7b) : special;
  return (uint8_t)(code | ((bits >> 24) & 0x80U));
}

TILEMLP_INLINE float tilemlp_e5m2_to_float(uint8_t code) {
  const uint32_t size = code & 0x7fU;
  const uint32_t special = size == 0x7c ? 0x7f800000U : 0x7fc00000U;
  const uint32_t bits = size < 0x7c ? tilemlp_fp8_widen(size, 2, 15) : special;
  return tilemlp_bits_float(bits | ((code & 0x80U) << 24));
}

#endif
