/* What a call takes besides its tensors, where a spec has `adapter` or `weights = "nf4"`. The
 * structs lie in host memory, and are read before the call returns. */
#ifndef TILEMLP_ADAPTERS_H
#define TILEMLP_ADAPTERS_H

#include "tilemlp.h"

/* The arrays below are indexed by a weight: TILEMLP_GATE, _UP, _GATE_UP or _DOWN. */
enum { TILEMLP_MAX_WEIGHTS = TILEMLP_DOWN + 1 };

/* An adapted projection is out = in W^T + scale * (dropout(in) A^T) B^T. Backward must be given the
 * same values as its forward. */
typedef struct tilemlp_adapter_args {
  float scales[TILEMLP_MAX_WEIGHTS];   /* LoRA's alpha / rank; zero turns the adapter off */
  float dropouts[TILEMLP_MAX_WEIGHTS]; /* from 0 up to, but not including, 1 */

  /* A mask depends on seed + *seed_offset, the weight, first_token + the row, and the column. */
  uint64_t seed;
  const uint64_t *seed_offset; /* NULL for 0; in the target's memory, so a CUDA graph can vary it */
  int64_t first_token;
} tilemlp_adapter_args;

enum { TILEMLP_NF4_BLOCK = 64, TILEMLP_NF4_NESTED_BLOCK = 256 };

/* The scales of one weight, as in bitsandbytes' QuantState. All lie in the target's memory. */
typedef struct tilemlp_nf4_scales {
  int32_t block;      /* elements per scale: TILEMLP_NF4_BLOCK */
  const void *absmax; /* for each block a float or, under double quantisation, a byte */

  /* Under double quantisation, block i has the scale
   * nested_code[absmax[i]] * nested_absmax[i / nested_block] + *offset. Otherwise all are zero. */
  int32_t nested_block; /* TILEMLP_NF4_NESTED_BLOCK */
  const float *nested_absmax, *nested_code, *offset;
} tilemlp_nf4_scales;

/* tilemlp_args.weights has the codes: two in a byte, row after row, the first in the high half. */
typedef struct tilemlp_nf4_args {
  tilemlp_nf4_scales scales[TILEMLP_MAX_WEIGHTS];
} tilemlp_nf4_args;

#endif
