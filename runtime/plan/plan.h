/* A plan: what a call computes, in which tiles, and where its buffers lie. */
#pragma once

#include "context.h"

enum {
  TILEMLP_MAX_GRADIENTS = 2 * TILEMLP_MAX_PARAMS,
  TILEMLP_VECTOR_ELEMENTS = 8,  /* what the fused path needs of a block */
  TILEMLP_VECTOR_BYTES = 16,    /* and of every pointer */
  TILEMLP_WORKSPACE_ALIGN = 256 /* what cuBLAS needs of its workspace */
};

/* How a pass walks the plane of tokens by units. */
typedef struct tilemlp_schedule {
  int64_t rows, block;
  bool blocks_outer;
  int sum_bytes; /* of open 16-bit sums: 1 is a carry, 4 an fp32 accumulator */
} tilemlp_schedule;

/* The scratch of one gradient whose sum stays open across tiles or blocks. */
typedef struct tilemlp_open_sum {
  int bytes; /* per element; 0 where the gradient's own buffer is enough */
  int64_t offset, stride;
} tilemlp_open_sum;

/* The workspace is staging, then the program's buffers, then backward's open sums. */
typedef struct tilemlp_layout {
  int64_t staging_bytes, total_bytes;
  tilemlp_open_sum sums[TILEMLP_MAX_GRADIENTS];
} tilemlp_layout;

struct tilemlp_plan {
  const tilemlp_context *context;
  tilemlp_plan_options options; /* defaults filled in */
  uint32_t gradients, carried;  /* backward's results, and those that may need our own carry */
  bool fused;
  int64_t all_rows, kept_rows, saved_bytes, workspace_bytes;
  tilemlp_schedule forward, backward;
  tilemlp_layout forward_layout, backward_layout;
};

static inline const tilemlp_machine *machine_of(const tilemlp_plan *plan) {
  return plan->fused ? &plan->context->device.fused : &plan->context->device.library;
}

static inline uint32_t forward_results(bool fused) {
  return TILEMLP_FOR(fused ? TILEMLP_FUSED_Y : TILEMLP_LIBRARY_Y);
}

static inline tilemlp_dtype wanted_type(const tilemlp_plan *plan, int result) {
  return result == TILEMLP_DX ? plan->options.dx : plan->options.grads[result];
}

/* Whether the caller holds a gradient's carry. */
static inline bool has_lasting_carry(const tilemlp_plan *plan, int result) {
  return plan->options.lasting_carry && result != TILEMLP_DX &&
         tilemlp_dtype_bytes(wanted_type(plan, result)) == 2;
}

static inline int64_t weight_bits(const tilemlp_layer *layer, int i) {
  return layer->weight_bits[i] ? layer->weight_bits[i] : 8 * tilemlp_dtype_bytes(layer->dtype);
}
