/* The scales of A, dG and dU in FP8, for both targets.
 *
 * A kernel rounds these three as it makes them, so their scales must be known beforehand. Each is a
 * token's factor times a unit's. One factor comes out of a product's sum and the other goes into
 * the operand that it meets, so a value has the same code whichever way it is summed.
 *
 * The scales come from norms. By Cauchy-Schwarz |G| <= |x| |w| + |bias|, likewise U and dA, and the
 * activation is sampled over that range. They owe nothing to an earlier call or to another token.
 *
 * The includer brings the bundle's activation, tm_max(), quotient(), root() and entry_at(). */
#ifndef TILEMLP_FP8_RECIPE_H
#define TILEMLP_FP8_RECIPE_H

#include "bundle/kernels.h"
#include "tilemlp_fp8.h"

#include <float.h>
#include <math.h>

/* In a wide layer, or under a steep activation, the bound is so far above the usual values that
 * they would lose their digits. So a limit is never more than HEADROOM times what the activation
 * reaches within SPREAD standard deviations of random directions. Beyond it, values saturate. */
#define SPREAD 4.0F
#define HEADROOM 256.0F

/* NOLINTBEGIN(misc-use-internal-linkage): C has no namespaces. */

/* Index 0 is the gate and 1 is up. Without a gate, both are up. */
typedef struct unit_size {
  float norms[2], biases[2], down_norm;
} unit_size;

/* Magnitudes of A, and of dG and dU for a dY of norm 1. */
typedef struct limits {
  float value, grads[2];
} limits;

/* NOLINTEND(misc-use-internal-linkage) */

/* The scale that brings `largest` to the last code, and what multiplies a value to give its code.
 * A scale too small to invert gives codes of zero. A NaN or infinite one stays in the scale, from
 * where it reaches every sum. */
TILEMLP_INLINE float scale_for(float largest) { return quotient(largest, TILEMLP_E4M3_MAX); }

TILEMLP_INLINE float cast_for(float scale) {
  return scale < FLT_MIN ? 0.0F : quotient(1.0F, scale);
}

enum { SAMPLES = 2 + ACTIVATION_PEAKS };

TILEMLP_INLINE float sample(int index, float range) {
  if (index < 2) return index ? -range : range;
  return fmaxf(fminf(activation_peak(index - 2), range), -range);
}

/* Unrolled, the peaks are constants, and a C compiler can vectorise a loop around these. */
#ifdef __CUDACC__
#define EVERY_SAMPLE _Pragma("unroll")
#else
#define EVERY_SAMPLE _Pragma("GCC unroll 16")
#endif

/* The largest magnitudes where each product is at most `reach` times the product of its norms. */
TILEMLP_INLINE limits sample_within(float reach, float x_norm, const unit_size *unit) {
  const float gate_range = (reach * x_norm * unit->norms[0]) + unit->biases[0];
  const float up_range = (reach * x_norm * unit->norms[1]) + unit->biases[1];
  limits most = {0.0F, {0.0F, 0.0F}};
  EVERY_SAMPLE for (int gate = 0; gate < SAMPLES; gate++) {
    EVERY_SAMPLE for (int up = 0; up < SAMPLES; up++) {
      limits one;
      activation_grad(sample(gate, gate_range), sample(up, up_range), reach * unit->down_norm,
                      &one.value, &one.grads[0], &one.grads[1]);
      most.value = fmaxf(most.value, fabsf(one.value));
      most.grads[0] = fmaxf(most.grads[0], fabsf(one.grads[0]));
      most.grads[1] = fmaxf(most.grads[1], fabsf(one.grads[1]));
    }
  }
  return most;
}

TILEMLP_INLINE float choose_limit(float bound, float usual) {
  return usual > 0 ? fminf(fmaxf(bound, usual), HEADROOM * usual) : bound;
}

TILEMLP_INLINE limits limits_of(float x_norm, const unit_size *unit) {
  const limits bound = sample_within(1.0F, x_norm, unit);
  const limits usual =
      sample_within(fminf(quotient(SPREAD, root(LAYER_HIDDEN)), 1.0F), x_norm, unit);
  const limits chosen = {
      choose_limit(bound.value, usual.value),
      {choose_limit(bound.grads[0], usual.grads[0]), choose_limit(bound.grads[1], usual.grads[1])}};
  return chosen;
}

#if LAYER_ADAPTER
/* `squares` has the sum of squares of each row of job->inner. The weight and those rows are taken
 * to be at right angles. That is no strict bound, but a strict one would cost the usual values
 * their digits. */
TILEMLP_INLINE void adapt_norm(const tilemlp_adapted_norms *job, const float *squares,
                               int64_t unit) {
  float added = 0;
  for (int64_t row = 0; row < job->outer.rows; row++) {
    const float entry = job->scale * entry_at(job->outer.data, (row * job->outer.stride) + unit);
    added += entry * entry * squares[row];
  }
  if (added != 0) job->norms[unit] = hypotf(job->norms[unit], root(added));
}

#endif
/* Where a unit's gate or up entry is in the vectors that follow a projection's columns. */
TILEMLP_INLINE int projection_of(int side) { return LAYER_PROJECTIONS == 2 ? side : 0; }

TILEMLP_INLINE int64_t column_of(int64_t unit, int side) {
  return LAYER_PAIRED ? (2 * unit) + side : unit;
}

TILEMLP_INLINE unit_size size_of_unit(const tilemlp_scales *units, int64_t unit) {
  unit_size size;
  for (int side = 0; side < 2; side++) {
    const int projection = projection_of(side);
    const int64_t column = column_of(unit, side);
    size.norms[side] = units->project_norms[projection][column];
    size.biases[side] = LAYER_BIAS ? fabsf(entry_at(units->biases[projection], column)) : 0.0F;
  }
  size.down_norm = units->backproject ? units->backproject_norms[unit] : 0.0F;
  return size;
}

/* Over all units this gives the largest unit, for which the tokens' factors are chosen. */
TILEMLP_INLINE unit_size larger_unit(unit_size a, unit_size b) {
  const unit_size larger = {{tm_max(a.norms[0], b.norms[0]), tm_max(a.norms[1], b.norms[1])},
                            {tm_max(a.biases[0], b.biases[0]), tm_max(a.biases[1], b.biases[1])},
                            tm_max(a.down_norm, b.down_norm)};
  return larger;
}

/* `whole` is a sampled limit, and `part` may pass it slightly. */
TILEMLP_INLINE float share_of(float part, float whole) {
  return whole > 0 && whole <= FLT_MAX ? fminf(quotient(part, whole), 1.0F) : 0.0F;
}

/* A unit's factor is the most that it can have of the largest unit's limit, whatever the token. The
 * tokens tried are zero, then ones whose G and U grow fourfold from about 4^-9 to 4^5. */
enum { RUNGS = 16 };

TILEMLP_INLINE limits share_at_rung(int rung, const unit_size *unit, const unit_size *largest) {
  const float per_norm = cast_for(fmaxf(largest->norms[0], largest->norms[1]));
  const float deviation = rung ? 0x1p-20F * (float)(1U << (2 * rung)) : 0.0F;
  const float x_norm = deviation * root(LAYER_HIDDEN) * per_norm;
  const limits own = limits_of(x_norm, unit);
  const limits most = limits_of(x_norm, largest);
  const float most_grad = fmaxf(most.grads[0], most.grads[1]);
  const limits share = {share_of(own.value, most.value),
                        {share_of(own.grads[0], most_grad), share_of(own.grads[1], most_grad)}};
  return share;
}

TILEMLP_INLINE limits larger_limits(limits a, limits b) {
  const limits larger = {fmaxf(a.value, b.value),
                         {fmaxf(a.grads[0], b.grads[0]), fmaxf(a.grads[1], b.grads[1])}};
  return larger;
}

/* The derivative is linear in dA, so an epilogue passes it a plain sum of codes, and dA's scales
 * are part of pre_grad_cast. But a sum that takes an adapter's term has been scaled already. */
TILEMLP_INLINE float value_grad_scale(const tilemlp_scales *scales, int64_t index) {
  return LAYER_ADAPTER ? 1.0F : scales->backproject[index];
}

/* `share` is the largest over the rungs. A tied gradient sums A and dU, so they have one factor. */
TILEMLP_INLINE void set_unit_scales(const tilemlp_scales *units, int64_t unit, limits share) {
  if (LAYER_TIE_DOWN) share.value = share.grads[1] = fmaxf(share.value, share.grads[1]);
  units->value[unit] = share.value;
  units->value_cast[unit] = cast_for(share.value);
  if (!units->backproject) return;
  for (int side = LAYER_PROJECTIONS == 2 || LAYER_PAIRED ? 0 : 1; side < 2; side++) {
    const int projection = projection_of(side);
    const int64_t column = column_of(unit, side);
    units->pre_grad[projection][column] = share.grads[side];
    units->pre_grad_cast[projection][column] =
        value_grad_scale(units, unit) * cast_for(share.grads[side]);
  }
}

/* A token may be in the padding. */
TILEMLP_INLINE void set_token_scales(const tilemlp_scales *tokens, int64_t token,
                                     const unit_size *largest) {
  const bool exists = token < tokens->count;
  const limits most = limits_of(tokens->project_norms[0][token], largest);
  tokens->value[token] = exists ? scale_for(most.value) : 0.0F;
  tokens->value_cast[token] = cast_for(tokens->value[token]);
  if (!tokens->backproject) return;
  const float per_norm = scale_for(fmaxf(most.grads[0], most.grads[1]));
  const float dy_norm = tokens->backproject_norms[token];
  tokens->pre_grad[0][token] = exists ? per_norm * dy_norm : 0.0F;
  tokens->pre_grad_cast[0][token] =
      value_grad_scale(tokens, token) * cast_for(dy_norm) * cast_for(per_norm);
}

#endif
