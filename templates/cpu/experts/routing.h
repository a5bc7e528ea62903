/* Sorting the routed rows, gathering their tokens, and adding up what comes back. */
#ifndef TILEMLP_CPU_EXPERTS_ROUTING_H
#define TILEMLP_CPU_EXPERTS_ROUTING_H

#include "cpu/sums.h"
#include "experts/spans.h"

static const char *sort_rows(const tilemlp_queue *queue, const tilemlp_routing *routing) {
  (void)queue;
  int32_t next[LAYER_EXPERTS + 1] = {0};
  for (int32_t choice = 0; choice < routing->all_rows; choice++) {
    next[bucket_of(routing->indices[choice])]++;
  }
  for (int32_t bucket = 0, start = 0; bucket <= LAYER_EXPERTS; bucket++) {
    routing->starts[bucket] = start;
    start += next[bucket];
    next[bucket] = routing->starts[bucket];
  }
  for (int32_t choice = 0; choice < routing->all_rows; choice++) {
    const int32_t row = next[bucket_of(routing->indices[choice])]++;
    routing->choices[row] = choice;
    routing->places[choice] = row;
    routing->row_weights[row] = routing->weights[choice];
  }
  return NULL;
}

TILEMLP_INLINE int64_t token_of(const tilemlp_routing *routing, int64_t row) {
  return routing->choices[row] / LAYER_TOP_K;
}

typedef struct gather_job {
  const tilemlp_routing *routing;
  const element *from;
} gather_job;

TILEMLP_INLINE void gather_row(const gather_job *job, int64_t nth) {
  const int64_t row = job->routing->rows.start + nth;
  if (row >= job->routing->starts[LAYER_EXPERTS]) return;
  const int64_t token = token_of(job->routing, row);
  memcpy(element_at(&job->routing->space, nth, 0), job->from + (token * LAYER_HIDDEN),
         LAYER_HIDDEN * sizeof(element));
}
SIMD_TASK(gather_rows, gather_row)

static const char *gather(const tilemlp_queue *queue, const tilemlp_routing *routing,
                          const void *from) {
  const gather_job job = {routing, from};
  pool_run(queue->state, gather_rows, &job, routing->rows.count, LAYER_HIDDEN);
  return NULL;
}

#if LAYER_BIAS
TILEMLP_INLINE const element *down_bias_of(const tilemlp_routing *routing, const void *biases,
                                           int64_t choice) {
  return (const element *)biases + ((int64_t)routing->indices[choice] * LAYER_HIDDEN);
}
#endif

TILEMLP_INLINE void add_weighted(float *totals, float weight, const element *row, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; i++) totals[i] += weight * widen(row[i]);
}

/* The first of a token's rows in the tile adds up all of them. A row of no expert counts only as
 * its token's very first, so that a token without any expert is still written. */
TILEMLP_INLINE void combine_row(const tilemlp_combine *job, int64_t nth) {
  const tilemlp_routing *routing = &job->routing;
  const int64_t top = routing->rows.start;
  const int64_t token = token_of(routing, top + nth);
  int64_t choices[LAYER_TOP_K];
  int count = 0;
  bool opens = true;
  bool closes = true;
  for (int64_t choice = token * LAYER_TOP_K; choice < (token + 1) * LAYER_TOP_K; choice++) {
    const int64_t place = routing->places[choice] - top;
    const bool has_expert = routing->places[choice] < routing->starts[LAYER_EXPERTS];
    if (place < nth && (place >= 0 || top + nth >= routing->starts[LAYER_EXPERTS])) return;
    opens &= place >= 0;
    closes &= place < routing->rows.count || !has_expert;
    if (has_expert && place >= 0 && place < routing->rows.count) choices[count++] = choice;
  }

  const tilemlp_sum sum = token_sum(job, opens, closes);
  for (int64_t col = 0; col < LAYER_HIDDEN; col += STRIP) {
    const int64_t width = least(STRIP, LAYER_HIDDEN - col);
    float totals[STRIP] = {0};
    for (const int64_t *choice = choices; choice < choices + count; choice++) {
      const float weight = job->weighted ? routing->weights[*choice] : 1;
      const element *row = element_at(&routing->space, routing->places[*choice] - top, col);
      add_weighted(totals, weight, row, width);
#if LAYER_BIAS
      if (!job->bias) continue;
      const element *bias = down_bias_of(routing, job->bias, *choice);
      add_weighted(totals, weight * job->bias_scale, bias + col, width);
#endif
    }
    merge_strip(&sum, token, col, totals, width);
  }
}
SIMD_TASK(combine_rows, combine_row)

static const char *combine(const tilemlp_queue *queue, const tilemlp_combine *job) {
  pool_run(queue->state, combine_rows, job, job->routing.rows.count, LAYER_HIDDEN);
  return NULL;
}

/* activate_grad() leaves a row's whole dot product in its first part. */
TILEMLP_INLINE void sum_row_dots(const tilemlp_dot_sum *job, int64_t nth) {
  const int64_t choice = job->routing.choices[job->routing.rows.start + nth];
  if (job->first) job->out[choice] = 0;
  if (bucket_of(job->routing.indices[choice]) == LAYER_EXPERTS) return;
  job->out[choice] += *float_at(&job->dots, nth, 0);
#if LAYER_BIAS
  if (!job->first || !job->bias) return;
  const element *dy = element_at(&job->dy, choice / LAYER_TOP_K, 0);
  const element *bias = down_bias_of(&job->routing, job->bias, choice);
  double total = 0;
  for (int64_t i = 0; i < LAYER_HIDDEN; i++) total += widen(dy[i]) * widen(bias[i]);
  job->out[choice] += (float)(total * job->bias_scale);
#endif
}
SIMD_TASK(sum_rows_dots, sum_row_dots)

static const char *sum_dots(const tilemlp_queue *queue, const tilemlp_dot_sum *job) {
  pool_run(queue->state, sum_rows_dots, job, job->routing.rows.count, LAYER_HIDDEN);
  return NULL;
}

#endif
