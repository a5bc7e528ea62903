/* The recipe of fp8/recipe.h, run over units and over tokens. */
#ifndef TILEMLP_CPU_FP8_SCALES_H
#define TILEMLP_CPU_FP8_SCALES_H

#include "cpu/fp8/squares.h"
#include "cpu/pool.h"

#include <math.h>

TILEMLP_INLINE float entry_at(const void *elements, int64_t index) {
  return widen(((const element *)elements)[index]);
}

/* Like libm's, these pass over a NaN. Calls to libm would keep the recipe's loops scalar. */
TILEMLP_INLINE float larger_number(float a, float b) {
  const float larger = a > b ? a : b;
  return is_nan(b) ? a : larger;
}

TILEMLP_INLINE float smaller_number(float a, float b) {
  const float smaller = a < b ? a : b;
  return is_nan(b) ? a : smaller;
}

TILEMLP_INLINE float quotient(float a, float b) { return a / b; }

TILEMLP_INLINE float root(float x) { return sqrtf(x); }

#define fmaxf larger_number
#define fminf smaller_number
#include "fp8/recipe.h"
#undef fmaxf
#undef fminf

typedef struct scales_job {
  const tilemlp_scales *scales;
  unit_size largest;
} scales_job;

typedef struct ladder {
  float value[RUNGS], grads[2][RUNGS];
} ladder;

/* Apart from its loop, where GCC would give each lane a copy of the structs. */
TILEMLP_INLINE void climb(ladder *shares, int rung, const unit_size *unit,
                          const unit_size *largest) {
  const limits share = share_at_rung(rung, unit, largest);
  shares->value[rung] = share.value;
  shares->grads[0][rung] = share.grads[0];
  shares->grads[1][rung] = share.grads[1];
}

TILEMLP_INLINE void scale_unit(const scales_job *job, int64_t unit) {
  const unit_size size = size_of_unit(job->scales, unit);
  const unit_size largest = job->largest;
  ladder shares;
#pragma omp simd
  for (int rung = 0; rung < RUNGS; rung++) climb(&shares, rung, &size, &largest);
  limits most = {0};
  for (int rung = 0; rung < RUNGS; rung++) {
    const limits share = {shares.value[rung], {shares.grads[0][rung], shares.grads[1][rung]}};
    most = larger_limits(most, share);
  }
  set_unit_scales(job->scales, unit, most);
}
SIMD_TASK(scale_each_unit, scale_unit)

static const char *scale_units(const tilemlp_queue *queue, const tilemlp_scales *units) {
  scales_job job = {.scales = units};
  const fenv_t callers = enter_default_environment();
  for (int64_t unit = 0; unit < units->count; unit++) {
    job.largest = larger_unit(job.largest, size_of_unit(units, unit));
  }
  memcpy(units->largest, &job.largest, sizeof job.largest);
  leave_default_environment(&callers);
  pool_run(queue->state, scale_each_unit, &job, units->count, 100 * RUNGS);
  return NULL;
}

static const char *scale_tokens(const tilemlp_queue *queue, const tilemlp_scales *tokens) {
  (void)queue;
  const fenv_t callers = enter_default_environment();
  unit_size largest;
  memcpy(&largest, tokens->largest, sizeof largest);
  for (int64_t token = 0; token < ALIGNMENT * spans_in(tokens->count); token++) {
    set_token_scales(tokens, token, &largest);
  }
  leave_default_environment(&callers);
  return NULL;
}
#if LAYER_ADAPTER

static const char *adapt_norms(const tilemlp_queue *queue, const tilemlp_adapted_norms *job) {
  (void)queue;
  const fenv_t callers = enter_default_environment();
  float squares[LAYER_MAX_RANK] = {0};
  for (int64_t row = 0; row < job->inner.rows; row++) {
    const element *inner = element_at(&job->inner, row, 0);
    for (int64_t i = 0; i < LAYER_HIDDEN; i++) squares[row] += widen(inner[i]) * widen(inner[i]);
  }
  for (int64_t unit = 0; unit < job->outer.cols; unit++) adapt_norm(job, squares, unit);
  leave_default_environment(&callers);
  return NULL;
}
#endif

#endif
