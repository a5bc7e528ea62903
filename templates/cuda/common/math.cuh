/* The functions that an activation is made of. None is one that --use_fast_math replaces. */
#pragma once

#include "tilemlp_carry.h"

/* What expf and logf call, unless --use_fast_math is on. */
/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl*,readability-*-declaration*) */
extern "C" __device__ float __nv_expf(float x);
extern "C" __device__ float __nv_logf(float x);
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl*,readability-*-declaration*) */

#if LAYER_FP32
TILEMLP_INLINE float tm_exp(float x) { return __nv_expf(x); }

TILEMLP_INLINE float tm_recip(float x) { return __frcp_rn(x); }
#else
/* The hardware's exp and reciprocal, whose few units of error vanish in the rounding to 16 bits. */
TILEMLP_INLINE float tm_exp(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.44269504F));
  return power;
}

TILEMLP_INLINE float tm_recip(float x) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
  return inverse;
}
#endif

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

TILEMLP_INLINE float tm_sigmoid(float x) { return tm_recip(1.0F + tm_exp(-x)); }

/* Not tanhf, which a trainer's --use_fast_math would cut to 11 bits. */
TILEMLP_INLINE float tm_tanh(float x) {
  const float grown = expm1f(2.0F * tm_min(x, 10.0F));
  return grown * tm_recip(grown + 2.0F);
}

TILEMLP_INLINE float tm_softplus(float x) { return tm_max(x, 0.0F) + log1pf(tm_exp(-fabsf(x))); }

TILEMLP_INLINE float tm_log(float x) { return __nv_logf(x); }
TILEMLP_INLINE float tm_erf(float x) { return erff(x); }
