/* Products and column sums for each expert of a tile. */
#ifndef TILEMLP_CPU_EXPERTS_GROUPED_H
#define TILEMLP_CPU_EXPERTS_GROUPED_H

#include "cpu/experts/routing.h"
#include "cpu/product.h"
#include "experts/one_by_one.h"

static const char *multiply_grouped(const tilemlp_queue *queue, const tilemlp_product *products,
                                    int count) {
  const dense_launchers dense = {multiply, round_into, gather};
  return multiply_one_by_one(&dense, queue, products, count, products->group.routing->starts);
}
#if LAYER_BIAS

/* One thread takes a strip through all experts in turn, so one carry slot will do. */
TILEMLP_INLINE void sum_grouped_strip(const tilemlp_column_sum *job, int64_t strip) {
  const tilemlp_routing *routing = job->group.routing;
  const bool gathers = job->group.gathers_left;
  const int64_t col = strip * STRIP;
  const int64_t count = least(STRIP, job->in.cols - col);
  for (int expert = 0; expert < LAYER_EXPERTS; expert++) {
    const expert_span span = span_of(routing, routing->starts, expert);
    if (!span.reached) continue;
    double totals[STRIP] = {0};
    for (int64_t row = span.first; row < span.first + span.count; row++) {
      const int64_t stored = gathers ? token_of(routing, row) : row - routing->rows.start;
      const element *in = element_at(&job->in, stored, col);
      const double weight = gathers ? routing->row_weights[row] : 1;
#pragma omp simd
      for (int64_t i = 0; i < count; i++) totals[i] += weight * widen(in[i]);
    }
    float values[STRIP];
    for (int64_t i = 0; i < STRIP; i++) values[i] = (float)(totals[i] * job->scale);
    const tilemlp_sum sum = expert_sum(job->sum, &job->group, expert, span.opens, span.closes, 0);
    merge_strip(&sum, 0, col, values, count);
  }
}
SIMD_TASK(sum_grouped_strips, sum_grouped_strip)

static const char *sum_columns(const tilemlp_queue *queue, const tilemlp_column_sum *job) {
  const int64_t strips = (job->in.cols + STRIP - 1) / STRIP;
  pool_run(queue->state, sum_grouped_strips, job, strips, job->group.routing->rows.count * STRIP);
  return NULL;
}
#endif

#endif
