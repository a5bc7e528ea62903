/* The bundles that programs.mk generates from spec.lua, all linked into one program. */
#ifndef TESTS_RANKS_LAYERS_H
#define TESTS_RANKS_LAYERS_H

#include "ranks/tilemlp_ranks.h"

typedef enum layer_id {
  PLAIN,
  STACKED, /* in_out, with biases and a scale */
  PAIRED,
  ALTERNATE_ROWS,
  TIED,
  NARROW, /* bf16, and fused on Hopper; those before it are fp32, with one hidden size */
  WIDE,
  THIN,    /* two units of fp16, all kept */
  CODED,   /* bf16, with FP8 products */
  ROUTED,  /* 2 of 5 experts */
  ADAPTED, /* as NARROW, but with NF4 weights, fp32 factors and no biases */
  OBLONG,  /* 4096 by 1024 */
  LLAMA,
  LAYERS
} layer_id;

typedef struct layer {
  const char *name;
  tilemlp_config (*config)(int64_t intermediate);
  tilemlp_status (*create)(const tilemlp_config *config, tilemlp_context **context);
  tilemlp_status (*add)(tilemlp_ranks *ranks, const tilemlp_mlp_options *options, int32_t *mlp);
} layer;

extern const layer layers[LAYERS];

#endif
