/* The activation and its derivative in FP8: a panel of G, U and dA as plain sums, then the codes of
 * A, dG and dU. The activation always reads the sums in bf16, whether or not they are kept. */
#ifndef TILEMLP_CPU_FP8_ACTIVATE_H
#define TILEMLP_CPU_FP8_ACTIVATE_H

#include "cpu/fp8/product.h"
#include "cpu/fp8/scales.h"

/* A projection's columns per unit. */
enum { WIDTH = LAYER_PAIRED ? 2 : 1 };

typedef struct round_job {
  tilemlp_matrix total, sums;
} round_job;

TILEMLP_INLINE void round_span(const round_job *job, int64_t span) {
  for (int64_t col = 0; col < job->total.cols; col += ALIGNMENT) {
    float values[SQUARE];
    for (int64_t row = 0; row < ALIGNMENT; row++) {
      memcpy(values + (row * ALIGNMENT), float_at(&job->total, (span * ALIGNMENT) + row, col),
             ALIGNMENT * sizeof(float));
    }
    uint16_t *sums = sums_at(&job->sums, span * ALIGNMENT, col);
#pragma omp simd
    for (int i = 0; i < SQUARE; i++) sums[i] = narrow_bf16(values[i]);
  }
}
SIMD_TASK(round_spans, round_span)

/* A panel of plain sums, in `place` if that has data and else in `spare`. Without a product, they
 * are there already. */
static tilemlp_matrix plain_sums(const tilemlp_queue *queue, const tilemlp_product *product,
                                 const tilemlp_matrix *place, panel part, uint16_t *spare) {
  tilemlp_matrix sums = {.data = spare, .stride = part.cols};
  if (place && place->data) {
    sums = (tilemlp_matrix){.data = sums_at(place, part.row, part.col), .stride = place->stride};
  }
  if (product) {
    const round_job job = {sum_codes(queue, product, part), sums};
    pool_run(queue->state, round_spans, &job, part.rows / ALIGNMENT, ALIGNMENT * part.cols);
  }
  return sums;
}

/* `pre` and `value_grad` start at the panel's corner. The latter has no data in forward. */
typedef struct activate_job {
  const tilemlp_pointwise *pointwise;
  panel part;
  tilemlp_matrix pre[LAYER_PROJECTIONS], value_grad;
} activate_job;

/* The squares of G and U, or of their gradients, that cover a span of units. */
enum { PRE_SQUARES = LAYER_PROJECTIONS * WIDTH };

/* Where element `i` of a square of gate or up is among those. Without a gate, both are up. */
TILEMLP_INLINE int64_t pre_index(int side, int64_t i) {
  if (!LAYER_PAIRED) return (projection_of(side) * SQUARE) + i;
  const int64_t column = column_of(i % ALIGNMENT, side);
  return (column / ALIGNMENT * SQUARE) + (i / ALIGNMENT * ALIGNMENT) + (column % ALIGNMENT);
}

TILEMLP_INLINE void load_pre(float *pre, const activate_job *job, int64_t row, int64_t unit) {
  const float *tokens = job->pointwise->token_scales.project[0] + job->part.row + row;
  const tilemlp_scales *units = &job->pointwise->unit_scales;
  for (int64_t square = 0; square < PRE_SQUARES; square++) {
    const int64_t projection = square / WIDTH;
    const int64_t col = (WIDTH * unit) + (square % WIDTH * ALIGNMENT);
    const int64_t column = (WIDTH * job->part.col) + col;
    const float *scales = units->project[projection] + column;
    float biases[ALIGNMENT] = {0};
    for (int i = 0; LAYER_BIAS && i < ALIGNMENT; i++) {
      biases[i] = entry_at(units->biases[projection], column + i);
    }
    const uint16_t *sums = sums_at(&job->pre[projection], row, col);
    float *values = pre + (square * SQUARE);
    for (int64_t token = 0; token < ALIGNMENT; token++) {
#pragma omp simd
      for (int i = 0; i < ALIGNMENT; i++) {
        const float sum = widen_bf16(sums[(token * ALIGNMENT) + i]);
        const float scale = tokens[token] * scales[i]; /* NOLINT(clang-analyzer-deadcode.*) */
        values[(token * ALIGNMENT) + i] = (LAYER_ADAPTER ? sum : sum * scale) + biases[i];
      }
    }
  }
}

/* A, dG or dU: its two copies, and the factors that give its codes. */
typedef struct destination {
  const tilemlp_matrix *copy, *transposed;
  const float *token_casts, *unit_casts;
} destination;

/* Overwrites `values`. */
TILEMLP_INLINE void store_codes(destination to, float *values, int64_t row, int64_t col,
                                int64_t tokens) {
  if (!to.copy->data && !to.transposed->data) return;
  const int64_t rows = least(ALIGNMENT, tokens - row);
  for (int64_t token = 0; token < rows; token++) {
    const float token_cast = to.token_casts[row + token];
    float *line = values + (token * ALIGNMENT);
#pragma omp simd
    for (int i = 0; i < ALIGNMENT; i++) line[i] = line[i] * token_cast * to.unit_casts[col + i];
  }
  uint8_t codes[SQUARE];
  encode_square(codes, values);
  if (rows < ALIGNMENT)
    memset(codes + (rows * ALIGNMENT), 0, (size_t)(ALIGNMENT - rows) * ALIGNMENT);
  if (to.copy->data) store_square(to.copy, row, col, codes);
  if (!to.transposed->data) return;
  transpose_square(codes);
  store_square(to.transposed, col, row, codes);
}

TILEMLP_INLINE void store_pre_grad(const tilemlp_pointwise *out, float *pre_grad, int64_t row,
                                   int64_t unit) {
  for (int64_t square = 0; square < PRE_SQUARES; square++) {
    const int64_t p = square / WIDTH;
    const destination to = {&out->pre_grad[p], &out->transposed_pre_grad[p],
                            out->token_scales.pre_grad_cast[0], out->unit_scales.pre_grad_cast[p]};
    store_codes(to, pre_grad + (square * SQUARE), row,
                (WIDTH * unit) + (square % WIDTH * ALIGNMENT), out->rows);
  }
}

/* Replaces `pre` with its gradient. */
TILEMLP_INLINE void differentiate(float *pre, float *value, const uint16_t *value_grad,
                                  const float *gate, const float *up) {
  float gate_grad[SQUARE];
  float up_grad[SQUARE];
#pragma omp simd
  for (int i = 0; i < SQUARE; i++) {
    activation_grad(gate[i], up[i], widen_bf16(value_grad[i]), &value[i], &gate_grad[i],
                    &up_grad[i]);
  }
  for (int i = 0; PRE_SQUARES == 2 && i < SQUARE; i++) pre[pre_index(0, i)] = gate_grad[i];
  for (int i = 0; i < SQUARE; i++) pre[pre_index(1, i)] = up_grad[i];
}

TILEMLP_INLINE void activate_span(const activate_job *job, int64_t span) {
  const tilemlp_pointwise *out = job->pointwise;
  const destination value_to = {&out->value, &out->transposed_value, out->token_scales.value_cast,
                                out->unit_scales.value_cast};
  const int64_t row = span * ALIGNMENT;
  for (int64_t unit = 0; unit < job->part.cols; unit += ALIGNMENT) {
    float pre[PRE_SQUARES * SQUARE];
    float gate[SQUARE];
    float up[SQUARE];
    float value[SQUARE];
    load_pre(pre, job, row, unit);
    for (int i = 0; i < SQUARE; i++) {
      gate[i] = pre[pre_index(0, i)];
      up[i] = pre[pre_index(1, i)];
    }
    if (job->value_grad.data) {
      differentiate(pre, value, sums_at(&job->value_grad, row, unit), gate, up);
      store_pre_grad(out, pre, job->part.row + row, job->part.col + unit);
    } else {
#pragma omp simd
      for (int i = 0; i < SQUARE; i++) value[i] = activation(gate[i], up[i]);
    }
    store_codes(value_to, value, job->part.row + row, job->part.col + unit, out->rows);
  }
}
SIMD_TASK(activate_spans, activate_span)

static void activate_panel(const tilemlp_queue *queue, const tilemlp_product *project,
                           const tilemlp_product *backproject, const tilemlp_pointwise *pointwise,
                           panel part) {
  staging *space = queue->staging;
  activate_job job = {.pointwise = pointwise, .part = part};
  const panel columns = {part.row, WIDTH * part.col, part.rows, WIDTH * part.cols};
  for (int i = 0; i < LAYER_PROJECTIONS; i++) {
    job.pre[i] = plain_sums(queue, project ? &project[i] : NULL, &pointwise->pre[i], columns,
                            space->sums[i]);
  }
  if (backproject) {
    job.value_grad = plain_sums(queue, backproject, NULL, part, space->sums[LAYER_PROJECTIONS]);
  }
  pool_run(queue->state, activate_spans, &job, part.rows / ALIGNMENT, ALIGNMENT * part.cols);
}

/* Without `backproject`, this is forward. */
static const char *fused_activate_grad(const tilemlp_queue *queue, const tilemlp_product *project,
                                       const tilemlp_product *backproject,
                                       const tilemlp_pointwise *pointwise) {
  for (panel part = {0}; part.row < pointwise->rows; part.row += part.rows) {
    part.rows = stretch(pointwise->rows, part.row, SIDE);
    for (part.col = 0; part.col < pointwise->units; part.col += part.cols) {
      part.cols = stretch(pointwise->units, part.col, SIDE / WIDTH);
      activate_panel(queue, project, backproject, pointwise, part);
    }
  }
  return NULL;
}

static const char *fused_activate(const tilemlp_queue *queue, const tilemlp_product *project,
                                  const tilemlp_pointwise *pointwise) {
  return fused_activate_grad(queue, project, NULL, pointwise);
}

#endif
