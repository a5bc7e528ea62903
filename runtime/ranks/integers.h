/* Arithmetic on sizes. */
#ifndef TILEMLP_RANKS_INTEGERS_H
#define TILEMLP_RANKS_INTEGERS_H

#include <stdint.h>

static inline int64_t tilemlp_min(int64_t a, int64_t b) { return a < b ? a : b; }

static inline int64_t tilemlp_max(int64_t a, int64_t b) { return a > b ? a : b; }

static inline int64_t tilemlp_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

static inline int64_t tilemlp_round_up(int64_t a, int64_t b) { return tilemlp_ceil_div(a, b) * b; }

#endif
