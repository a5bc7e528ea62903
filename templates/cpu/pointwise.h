/* The activation and its derivative over a tile. A strip is read whole before any of it is
 * written, so outputs may replace inputs. */
#ifndef TILEMLP_CPU_POINTWISE_H
#define TILEMLP_CPU_POINTWISE_H

#include "cpu/elements.h"
#include "cpu/pool.h"

typedef struct pre_strip {
  float gate[STRIP], up[STRIP];
} pre_strip;

TILEMLP_INLINE float gate_of(const pre_strip *strip, int64_t i) {
#if LAYER_PAIRED || LAYER_PROJECTIONS == 2
  return strip->gate[i];
#else
  return strip->up[i]; /* which the activation ignores */
#endif
}

TILEMLP_INLINE void load_pre(pre_strip *strip, const tilemlp_matrix *pre, int64_t row, int64_t unit,
                             int64_t count) {
#if LAYER_PAIRED
  const element *pairs = element_at(&pre[0], row, 2 * unit);
  widen_strip(strip->gate, pairs, 2, count);
  widen_strip(strip->up, pairs + 1, 2, count);
#elif LAYER_PROJECTIONS == 2
  widen_strip(strip->gate, element_at(&pre[0], row, unit), 1, count);
  widen_strip(strip->up, element_at(&pre[1], row, unit), 1, count);
#else
  widen_strip(strip->up, element_at(&pre[0], row, unit), 1, count);
#endif
}

TILEMLP_INLINE void store_if_wanted(const tilemlp_matrix *out, int64_t row, int64_t col,
                                    const float *values, int64_t count) {
  if (out->data) narrow_strip(element_at(out, row, col), values, count);
}

TILEMLP_INLINE void store_pre(const tilemlp_matrix *pre, int64_t row, int64_t unit,
                              const pre_strip *strip, int64_t count) {
#if LAYER_PAIRED
  float pairs[2 * STRIP];
#pragma omp simd
  for (int64_t i = 0; i < count; i++) {
    pairs[2 * i] = strip->gate[i];
    pairs[(2 * i) + 1] = strip->up[i];
  }
  store_if_wanted(&pre[0], row, 2 * unit, pairs, 2 * count);
#elif LAYER_PROJECTIONS == 2
  store_if_wanted(&pre[0], row, unit, strip->gate, count);
  store_if_wanted(&pre[1], row, unit, strip->up, count);
#else
  store_if_wanted(&pre[0], row, unit, strip->up, count);
#endif
}

TILEMLP_INLINE void activate_row(const tilemlp_pointwise *job, int64_t row) {
  for (int64_t unit = 0; unit < job->units; unit += STRIP) {
    const int64_t count = least(STRIP, job->units - unit);
    pre_strip pre;
    float value[STRIP];
    load_pre(&pre, job->pre, row, unit, count);
#pragma omp simd
    for (int64_t i = 0; i < count; i++) value[i] = activation(gate_of(&pre, i), pre.up[i]);
    store_if_wanted(&job->value, row, unit, value, count);
  }
}
SIMD_TASK(activate_rows, activate_row)

TILEMLP_INLINE void activate_grad_row(const tilemlp_pointwise *job, int64_t row) {
#if LAYER_EXPERTS
  const float weight = job->row_weights[row];
  double dot = 0;
#endif
  for (int64_t unit = 0; unit < job->units; unit += STRIP) {
    const int64_t count = least(STRIP, job->units - unit);
    pre_strip pre;
    pre_strip pre_grad;
    float value[STRIP];
    const element *value_grad = element_at(&job->value_grad, row, unit);
    load_pre(&pre, job->pre, row, unit, count);
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
      activation_grad(gate_of(&pre, i), pre.up[i], widen(value_grad[i]), &value[i],
                      &pre_grad.gate[i], &pre_grad.up[i]);
    }
#if LAYER_EXPERTS
    for (int64_t i = 0; job->dots.data && i < count; i++) dot += value[i] * widen(value_grad[i]);
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
      value[i] *= weight;
      pre_grad.gate[i] *= weight;
      pre_grad.up[i] *= weight;
    }
#endif
    store_if_wanted(&job->value, row, unit, value, count);
    store_pre(job->pre_grad, row, unit, &pre_grad, count);
  }
#if LAYER_EXPERTS
  if (job->dots.data) *float_at(&job->dots, row, 0) = (float)dot;
#endif
}
SIMD_TASK(activate_grad_rows, activate_grad_row)

static const char *activate(const tilemlp_queue *queue, const tilemlp_pointwise *pointwise) {
  pool_run(queue->state, activate_rows, pointwise, pointwise->rows, pointwise->units);
  return NULL;
}

static const char *activate_grad(const tilemlp_queue *queue, const tilemlp_pointwise *pointwise) {
  pool_run(queue->state, activate_grad_rows, pointwise, pointwise->rows, pointwise->units);
  return NULL;
}

#endif
