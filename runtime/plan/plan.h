/* What the runtime's files share: the insides of a context and of a plan, and their functions. */
#pragma once

#include "extent.h"

enum {
  TILEMLP_MAX_GRADIENTS = 2 * TILEMLP_MAX_PARAMS,
  TILEMLP_VECTOR_ELEMENTS = 8,  /* what the fused path needs of a block */
  TILEMLP_VECTOR_BYTES = 16,    /* and of every pointer */
  TILEMLP_WORKSPACE_ALIGN = 256 /* what cuBLAS needs of its workspace */
};

/* A layer, the slice of it that the caller holds, and its device. */
struct tilemlp_context {
  const tilemlp_layer *layer;
  tilemlp_device device;
  int64_t intermediate;
  tilemlp_shape shapes[TILEMLP_MAX_PARAMS];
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

/* What a call computes, in which tiles, and where its buffers lie. */
struct tilemlp_plan {
  const tilemlp_context *context;
  tilemlp_plan_options options; /* defaults filled in */
  uint32_t gradients, carried;  /* backward's results, and those that may need our own carry */
  bool fused;
  int64_t all_rows, kept_rows, saved_bytes, workspace_bytes;
  tilemlp_schedule forward, backward;
  tilemlp_layout forward_layout, backward_layout;
};

/* These return the bytes that a table's buffers take. Unless `tensors` is NULL, they also lay the
 * buffers out from `start`. */
int64_t tilemlp_place_buffers(const tilemlp_plan *plan, const tilemlp_schedule *schedule,
                              uint32_t results, char *start, tilemlp_tensor *tensors);
int64_t tilemlp_place_saved(const tilemlp_context *context, int64_t rows, char *start,
                            tilemlp_tensor *tensors);

/* How many launches add to each element of a gradient. */
int64_t tilemlp_contributions(const tilemlp_plan *plan, const tilemlp_schedule *schedule,
                              const tilemlp_gradient *gradient);

tilemlp_layout tilemlp_lay_out(const tilemlp_plan *plan, const tilemlp_schedule *schedule,
                               bool backward);

/* Forward's schedule for a call that leaves the fused path, in the same workspace. */
tilemlp_schedule tilemlp_fallback_schedule(const tilemlp_plan *plan);

/* In seconds. The search relies on `working` never falling as tiles get shorter, and likewise the
 * cost of sums. Whatever comes and goes, as last waves do, belongs in `idle`: never negative. */
typedef struct tilemlp_cost {
  double working, idle;
} tilemlp_cost;

tilemlp_cost tilemlp_pass_cost(const tilemlp_plan *plan, uint32_t results, int64_t rows,
                               int64_t block);

/* What backward's open sums add to that. */
double tilemlp_sums_cost(const tilemlp_plan *plan, const tilemlp_schedule *schedule,
                         const tilemlp_layout *layout);

/* Fills in a plan's schedules, layouts and workspace size. */
tilemlp_status tilemlp_choose_tiles(tilemlp_plan *plan);

/* Checks a caller's struct, whose first field is its size. It may end where it did in an earlier
 * release, after `least` bytes. */
tilemlp_status tilemlp_check_size(const void *given, size_t least, size_t size, const char *name);

/* Checks a call, copies `given` into the zeroed `args` with its defaults, and picks its path. */
tilemlp_status tilemlp_check_args(const tilemlp_plan *plan, const tilemlp_args *given,
                                  bool backward, tilemlp_args *args, bool *fused);

static inline const tilemlp_machine *machine_of(const tilemlp_plan *plan) {
  return plan->fused ? &plan->context->device.fused : &plan->context->device.library;
}

static inline uint32_t results_of(const tilemlp_plan *plan, bool backward, bool fused) {
  return backward ? plan->gradients : TILEMLP_FOR(fused ? TILEMLP_FUSED_Y : TILEMLP_LIBRARY_Y);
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
