/* What the runtime's files share with each other. */
#ifndef TILEMLP_INTERNAL_H
#define TILEMLP_INTERNAL_H

#include "tilemlp_layer.h"

enum {
  TILEMLP_MAX_STEPS = 16,
  TILEMLP_MAX_COPIES = 16,
  TILEMLP_SCALES_VECTORS = 12,  /* in a tilemlp_scales */
  TILEMLP_HIDDEN_VECTORS = 3,   /* the scales along hidden: of the weights, of X and of dY */
  TILEMLP_VECTOR_BYTES = 16,    /* what the fused path needs of every pointer and row */
  TILEMLP_WORKSPACE_ALIGN = 256 /* what cuBLAS needs of its workspace */
};

struct tilemlp_context {
  const tilemlp_layer *layer;
  tilemlp_device device;
  int64_t intermediate;
  tilemlp_shape shapes[TILEMLP_MAX_PARAMS];

  /* The program, by stage. */
  const tilemlp_step *project[TILEMLP_MAX_PROJECTIONS], *output, *backproject;
  int projections;
  int pre_per_unit; /* 2 where each unit has a gate and an up value, else 1 */
};

/* How backward walks the tokens x units plane. */
typedef struct tilemlp_schedule {
  int64_t rows, block;
  bool blocks_outer;
  int sum_bytes; /* of open 16-bit sums: 1 is a carry, 4 an fp32 accumulator */
} tilemlp_schedule;

/* The scratch of one gradient whose sum stays open across tiles or blocks. */
typedef struct tilemlp_open_sum {
  int bytes; /* per element; 0 where the gradient's own buffer is enough */
  int64_t offset;
} tilemlp_open_sum;

/* A view in FP8, for the products that keep its axis `rows` and sum over `depth`. */
typedef struct tilemlp_copy {
  const tilemlp_view *view;
  const tilemlp_view *partner; /* what it is multiplied with; NULL if nothing */
  tilemlp_axis rows, depth;
  int64_t offset, stride;
} tilemlp_copy;

/* The workspace is staging, then a body. Backward's body is its buffers, then its open sums. In FP8
 * the buffers are the copies and the scales. */
typedef struct tilemlp_layout {
  int64_t staging_bytes, total_bytes;
  tilemlp_copy copies[TILEMLP_MAX_COPIES];
  int copy_count;
  int64_t scales_offset;
  tilemlp_open_sum sums[TILEMLP_MAX_STEPS];
} tilemlp_layout;

struct tilemlp_plan {
  const tilemlp_context *context;
  tilemlp_plan_options options; /* defaults filled in; tied gradients moved to their owners */
  bool fused;
  int64_t kept_rows, saved_bytes, workspace_bytes;

  /* What the wanted gradients need from the activation. */
  bool needs_value, needs_pre_grad;

  int64_t forward_rows;
  tilemlp_layout forward_layout;
  tilemlp_schedule schedule;
  tilemlp_layout layout;
};

static inline int64_t tilemlp_min(int64_t a, int64_t b) {
  return a < b ? a : b;
}
static inline int64_t tilemlp_max(int64_t a, int64_t b) {
  return a > b ? a : b;
}
static inline int64_t tilemlp_ceil_div(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}
static inline int64_t tilemlp_round_up(int64_t a, int64_t b) {
  return tilemlp_ceil_div(a, b) * b;
}

/* ---- status.c ---- */

static inline tilemlp_status tilemlp_ok(void) {
  return (tilemlp_status){.code = TILEMLP_OK};
}

__attribute__((format(printf, 2, 3))) tilemlp_status tilemlp_fail(tilemlp_code code,
                                                                  const char *format, ...);

/* Checks a caller's struct, whose first field is its size. */
tilemlp_status tilemlp_check_struct(const void *given, size_t size, const char *name);

#define TILEMLP_TRY(call)                                                                          \
  do {                                                                                             \
    const tilemlp_status tried = (call);                                                           \
    if (tried.code != TILEMLP_OK) return tried;                                                    \
  } while (0)

/* For functions that return NULL, or the target's reason for failing. */
#define TILEMLP_STEP(call)                                                                         \
  do {                                                                                             \
    const char *failure = (call);                                                                  \
    if (failure) return failure;                                                                   \
  } while (0)

/* ---- program.c ---- */

/* Where token `row` and unit `unit` are along an axis. */
int64_t tilemlp_axis_start(tilemlp_axis axis, int64_t row, int64_t unit);

/* The length of an axis over `rows` tokens and `units` units. */
int64_t tilemlp_extent(const tilemlp_layer *layer, tilemlp_axis axis, int64_t rows, int64_t units);

/* The shape of the tensor that a view of a parameter lies in. */
tilemlp_shape tilemlp_param_shape(const tilemlp_layer *layer, const tilemlp_view *view,
                                  int64_t intermediate);

/* What tiles, blocks, slices and kept rows must be multiples of, but for the last. */
static inline int64_t tilemlp_grain(const tilemlp_layer *layer) {
  return layer->fp8 ? TILEMLP_FP8_GRAIN : 1;
}

int tilemlp_term_count(const tilemlp_step *step);

/* Whether a view has an axis of units or pairs. */
bool tilemlp_has_units(const tilemlp_view *view);

/* The axis of `factor` that a product sums over, if it keeps the axis `kept`. */
tilemlp_axis tilemlp_summed_axis(const tilemlp_view *factor, tilemlp_axis kept);

/* The parameter that `param` is tied to, or itself. */
tilemlp_param tilemlp_owner(const tilemlp_layer *layer, tilemlp_param param);

/* The type in which a plan wants a step's result; TILEMLP_NONE unless it is a wanted gradient. */
tilemlp_dtype tilemlp_wanted(const tilemlp_plan *plan, const tilemlp_step *step);

/* ---- layout.c ---- */

/* Elements between the rows of a buffer that is `cols` wide. */
int64_t tilemlp_buffer_stride(int64_t cols);

/* Bytes per token of `units` units of A, and of G and U together. */
int64_t tilemlp_value_row_bytes(const tilemlp_context *context, int64_t units);
int64_t tilemlp_pre_row_bytes(const tilemlp_context *context, int64_t units);

/* Bytes per token of forward's buffers. */
int64_t tilemlp_forward_row_bytes(const tilemlp_context *context, bool fused);

/* How many steps add to each element of a gradient. */
int64_t tilemlp_contributions(const tilemlp_plan *plan, const tilemlp_schedule *schedule,
                              const tilemlp_step *step);

/* How much of a gradient is open at one time. */
tilemlp_shape tilemlp_open_shape(const tilemlp_plan *plan, const tilemlp_schedule *schedule,
                                 const tilemlp_view *view);

tilemlp_layout tilemlp_forward_layout(const tilemlp_plan *plan, int64_t rows);
tilemlp_layout tilemlp_backward_layout(const tilemlp_plan *plan, const tilemlp_schedule *schedule);

/* ---- copies.c ---- */

/* Lists the FP8 copies that a pass needs in `layout`, and returns where its buffers end. */
int64_t tilemlp_place_copies(const tilemlp_plan *plan, bool backward, int64_t rows, int64_t units,
                             tilemlp_layout *layout);

/* The view in whose copy half of dA waits for the derivative: dG or dU, or else dA's own. */
const tilemlp_view *tilemlp_value_grad_host(const tilemlp_context *context, int half);

/* NULL if the pass has no such copy. */
const tilemlp_copy *tilemlp_find_copy(const tilemlp_layout *layout, const tilemlp_view *view,
                                      tilemlp_axis depth);

/* ---- cost.c: predicted seconds ---- */

const tilemlp_machine *tilemlp_plan_machine(const tilemlp_plan *plan);
double tilemlp_forward_cost(const tilemlp_plan *plan, int64_t rows);
double tilemlp_backward_cost(const tilemlp_plan *plan, int64_t rows, int64_t block);

/* What backward's open sums add to that. */
double tilemlp_sums_cost(const tilemlp_plan *plan, const tilemlp_schedule *schedule,
                         const tilemlp_layout *layout);

/* ---- schedule.c ---- */

/* Fills in a plan's tiles, layouts and workspace size. */
tilemlp_status tilemlp_choose_tiles(tilemlp_plan *plan);

/* ---- args.c ---- */

/* Checks a call's arguments, and says whether it takes the fused path. */
tilemlp_status tilemlp_check_args(const tilemlp_plan *plan, const tilemlp_args *args, bool backward,
                                  bool *fused);

/* ---- loop.c ---- */

/* Forward or backward on other tokens. The caller vouches that the call before had the same plan,
 * pass, weights, workspace and stream, that it succeeded, and that neither the weights nor the
 * workspace have been written since. The weights' FP8 copies and scales are then still there. */
tilemlp_status tilemlp_continue_pass(const tilemlp_plan *plan, const tilemlp_args *args,
                                     bool backward);

/* ---- operands.c ---- */

typedef struct tilemlp_call {
  const tilemlp_plan *plan;
  const tilemlp_args *args;
  const tilemlp_target *target;
  const tilemlp_layout *layout; /* this pass's */
  tilemlp_queue queue;
  bool weights_are_cast;             /* by the call before */
  char *body;                        /* the workspace after staging */
  int64_t buffer_rows, buffer_units; /* the size of the buffers at its start */
  int64_t value_offset;              /* where A's buffer is; G's and U's come first */
} tilemlp_call;

/* A range of tokens by a range of units. */
typedef struct tilemlp_tile {
  int64_t row, rows, unit, units;
  int64_t buffer_row; /* where its first token lies in the buffers */
} tilemlp_tile;

tilemlp_matrix tilemlp_transpose_if(bool transpose, tilemlp_matrix matrix);

/* The part of a view that a tile covers. */
tilemlp_matrix tilemlp_resolve(const tilemlp_call *call, const tilemlp_tile *tile,
                               const tilemlp_view *view);

/* A step's operands on a tile, with its result overwritten. */
tilemlp_product tilemlp_resolve_step(const tilemlp_call *call, const tilemlp_tile *tile,
                                     const tilemlp_step *step);

tilemlp_pointwise tilemlp_resolve_pointwise(const tilemlp_call *call, const tilemlp_tile *tile);

/* A tile's part of a gradient, in the caller's buffer and with the caller's choice to add. */
tilemlp_sum tilemlp_resolve_gradient(const tilemlp_call *call, const tilemlp_tile *tile,
                                     const tilemlp_step *step);

/* A tile's part of a gradient's scratch. */
tilemlp_matrix tilemlp_resolve_open_sum(const tilemlp_call *call, const tilemlp_tile *tile,
                                        const tilemlp_step *step);

/* ---- casts.c: FP8 ---- */

/* The part of a view's copy that a tile covers, as it is stored. No data if there is no copy. */
tilemlp_matrix tilemlp_resolve_copy(const tilemlp_call *call, const tilemlp_tile *tile,
                                    const tilemlp_view *view, tilemlp_axis depth);

/* The scales of A, dG or dU along the axis that is summed over. */
const float *tilemlp_resolve_fold(const tilemlp_call *call, const tilemlp_tile *tile,
                                  const tilemlp_view *view, tilemlp_axis depth);

tilemlp_pointwise tilemlp_resolve_fp8_pointwise(const tilemlp_call *call, const tilemlp_tile *tile);

/* Fills the copies of the weights if `axis` is units, and of the tile's X and dY if it is tokens,
 * and the scales along that axis. */
const char *tilemlp_cast_inputs(const tilemlp_call *call, const tilemlp_tile *tile,
                                tilemlp_axis axis);

#endif
