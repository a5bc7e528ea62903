/* The staging of an FP8 layer. It is small beside the copies of the weights, so it has one size for
 * every plan. */
#ifndef TILEMLP_CPU_FP8_STAGING_H
#define TILEMLP_CPU_FP8_STAGING_H

#include "cpu/fp8/squares.h"

enum {
  SIDE = LAYER_HIDDEN < 64 ? 64 : (LAYER_HIDDEN < 512 ? LAYER_HIDDEN / 32 * 32 : 512),
  DEPTH = SIDE < 256 ? SIDE : 256,
};

typedef struct staging {
  float total[SIDE * SIDE], left[SIDE * DEPTH], right[SIDE * DEPTH];
  uint16_t sums[LAYER_PROJECTIONS + 1][SIDE * SIDE]; /* G, U and dA, unless they have a place */
  float worth[256]; /* of each code; looking it up is faster than computing it */
} staging;

enum { MIN_STAGING = sizeof(staging), MAX_STAGING = sizeof(staging) };
#if LAYER_ADAPTER

/* Thin products and terms may use the first three arrays as they like. */
enum { MAX_SIDE = SIDE, PANEL_BYTES = offsetof(staging, sums) };
#endif

#endif
