/* The lengths in a program's tables, for given tiles. */
#pragma once

#include "tilemlp_layer.h"

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

typedef struct tilemlp_lengths {
  int64_t of[TILEMLP_ALL_UNITS + 1]; /* by axis */
} tilemlp_lengths;

static inline tilemlp_lengths lengths_of(int64_t tile, int64_t tokens, int64_t block,
                                         int64_t units) {
  return (tilemlp_lengths){{1, tile, tokens, block, units}};
}

static inline int64_t length_of(tilemlp_extent extent, const tilemlp_lengths *lengths) {
  const int64_t length = lengths->of[extent.axis];
  return extent.times * (extent.alignment > 1 ? round_up(length, extent.alignment) : length);
}
