/* The functions that activations are written in. libm's would keep a loop scalar; these have no
 * branches or tables, are good to a few units in the last place, and pass NaN on. */
#ifndef TILEMLP_CPU_PRIMITIVES_H
#define TILEMLP_CPU_PRIMITIVES_H

#include "cpu/simd.h"

#define SIGN_BIT 0x80000000U
#define INFINITY_BITS 0x7f800000U
#define NAN_BITS 0x7fc00000U

/* ln 2 in two parts, the first short enough that its product with an exponent is exact. */
#define LN2_HIGH 0.693359375F
#define LN2_LOW (-2.12194440e-4F)

/* By the bits, which -ffinite-math-only cannot fold away. */
TILEMLP_INLINE bool is_nan(float x) {
  return (int32_t)(tilemlp_float_bits(x) & ~SIGN_BIT) > (int32_t)INFINITY_BITS;
}

TILEMLP_INLINE float magnitude(float x) {
  return tilemlp_bits_float(tilemlp_float_bits(x) & ~SIGN_BIT);
}

TILEMLP_INLINE float with_sign_of(float x, float positive) {
  return tilemlp_bits_float(tilemlp_float_bits(positive) | (tilemlp_float_bits(x) & SIGN_BIT));
}

TILEMLP_INLINE float power_of_two(int32_t exponent) {
  return tilemlp_bits_float(((uint32_t)exponent + 127U) << 23);
}

/* c[0] + c[1] x + ... + c[6] x^6 */
TILEMLP_INLINE float polynomial(float x, const float c[7]) {
  const float square = x * x;
  const float high = c[4] + (c[5] * x) + (c[6] * square);
  return c[0] + (x * (c[1] + (c[2] * x) + (square * (c[3] + (x * high)))));
}

TILEMLP_INLINE float tm_min(float a, float b) {
  const float smaller = a < b ? a : b;
  return is_nan(a) ? a : smaller;
}

TILEMLP_INLINE float tm_max(float a, float b) {
  const float larger = a > b ? a : b;
  return is_nan(a) ? a : larger;
}

TILEMLP_INLINE float tm_recip(float x) { return 1.0F / x; }

/* e^x = 2^n e^r, with |r| <= ln(2) / 2. */
TILEMLP_INLINE float tm_exp(float x) {
  static const float series[7] = {1.0F,       1.0F / 2,   1.0F / 6,   1.0F / 24,
                                  1.0F / 120, 1.0F / 720, 1.0F / 5040};
  /* Beyond these bounds the result is 0 or infinite anyway. A NaN passes through r. */
  const float above = x < -105.0F ? -105.0F : x;
  const float bounded = above > 89.0F ? 89.0F : above;
  /* Adding 1.5 * 2^23 leaves the nearest integer in the low bits. */
  const int32_t n = (int32_t)(tilemlp_float_bits((bounded * 1.44269504F) + 12582912.0F) -
                              tilemlp_float_bits(12582912.0F));
  const float r = (bounded - ((float)n * LN2_HIGH)) - ((float)n * LN2_LOW);
  /* 2^n in two factors, since it may itself be out of range. */
  const int32_t half = n >> 1;
  return (1.0F + (r * polynomial(r, series))) * power_of_two(half) * power_of_two(n - half);
}

/* ln x = n ln 2 + 2 atanh((m - 1) / (m + 1)), with x = 2^n m and m within sqrt(2) of 1. */
TILEMLP_INLINE float tm_log(float x) {
  static const float series[7] = {2.0F,     2.0F / 3,  2.0F / 5, 2.0F / 7,
                                  2.0F / 9, 2.0F / 11, 2.0F / 13};
  const uint32_t bits = tilemlp_float_bits(x);
  const bool subnormal = bits < 0x00800000U;
  const uint32_t normal = tilemlp_float_bits(subnormal ? x * 0x1p23F : x);
  const int32_t exponent = (int32_t)(normal - tilemlp_float_bits(0.70710678F)) >> 23;
  const float m = tilemlp_bits_float(normal - ((uint32_t)exponent << 23));
  const float n = (float)(exponent - (subnormal ? 23 : 0));
  const float s = (m - 1.0F) / (m + 1.0F);
  const float finite = (n * LN2_HIGH) + ((n * LN2_LOW) + (s * polynomial(s * s, series)));

  const uint32_t outside = bits == INFINITY_BITS ? INFINITY_BITS : NAN_BITS;
  const uint32_t nonzero = bits < INFINITY_BITS ? tilemlp_float_bits(finite) : outside;
  return tilemlp_bits_float((bits & ~SIGN_BIT) == 0 ? SIGN_BIT | INFINITY_BITS : nonzero);
}

/* From e^-|x|, which cannot overflow. */
TILEMLP_INLINE float tm_sigmoid(float x) {
  const float decay = tm_exp(-magnitude(x));
  return (x < 0.0F ? decay : 1.0F) / (1.0F + decay);
}

/* max(x, 0) + ln(1 + e^-|x|), where ln(1 + d) = 2 atanh(d / (2 + d)) keeps a small d. */
TILEMLP_INLINE float tm_softplus(float x) {
  static const float series[7] = {2.0F,     2.0F / 3,  2.0F / 5, 2.0F / 7,
                                  2.0F / 9, 2.0F / 11, 2.0F / 13};
  const float decay = tm_exp(-magnitude(x));
  const float s = decay / (2.0F + decay);
  return tm_max(x, 0.0F) + (s * polynomial(s * s, series));
}

/* Near zero 1 - e^-2|x| cancels, and the series takes over. */
TILEMLP_INLINE float tm_tanh(float x) {
  static const float series[7] = {1.0F,         -1.0F / 3,      2.0F / 15,    -17.0F / 315,
                                  62.0F / 2835, -8.8632355e-3F, 3.5921280e-3F};
  const float size = magnitude(x);
  const float decay = tm_exp(-2.0F * size);
  const float near = size * polynomial(size * size, series);
  return with_sign_of(x, size < 0.4F ? near : (1.0F - decay) / (1.0F + decay));
}

/* Minimax fits: erf(x) / x in x^2 below 1, and ln erfc(x) from 1 to 4, where erf rounds to 1. */
TILEMLP_INLINE float tm_erf(float x) {
  static const float ratio[7] = {1.12837917F,   -0.37612626F,    0.112835854F,  -0.0268538091F,
                                 5.1883231e-3F, -8.01014714e-4F, 7.85368829e-5F};
  static const float log_tail[7] = {-7.26492959e-4F, -1.12548733F,    -0.640871465F, -0.100679263F,
                                    0.0206470862F,   -2.64264201e-3F, 1.54550202e-4F};
  const float size = magnitude(x);
  const float near = size * polynomial(size * size, ratio);
  const float far = 1.0F - tm_exp(polynomial(size > 4.0F ? 4.0F : size, log_tail));
  return with_sign_of(x, size < 1.0F ? near : far);
}

#endif
