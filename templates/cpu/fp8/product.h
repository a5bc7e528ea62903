/* Products of FP8 copies. Codes are widened into staging a panel at a time, and summed by sgemm. */
#ifndef TILEMLP_CPU_FP8_PRODUCT_H
#define TILEMLP_CPU_FP8_PRODUCT_H

#include "cpu/blas.h"
#include "cpu/fp8/staging.h"
#include "cpu/sums.h"

#if LAYER_ADAPTER
#include "cpu/adapters.h"
#endif

static const char *tabulate_codes(const tilemlp_queue *queue) {
  staging *space = queue->staging; /* a call without tokens has none */
  for (int code = 0; space && code < 256; code++) {
    space->worth[code] = tilemlp_e4m3_to_float((uint8_t)code);
  }
  return NULL;
}

/* A part of a result. Its corner and its sizes are aligned. */
typedef struct panel {
  int64_t row, col, rows, cols;
} panel;

/* The length of the stretch from `start`, where `size` is cut evenly into whole spans. */
static int64_t stretch(int64_t size, int64_t start, int64_t most) {
  const int64_t spans = spans_in(size);
  return least(ALIGNMENT * even_part(spans, most / ALIGNMENT), (ALIGNMENT * spans) - start);
}

/* `to` is dense, and `part` counts along the copy as it is stored. */
typedef struct decode_job {
  const tilemlp_matrix *copy;
  panel part;
  const float *worth;
  float *to;
} decode_job;

TILEMLP_INLINE void decode_row(const decode_job *job, int64_t row) {
  const panel part = job->part;
  const float *worth = job->worth;
  const uint8_t *codes = codes_at(job->copy, part.row + row, part.col);
  float *to = job->to + (row * part.cols);
  for (int64_t col = 0; col < part.cols; col += ALIGNMENT) {
    for (int i = 0; i < ALIGNMENT; i++) to[col + i] = worth[codes[(col * SLAB) + i]];
  }
}
SIMD_VERSION(decode_rows, decode_row)

static tilemlp_matrix decode(const tilemlp_queue *queue, const tilemlp_matrix *copy, panel part,
                             float *to) {
  const decode_job job = {copy, part, ((const staging *)queue->staging)->worth, to};
  pool_run(queue->state, decode_rows, &job, part.rows, part.cols);
  return (tilemlp_matrix){.data = to,
                          .rows = copy->transposed ? part.cols : part.rows,
                          .cols = copy->transposed ? part.rows : part.cols,
                          .stride = part.cols,
                          .transposed = copy->transposed};
}

typedef struct finish_job {
  const tilemlp_product *product;
  panel part;
  tilemlp_matrix total;
} finish_job;

TILEMLP_INLINE void scale_sums(const finish_job *job, int64_t row) {
  const float row_scale = job->product->row_scales[job->part.row + row];
  const float *scales = job->product->col_scales + job->part.col;
  float *values = float_at(&job->total, row, 0);
#pragma omp simd
  for (int64_t i = 0; i < job->part.cols; i++) values[i] *= row_scale * scales[i];
}
#if LAYER_ADAPTER
SIMD_TASK(scale_rows_of_sums, scale_sums)

static void scale_and_add_thin_terms(const tilemlp_queue *queue, finish_job job) {
  job.total.rows = least(job.part.rows, job.product->left[0].rows - job.part.row);
  pool_run(queue->state, scale_rows_of_sums, &job, job.total.rows, job.part.cols);
  for (int i = 0; i < TILEMLP_MAX_TERMS && job.product->thin[i].low.data; i++) {
    add_thin_term(queue, &job.product->thin[i], &job.total, job.part.row, job.part.col);
  }
}
#endif

/* The sums of a panel, in staging. Without adapters they are plain, and still lack their scales. */
static tilemlp_matrix sum_codes(const tilemlp_queue *queue, const tilemlp_product *product,
                                panel part) {
  staging *space = queue->staging;
  const tilemlp_matrix total = {
      .data = space->total, .rows = part.rows, .cols = part.cols, .stride = part.cols};
  for (int term = 0; term < product->terms; term++) {
    const int64_t size = product->left[term].cols;
    for (int64_t done = 0, depth = 0; done < size; done += depth) {
      depth = stretch(size, done, DEPTH);
      const tilemlp_matrix left = decode(queue, &product->left[term],
                                         (panel){part.row, done, part.rows, depth}, space->left);
      const tilemlp_matrix right = decode(queue, &product->right[term],
                                          (panel){part.col, done, part.cols, depth}, space->right);
      sgemm(&left, &right, &total, term > 0 || done > 0);
    }
  }
#if LAYER_ADAPTER
  scale_and_add_thin_terms(queue, (finish_job){product, part, total});
#endif
  return total;
}

TILEMLP_INLINE void finish_row(const finish_job *job, int64_t row) {
  const tilemlp_product *product = job->product;
  const panel part = job->part;
  float *values = float_at(&job->total, row, 0);
  if (!LAYER_ADAPTER) scale_sums(job, row);
#if LAYER_BIAS
  if (product->bias) {
    const element *bias = (const element *)product->bias + part.col;
    const float bias_scale = product->bias_scale;
#pragma omp simd
    for (int64_t i = 0; i < part.cols; i++) values[i] += bias_scale * widen(bias[i]);
  }
#endif
  merge_strip(&product->sum, part.row + row, part.col, values, part.cols);
}
SIMD_TASK(finish_rows, finish_row)

static const char *multiply(const tilemlp_queue *queue, const tilemlp_product *products,
                            int count) {
  for (const tilemlp_product *product = products; product < products + count; product++) {
    const tilemlp_matrix *out = &product->sum.out;
    for (panel part = {0}; part.row < out->rows; part.row += part.rows) {
      part.rows = stretch(out->rows, part.row, SIDE);
      for (part.col = 0; part.col < out->cols; part.col += part.cols) {
        part.cols = stretch(out->cols, part.col, SIDE);
        const finish_job job = {product, part, sum_codes(queue, product, part)};
        pool_run(queue->state, finish_rows, &job, least(part.rows, out->rows - part.row),
                 part.cols);
      }
    }
  }
  return NULL;
}
#if LAYER_BIAS

/* In double, so that a tall tile loses nothing. */
TILEMLP_INLINE void sum_slab(const tilemlp_row_sum *job, int64_t slab) {
  double totals[SLAB][ALIGNMENT] = {0};
  for (int64_t col = 0; col < job->in.cols; col += ALIGNMENT) {
    const float *depth_scale = job->depth_scales + col;
    for (int row = 0; row < SLAB; row++) {
      const uint8_t *codes = codes_at(&job->in, (slab * SLAB) + row, col);
#pragma omp simd
      for (int i = 0; i < ALIGNMENT; i++)
        totals[row][i] += tilemlp_e4m3_to_float(codes[i]) * depth_scale[i];
    }
  }
  float values[SLAB];
  for (int row = 0; row < SLAB; row++) {
    double total = 0;
    for (int i = 0; i < ALIGNMENT; i++) total += totals[row][i];
    values[row] = (float)(total * job->scales[(slab * SLAB) + row] * job->scale);
  }
  merge_strip(&job->sum, 0, slab * SLAB, values, SLAB);
}
SIMD_VERSION(sum_slabs, sum_slab)

static const char *sum_rows(const tilemlp_queue *queue, const tilemlp_row_sum *job) {
  pool_run(queue->state, sum_slabs, job, job->in.rows / SLAB, SLAB * job->in.cols);
  return NULL;
}
#endif

#endif
