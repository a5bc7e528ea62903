/* How a product is cut into panels that sgemm can read. */
#ifndef TILEMLP_CPU_PANELS_H
#define TILEMLP_CPU_PANELS_H

#include "cpu/blas.h"
#include "cpu/sums.h"

#if LAYER_FP8
#include "cpu/fp8/staging.h"
#endif

#include <limits.h>

/* A panel of the result is rows x cols, and one sgemm sums over `depth`. */
typedef struct panel_shape {
  int64_t rows, cols, depth;
} panel_shape;

#if LAYER_FP32 && !LAYER_ADAPTER
enum { MIN_STAGING = 0, MAX_STAGING = 0 };

/* sgemm works on the operands where they lie, so only its 32-bit sizes set a limit. */
static panel_shape choose_panel(const tilemlp_queue *queue, const tilemlp_matrix *out) {
  (void)queue;
  return (panel_shape){least(out->rows, INT_MAX), least(out->cols, INT_MAX), INT_MAX};
}
#else
#if !LAYER_FP8
/* Staging holds three panels: the two operands, widened, and the result, which is rounded once it
 * is complete. Widening costs 1 / side of the product, so the side need not pass 768; nor the
 * hidden size, which keeps a small layer's scratch small. The least staging grows with the layer
 * too: at few tokens, tiny panels would dominate a wide one's time. */
enum {
  MAX_SIDE = LAYER_HIDDEN < 64 ? 64 : (LAYER_HIDDEN < 768 ? LAYER_HIDDEN : 768),
  MIN_KIB = LAYER_HIDDEN < 256 ? 16 : (LAYER_HIDDEN < 4096 ? LAYER_HIDDEN / 16 : 256),
  MIN_STAGING = MIN_KIB << 10,
  MAX_STAGING = ((3 * MAX_SIDE * MAX_SIDE * 4) + 255) / 256 * 256,
  PANEL_BYTES = MAX_STAGING,
};
#endif

static int64_t panel_floats(const tilemlp_queue *queue) {
  return least(queue->staging_bytes, PANEL_BYTES) / (int64_t)sizeof(float);
}

static panel_shape choose_panel(const tilemlp_queue *queue, const tilemlp_matrix *out) {
  const int64_t floats = panel_floats(queue);
  int64_t side = MAX_SIDE;
  while (3 * side * side > floats) side--;
  const int64_t rows = even_part(out->rows, side);
  const int64_t cols = even_part(out->cols, side);
  return (panel_shape){rows, cols, (floats - (rows * cols)) / (rows + cols)};
}
#endif

/* Works out the panel of a product's result that starts at element (row, col). */
typedef void panel_task(const tilemlp_queue *queue, const void *job, panel_shape shape, int64_t row,
                        int64_t col);

static void run_in_panels(const tilemlp_queue *queue, panel_task *task, const void *job,
                          const tilemlp_matrix *out) {
  const panel_shape shape = choose_panel(queue, out);
  for (int64_t row = 0; row < out->rows; row += shape.rows) {
    for (int64_t col = 0; col < out->cols; col += shape.cols) task(queue, job, shape, row, col);
  }
}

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

#if !LAYER_FP32 || LAYER_ADAPTER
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

#endif
