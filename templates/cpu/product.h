/* Products, by sgemm, which takes only fp32. */
#ifndef TILEMLP_CPU_PRODUCT_H
#define TILEMLP_CPU_PRODUCT_H

#include "cpu/blas.h"
#include "cpu/sums.h"

#include <limits.h>

/* A panel of the result is rows x cols, and one sgemm sums over `depth`. */
typedef struct panel_shape {
  int64_t rows, cols, depth;
} panel_shape;

#if LAYER_FP32
enum { MIN_STAGING = 0, MAX_STAGING = 0 };

/* sgemm works on the operands where they lie, so only its 32-bit sizes set a limit. */
static panel_shape choose_panel(const tilemlp_queue *queue, const tilemlp_matrix *out) {
  (void)queue;
  return (panel_shape){least(out->rows, INT_MAX), least(out->cols, INT_MAX), INT_MAX};
}
#else
/* Staging holds three panels: the two operands, widened, and the result, which is rounded once it
 * is complete. Widening costs 1 / side of the product, so the side need not pass 768; nor the
 * hidden size, which keeps a small layer's scratch small. The least staging grows with the layer
 * too: at few tokens, tiny panels would dominate a wide one's time. */
enum {
  MAX_SIDE = LAYER_HIDDEN < 64 ? 64 : (LAYER_HIDDEN < 768 ? LAYER_HIDDEN : 768),
  MIN_KIB = LAYER_HIDDEN < 256 ? 16 : (LAYER_HIDDEN < 4096 ? LAYER_HIDDEN / 16 : 256),
  MIN_STAGING = MIN_KIB << 10,
  MAX_STAGING = ((3 * MAX_SIDE * MAX_SIDE * 4) + 255) / 256 * 256,
};

static panel_shape choose_panel(const tilemlp_queue *queue, const tilemlp_matrix *out) {
  const int64_t floats = least(queue->staging_bytes, MAX_STAGING) / (int64_t)sizeof(float);
  int64_t side = MAX_SIDE;
  while (3 * side * side > floats) side--;
  const int64_t rows = even_part(out->rows, side);
  const int64_t cols = even_part(out->cols, side);
  return (panel_shape){rows, cols, (floats - (rows * cols)) / (rows + cols)};
}
#endif

/* At most `rows` x `cols` of a matrix in the spec's type, from element (row, col) on. */
static tilemlp_matrix window(const tilemlp_matrix *matrix, int64_t row, int64_t col, int64_t rows,
                             int64_t cols) {
  const int64_t stored_row = matrix->transposed ? col : row;
  const int64_t stored_col = matrix->transposed ? row : col;
  tilemlp_matrix part = *matrix;
  part.data = element_at(matrix, stored_row, stored_col);
  part.rows = least(rows, matrix->rows - row);
  part.cols = least(cols, matrix->cols - col);
  return part;
}

#if !LAYER_FP32
/* `to` is dense, so its stride is the length of a stored row. */
typedef struct widen_job {
  tilemlp_matrix from, to;
} widen_job;

TILEMLP_INLINE void widen_row(const widen_job *job, int64_t row) {
  widen_strip(float_at(&job->to, row, 0), element_at(&job->from, row, 0), 1, job->to.stride);
}
SIMD_TASK(widen_rows, widen_row)

/* `panel` as fp32: a copy in `space` that is stored the same way round. */
static tilemlp_matrix as_floats(thread_pool *pool, tilemlp_matrix panel, void *space) {
  widen_job job = {.from = panel, .to = panel};
  job.to.data = space;
  job.to.stride = panel.transposed ? panel.rows : panel.cols;
  pool_run(pool, widen_rows, &job, panel.transposed ? panel.cols : panel.rows, job.to.stride);
  return job.to;
}
#endif

#if LAYER_BIAS
typedef struct bias_job {
  tilemlp_matrix out;
  const element *bias;
  float scale;
} bias_job;

TILEMLP_INLINE void fill_bias_row(const bias_job *job, int64_t row) {
  float *out = float_at(&job->out, row, 0);
  const element *bias = job->bias;
  const float scale = job->scale;
  const int64_t cols = job->out.cols;
#pragma omp simd
  for (int64_t i = 0; i < cols; i++) out[i] = scale * widen(bias[i]);
}
SIMD_TASK(fill_bias_rows, fill_bias_row)
#endif

/* The panel of the result that starts at element (row, col). */
static void multiply_panel(const tilemlp_queue *queue, const tilemlp_product *product,
                           panel_shape shape, int64_t row, int64_t col) {
  const tilemlp_sum *sum = &product->sum;
  tilemlp_matrix total = window(&sum->out, row, col, shape.rows, shape.cols);
#if LAYER_FP32
  (void)queue;
  bool started = sum->add;
#else
  bool started = false;
  total.data = queue->staging;
  total.stride = total.cols;
  float *left_space = float_at(&total, total.rows, 0);
  float *right_space = left_space + (total.rows * shape.depth);
#endif

#if LAYER_BIAS
  if (product->bias) {
    const bias_job job = {total, (const element *)product->bias + col, product->bias_scale};
    pool_run(queue->state, fill_bias_rows, &job, total.rows, total.cols);
    started = true;
  }
#endif
  for (int term = 0; term < product->terms; term++) {
    const int64_t depth = even_part(product->left[term].cols, shape.depth);
    for (int64_t done = 0; done < product->left[term].cols; done += depth) {
      tilemlp_matrix left = window(&product->left[term], row, done, total.rows, depth);
      tilemlp_matrix right = window(&product->right[term], done, col, depth, total.cols);
#if !LAYER_FP32
      left = as_floats(queue->state, left, left_space);
      right = as_floats(queue->state, right, right_space);
#endif
      sgemm(&left, &right, &total, started);
      started = true;
    }
  }
#if !LAYER_FP32
  merge(queue->state, &(merge_job){.sum = sum, .row = row, .col = col, .in = total});
#endif
}

static const char *multiply(const tilemlp_queue *queue, const tilemlp_product *products,
                            int count) {
  for (int i = 0; i < count; i++) {
    const tilemlp_matrix *out = &products[i].sum.out;
    const panel_shape shape = choose_panel(queue, out);
    for (int64_t row = 0; row < out->rows; row += shape.rows) {
      for (int64_t col = 0; col < out->cols; col += shape.cols) {
        multiply_panel(queue, &products[i], shape, row, col);
      }
    }
  }
  return NULL;
}

#endif
