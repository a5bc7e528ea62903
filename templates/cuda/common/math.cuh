/* The functions that an activation is made of. The 16-bit types take the hardware's exp and
 * reciprocal, whose few units of error in fp32 vanish in their rounding. */
#pragma once

#include "tilemlp_carry.h"

TILEMLP_INLINE float tm_exp(float x) {
  if (LAYER_FP32) return expf(x);
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.44269504F));
  return power;
}

TILEMLP_INLINE float tm_recip(float x) {
  if (LAYER_FP32) return 1.0F / x;
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
  return inverse;
}

/* Unlike fminf and fmaxf, these pass a NaN on, so that a loss scaler sees it. */
TILEMLP_INLINE float tm_min(float a, float b) {
  float least;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(least) : "f"(a), "f"(b));
  return least;
}

TILEMLP_INLINE float tm_max(float a, float b) {
  float most;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(most) : "f"(a), "f"(b));
  return most;
}

TILEMLP_INLINE float tm_sigmoid(float x) {
  return tm_recip(1.0F + tm_exp(-x));
}

/* Not tanhf, which a trainer's --use_fast_math would cut to 11 bits. */
TILEMLP_INLINE float tm_tanh(float x) {
  const float grown = expm1f(2.0F * tm_min(x, 10.0F));
  return grown * tm_recip(grown + 2.0F);
}

TILEMLP_INLINE float tm_softplus(float x) {
  return tm_max(x, 0.0F) + log1pf(tm_exp(-fabsf(x)));
}

TILEMLP_INLINE float tm_log(float x) {
  return logf(x);
}
TILEMLP_INLINE float tm_erf(float x) {
  return erff(x);
}
