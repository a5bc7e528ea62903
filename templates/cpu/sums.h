/* Merging fp32 values into a tilemlp_sum, and rounding it. */
#ifndef TILEMLP_CPU_SUMS_H
#define TILEMLP_CPU_SUMS_H

#include "cpu/elements.h"
#include "cpu/pool.h"

TILEMLP_INLINE int8_t *carry_at(const tilemlp_sum *sum, int64_t row, int64_t col) {
  return sum->carry + (row * sum->carry_stride) + col;
}

/* values += what the sum holds */
TILEMLP_INLINE void add_held(const tilemlp_sum *sum, int64_t row, int64_t col, float *values,
                             int64_t count) {
  if (sum->fp32) {
    const float *held = float_at(&sum->out, row, col);
#pragma omp simd
    for (int64_t i = 0; i < count; i++) values[i] += held[i];
    return;
  }
  const element *held = element_at(&sum->out, row, col);
  if (sum->read_carry) {
    const int8_t *carry = carry_at(sum, row, col);
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
      values[i] += tilemlp_carry_join(widen(held[i]), carry[i]);
    }
  } else {
#pragma omp simd
    for (int64_t i = 0; i < count; i++) values[i] += widen(held[i]);
  }
}

/* Overwrites `values`. */
TILEMLP_INLINE void merge_strip(const tilemlp_sum *sum, int64_t row, int64_t col, float *values,
                                int64_t count) {
  if (sum->add) add_held(sum, row, col, values, count);
  if (sum->fp32) {
    memcpy(float_at(&sum->out, row, col), values, (size_t)count * sizeof(float));
    return;
  }
  element *out = element_at(&sum->out, row, col);
  narrow_strip(out, values, count);
  if (sum->write_carry) {
    int8_t *carry = carry_at(sum, row, col);
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
      carry[i] = tilemlp_carry_split(values[i], widen(out[i]));
    }
  }
}

/* `in` (fp32; zeros where its data is NULL) goes into the sum from element (row, col) on. */
typedef struct merge_job {
  const tilemlp_sum *sum;
  int64_t row, col;
  tilemlp_matrix in;
} merge_job;

TILEMLP_INLINE void merge_row(const merge_job *job, int64_t row) {
  for (int64_t col = 0; col < job->in.cols; col += STRIP) {
    const int64_t count = least(STRIP, job->in.cols - col);
    float values[STRIP];
    if (job->in.data) {
      memcpy(values, float_at(&job->in, row, col), (size_t)count * sizeof(float));
    } else {
      memset(values, 0, sizeof values);
    }
    merge_strip(job->sum, job->row + row, job->col + col, values, count);
  }
}
SIMD_TASK(merge_rows, merge_row)

static void merge(thread_pool *pool, const merge_job *job) {
  pool_run(pool, merge_rows, job, job->in.rows, job->in.cols);
}

static const char *round_into(const tilemlp_queue *queue, const tilemlp_sum *sum,
                              const tilemlp_matrix *in) {
  const merge_job job = {
      .sum = sum,
      .in = {.data = in->data, .rows = sum->out.rows, .cols = sum->out.cols, .stride = in->stride},
  };
  merge(queue->state, &job);
  return NULL;
}
#if LAYER_BIAS && !LAYER_EXPERTS

/* One thread adds up a strip from top to bottom, in double so that a tall tile loses nothing. */
TILEMLP_INLINE void sum_column_strip(const tilemlp_column_sum *job, int64_t strip) {
  const int64_t col = strip * STRIP;
  const int64_t count = least(STRIP, job->in.cols - col);
  double totals[STRIP] = {0};
  for (int64_t row = 0; row < job->in.rows; row++) {
    const element *in = element_at(&job->in, row, col);
#pragma omp simd
    for (int64_t i = 0; i < count; i++) totals[i] += widen(in[i]);
  }
  float values[STRIP];
  for (int64_t i = 0; i < STRIP; i++) values[i] = (float)(totals[i] * job->scale);
  merge_strip(&job->sum, 0, col, values, count);
}
SIMD_TASK(sum_column_strips, sum_column_strip)

static const char *sum_columns(const tilemlp_queue *queue, const tilemlp_column_sum *job) {
  const int64_t strips = (job->in.cols + STRIP - 1) / STRIP;
  pool_run(queue->state, sum_column_strips, job, strips, job->in.rows * STRIP);
  return NULL;
}
#endif

#endif
