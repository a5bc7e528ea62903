/* Where FP8 codes and plain sums lie. A span is 16 rows or columns, which is the alignment, and
 * loops take a square of one span each way at a time. A slab is 8 rows of a copy, as one piece of
 * 16 columns after another. The order within a piece is row-major. */
#ifndef TILEMLP_CPU_FP8_SQUARES_H
#define TILEMLP_CPU_FP8_SQUARES_H

#include "cpu/elements.h"
#include "tilemlp_fp8.h"

enum { ALIGNMENT = TILEMLP_FP8_ALIGNMENT, SLAB = TILEMLP_FP8_SLAB, SQUARE = ALIGNMENT * ALIGNMENT };

TILEMLP_INLINE int64_t spans_in(int64_t size) { return (size + ALIGNMENT - 1) / ALIGNMENT; }

/* A span of one stored row, from `col`, which is aligned. */
TILEMLP_INLINE uint8_t *codes_at(const tilemlp_matrix *copy, int64_t row, int64_t col) {
  const int64_t within = row % SLAB;
  return (uint8_t *)copy->data + ((row - within) * copy->stride) + (col * SLAB) +
         (within * ALIGNMENT);
}

/* The square whose corner is (row, col), in bf16 whatever the spec's type. */
TILEMLP_INLINE uint16_t *sums_at(const tilemlp_matrix *sums, int64_t row, int64_t col) {
  return (uint16_t *)sums->data + (row * sums->stride) + (col * ALIGNMENT);
}

TILEMLP_INLINE void encode_square(uint8_t *codes, const float *values) {
#pragma omp simd
  for (int i = 0; i < SQUARE; i++) codes[i] = tilemlp_float_to_e4m3(values[i]);
}

TILEMLP_INLINE void store_square(const tilemlp_matrix *copy, int64_t row, int64_t col,
                                 const uint8_t *codes) {
  memcpy(codes_at(copy, row, col), codes, SQUARE / 2);
  memcpy(codes_at(copy, row + SLAB, col), codes + (SQUARE / 2), SQUARE / 2);
}

/* Interleaving the two halves four times over is a transposition, in a form that vectorises. */
TILEMLP_INLINE void transpose_square(uint8_t *codes) {
  for (int round = 0; round < 4; round++) {
    uint8_t mixed[SQUARE];
#pragma omp simd
    for (int64_t i = 0; i < SQUARE / 2; i++) {
      mixed[2 * i] = codes[i];
      mixed[(2 * i) + 1] = codes[i + (SQUARE / 2)];
    }
    memcpy(codes, mixed, SQUARE);
  }
}

#endif
