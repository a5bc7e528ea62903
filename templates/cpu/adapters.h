/* Adapters: the factors' copies, the thin products, and the thin terms of other products. */
#ifndef TILEMLP_CPU_ADAPTERS_H
#define TILEMLP_CPU_ADAPTERS_H

#include "cpu/panels.h"

#include "adapters/mask.h"

TILEMLP_INLINE void copy_factor_row(const tilemlp_factor_copy *copy, int64_t row) {
  const tilemlp_matrix *from = &copy->from;
  const int64_t first = from->transposed ? row : row * from->stride;
  const int64_t step = from->transposed ? from->stride : 1;
  element *to = element_at(&copy->to, row, 0);
  for (int64_t i = 0; i < from->cols; i++) {
#if LAYER_FP32_FACTORS
    to[i] = narrow(((const float *)from->data)[first + (i * step)]);
#else
    to[i] = ((const element *)from->data)[first + (i * step)];
#endif
  }
}
SIMD_TASK(copy_factor_rows, copy_factor_row)

static const char *copy_factors(const tilemlp_queue *queue, const tilemlp_factor_copy *copies,
                                int count) {
  for (const tilemlp_factor_copy *copy = copies; copy < copies + count; copy++) {
    pool_run(queue->state, copy_factor_rows, copy, copy->to.rows, copy->to.cols);
  }
  return NULL;
}

/* to = scale * from, without what the mask drops; or to += that. Both are fp32. */
typedef struct dropout_job {
  tilemlp_matrix from, to;
  tilemlp_mask mask;
  float scale;
  bool add;
} dropout_job;

TILEMLP_INLINE void dropout_row(const dropout_job *shared, int64_t row) {
  const dropout_job job = *shared;
  const uint64_t key = mask_key(&job.mask, row);
  const float *from = float_at(&job.from, row, 0);
  float *to = float_at(&job.to, row, 0);
#pragma omp simd
  for (int64_t i = 0; i < job.to.cols; i++) {
    to[i] = (job.add ? to[i] : 0.0F) + (mask_drops(&job.mask, key, i) ? 0.0F : job.scale * from[i]);
  }
}
SIMD_TASK(dropout_rows, dropout_row)

static void scale_and_drop(thread_pool *pool, tilemlp_matrix floats, float scale,
                           tilemlp_mask mask) {
  if (scale == 1 && !mask.threshold) return;
  const dropout_job job = {floats, floats, mask, scale, false};
  pool_run(pool, dropout_rows, &job, floats.rows, floats.cols);
}

static tilemlp_matrix floats_in(void *space, int64_t rows, int64_t cols) {
  return (tilemlp_matrix){space, rows, cols, cols, false};
}

/* `total` is the panel that starts at element (row, col), and the staging after it is free. A
 * masked term is summed by itself, in panels that fit there. */
static void add_thin_term(const tilemlp_queue *queue, const tilemlp_thin_term *term,
                          const tilemlp_matrix *total, int64_t row, int64_t col) {
  float *space = float_at(total, total->rows, 0);
  const int64_t room = panel_floats(queue) - (total->rows * total->cols);
  const int64_t rank = term->low.cols;
  int64_t side = total->rows > total->cols ? total->rows : total->cols;
  while (side * (side + (2 * rank)) > room) side = (side + 1) / 2;

  for (int64_t j = 0; j < total->cols; j += side) {
    const int64_t cols = least(side, total->cols - j);
    const tilemlp_matrix factor =
        as_floats(queue->state, window(&term->factor, 0, col + j, rank, cols), space);
    for (int64_t i = 0; i < total->rows; i += side) {
      const int64_t rows = least(side, total->rows - i);
      const tilemlp_matrix low = as_floats(queue->state, window(&term->low, row + i, 0, rows, rank),
                                           float_at(&factor, rank, 0));
      const dropout_job job = {.from = floats_in(float_at(&low, rows, 0), rows, cols),
                               .to = {float_at(total, i, j), rows, cols, total->stride, false},
                               .mask = mask_from(term->mask, row + i, col + j),
                               .scale = 1,
                               .add = true};
      const bool masked = term->mask.threshold;
      sgemm(&low, &factor, masked ? &job.from : &job.to, !masked);
      if (masked) pool_run(queue->state, dropout_rows, &job, rows, cols);
    }
  }
}

#if LAYER_FP8
/* The part of a copy that starts at element (row, col), as what its codes are worth. */
typedef struct worth_job {
  const tilemlp_thin_product *product;
  int64_t row, col;
  tilemlp_matrix to;
} worth_job;

TILEMLP_INLINE void worth_row(const worth_job *job, int64_t row) {
  const tilemlp_thin_product *product = job->product;
  float *to = float_at(&job->to, row, 0);
  for (int64_t col = job->col; col < job->col + job->to.cols; col++) {
    const uint8_t *span = codes_at(&product->wide, job->row + row, col - (col % ALIGNMENT));
    const float code = tilemlp_e4m3_to_float(span[col % ALIGNMENT]);
    *to++ = widen(narrow(code * product->col_scales[col] * product->token_scales[job->row + row]));
  }
}
SIMD_TASK(worth_rows, worth_row)

#endif
/* At most `rows` x `cols` of the wide operand, from element (row, col) on, as fp32 in `space`. */
static tilemlp_matrix wide_panel(thread_pool *pool, const tilemlp_thin_product *product,
                                 int64_t row, int64_t col, int64_t rows, int64_t cols,
                                 float *space) {
  const tilemlp_matrix *wide = &product->wide;
#if LAYER_FP8
  if (product->token_scales) {
    const worth_job job = {
        product, row, col,
        floats_in(space, least(rows, wide->rows - row), least(cols, wide->cols - col))};
    pool_run(pool, worth_rows, &job, job.to.rows, job.to.cols);
    return job.to;
  }
#endif
  return as_floats(pool, window(wide, row, col, rows, cols), space);
}

static void multiply_thin_panel(const tilemlp_queue *queue, const void *job, panel_shape shape,
                                int64_t row, int64_t col) {
  const tilemlp_thin_product *product = job;
  const bool is_low = product->form == TILEMLP_LOW;
  const bool of_a = product->form == TILEMLP_A_GRAD;
  const tilemlp_sum *sum = &product->sum;
  const tilemlp_matrix total = floats_in(queue->staging, least(shape.rows, sum->out.rows - row),
                                         least(shape.cols, sum->out.cols - col));

  /* The result's long side runs along the wide operand, and its short side along the rank. */
  const int64_t start = of_a ? col : row;
  const int64_t length = of_a ? total.cols : total.rows;
  const tilemlp_matrix thins = is_low ? tilemlp_transposed(product->thin) : product->thin;
  float *wide_space = float_at(&total, total.rows, 0);
  float *thin_space = wide_space + (length * shape.depth);
  const int64_t depth = even_part(thins.rows, shape.depth);
  for (int64_t done = 0; done < thins.rows; done += depth) {
    const tilemlp_matrix wide =
        is_low ? wide_panel(queue->state, product, start, done, length, depth, wide_space)
               : wide_panel(queue->state, product, done, start, depth, length, wide_space);
    const tilemlp_matrix thin = as_floats(
        queue->state, window(&thins, done, of_a ? row : col, depth, of_a ? total.rows : total.cols),
        thin_space);
    const tilemlp_matrix left = is_low ? wide : tilemlp_transposed(of_a ? thin : wide);
    scale_and_drop(queue->state, wide, 1,
                   mask_from(product->mask, is_low ? start : done, is_low ? done : start));
    sgemm(&left, of_a ? &wide : &thin, &total, done > 0);
  }
  if (is_low) scale_and_drop(queue->state, total, product->scale, (tilemlp_mask){0});
  merge(queue->state, &(merge_job){.sum = sum, .row = row, .col = col, .in = total});
}

static const char *multiply_thin(const tilemlp_queue *queue, const tilemlp_thin_product *products,
                                 int count) {
  for (int i = 0; i < count; i++) {
    run_in_panels(queue, multiply_thin_panel, &products[i], &products[i].sum.out);
  }
  return NULL;
}

#endif
