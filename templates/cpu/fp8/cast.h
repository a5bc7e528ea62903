/* Casting to FP8, a span of rows at a time: one pass finds their scales, and a second their codes.
 * Squares keep the order of `from` until they are stored, so that both orders vectorise. */
#ifndef TILEMLP_CPU_FP8_CAST_H
#define TILEMLP_CPU_FP8_CAST_H

#include "cpu/fp8/scales.h"

/* The row of the cast that a square's element belongs to. */
TILEMLP_INLINE int row_in_square(const tilemlp_matrix *from, int i) {
  return from->transposed ? i % ALIGNMENT : i / ALIGNMENT;
}

/* Only tokens can end within a span, and they lie down the stored rows. */
TILEMLP_INLINE void load_scaled(float *values, const tilemlp_matrix *from, const float *depth_scale,
                                int64_t row, int64_t col) {
  const bool transposed = from->transposed;
  const int64_t lines = least(ALIGNMENT, transposed ? from->cols - col : from->rows - row);
  const element *corner = transposed ? element_at(from, col, row) : element_at(from, row, col);
  element square[SQUARE];
  if (lines < ALIGNMENT) memset(square, 0, sizeof square);
  for (int64_t line = 0; line < lines; line++) {
    memcpy(square + (line * ALIGNMENT), corner + (line * from->stride),
           ALIGNMENT * sizeof(element));
  }
  widen_strip(values, square, 1, SQUARE);
  for (int64_t line = 0; depth_scale && line < lines; line++) {
    const float *along = depth_scale + col;
    const float across = along[line];
#pragma omp simd
    for (int i = 0; i < ALIGNMENT; i++) {
      const float factor = along[i];
      values[(line * ALIGNMENT) + i] *= transposed ? across : factor;
    }
  }
}

/* Magnitudes are ordered as their bits are, and a NaN's are the largest. */
TILEMLP_INLINE void find_largest(uint32_t *largest, const tilemlp_matrix *from,
                                 const float *depth_scale, int64_t row) {
  uint32_t most[SQUARE] = {0};
  for (int64_t col = 0; col < from->cols; col += ALIGNMENT) {
    float values[SQUARE];
    load_scaled(values, from, depth_scale, row, col);
#pragma omp simd
    for (int i = 0; i < SQUARE; i++) {
      const uint32_t size = tilemlp_float_bits(values[i]) & ~SIGN_BIT;
      most[i] = size > most[i] ? size : most[i];
    }
  }
  for (int i = 0; i < SQUARE; i++) {
    uint32_t *held = &largest[row_in_square(from, i)];
    if (most[i] > *held) *held = most[i];
  }
}

/* Also adds each row's squared norm, in codes, to `norms`. */
TILEMLP_INLINE void encode_term(const tilemlp_cast *cast, int term, int64_t row, float *norms) {
  const tilemlp_matrix *from = &cast->from[term];
  float factors[SQUARE];
  float squares[SQUARE] = {0};
  for (int i = 0; i < SQUARE; i++)
    factors[i] = cast_for(cast->scales[row + row_in_square(from, i)]);
  for (int64_t col = 0; col < from->cols; col += ALIGNMENT) {
    float values[SQUARE];
    uint8_t codes[SQUARE];
    load_scaled(values, from, cast->depth_scales[term], row, col);
#pragma omp simd
    for (int i = 0; i < SQUARE; i++) {
      values[i] *= factors[i];
      squares[i] += values[i] * values[i];
    }
    encode_square(codes, values);
    if (from->transposed) transpose_square(codes);
    store_square(&cast->to[term], row, col, codes);
  }
  for (int i = 0; i < SQUARE; i++) norms[row_in_square(from, i)] += squares[i];
}

TILEMLP_INLINE void cast_span(const tilemlp_cast *cast, int64_t span) {
  const int64_t row = span * ALIGNMENT;
  uint32_t largest[ALIGNMENT] = {0};
  float norms[ALIGNMENT] = {0};
  for (int term = 0; term < cast->terms; term++) {
    find_largest(largest, &cast->from[term], cast->depth_scales[term], row);
  }
  for (int i = 0; i < ALIGNMENT; i++)
    cast->scales[row + i] = scale_for(tilemlp_bits_float(largest[i]));
  for (int term = 0; term < cast->terms; term++) encode_term(cast, term, row, norms);
  for (int i = 0; cast->norms && i < ALIGNMENT; i++) {
    cast->norms[row + i] = cast->scales[row + i] * sqrtf(norms[i]);
  }
}
SIMD_TASK(cast_spans, cast_span)

static const char *cast_rows(const tilemlp_queue *queue, const tilemlp_cast *cast) {
  const tilemlp_matrix *from = cast->from;
  pool_run(queue->state, cast_spans, cast, spans_in(from->rows), ALIGNMENT * from->cols);
  return NULL;
}

#endif
