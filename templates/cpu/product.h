/* Products, by sgemm, which takes only fp32. */
#ifndef TILEMLP_CPU_PRODUCT_H
#define TILEMLP_CPU_PRODUCT_H

#include "cpu/panels.h"
#if LAYER_ADAPTER
#include "cpu/adapters.h"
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

static void multiply_panel(const tilemlp_queue *queue, const void *job, panel_shape shape,
                           int64_t row, int64_t col) {
  const tilemlp_product *product = job;
  const tilemlp_sum *sum = &product->sum;
  tilemlp_matrix total = window(&sum->out, row, col, shape.rows, shape.cols);
#if LAYER_FP32 && !LAYER_ADAPTER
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
    const bias_job bias = {total, (const element *)product->bias + col, product->bias_scale};
    pool_run(queue->state, fill_bias_rows, &bias, total.rows, total.cols);
    started = true;
  }
#endif
  for (int term = 0; term < product->terms; term++) {
    const int64_t depth = even_part(product->left[term].cols, shape.depth);
    for (int64_t done = 0; done < product->left[term].cols; done += depth) {
      tilemlp_matrix left = window(&product->left[term], row, done, total.rows, depth);
      tilemlp_matrix right = window(&product->right[term], done, col, depth, total.cols);
#if !LAYER_FP32 || LAYER_ADAPTER
      left = as_floats(queue->state, left, left_space);
      right = as_floats(queue->state, right, right_space);
#endif
      sgemm(&left, &right, &total, started);
      started = true;
    }
  }
#if LAYER_ADAPTER
  for (int term = 0; term < TILEMLP_MAX_TERMS && product->thin[term].low.data; term++) {
    add_thin_term(queue, &product->thin[term], &total, row, col);
  }
#endif
#if !LAYER_FP32 || LAYER_ADAPTER
  merge(queue->state, &(merge_job){.sum = sum, .row = row, .col = col, .in = total});
#endif
}

static const char *multiply(const tilemlp_queue *queue, const tilemlp_product *products,
                            int count) {
  for (int i = 0; i < count; i++) {
    run_in_panels(queue, multiply_panel, &products[i], &products[i].sum.out);
  }
  return NULL;
}

#endif
