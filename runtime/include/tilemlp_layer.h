/* Where a bundle's program meets the runtime. Private to tilemlp, and guarded by
 * TILEMLP_RUNTIME_VERSION. Kernels in C++ use its types, but only C calls into the runtime.
 *
 * The runtime cuts the tokens into tiles and the intermediate dimension, whose indices are called
 * units, into blocks. The program says what to do with each, and tells the planner in tables how
 * much memory and time that takes. */
#ifndef TILEMLP_LAYER_H
#define TILEMLP_LAYER_H

#include "tilemlp.h"

enum {
  TILEMLP_MAX_BUFFERS = 48,
  TILEMLP_MAX_PRODUCTS = 4 /* in one launch */
};

/* ---- Failures --------------------------------------------------------------------------- */

#define TILEMLP_SUCCESS ((tilemlp_status){.code = TILEMLP_OK})

__attribute__((format(printf, 2, 3))) tilemlp_status tilemlp_fail(tilemlp_code code,
                                                                  const char *format, ...);

#define TILEMLP_REFUSE_IF(wrong, ...)                                                              \
  if (wrong) return tilemlp_fail(TILEMLP_BAD_ARGUMENT, __VA_ARGS__)

#define TILEMLP_TRY(call)                                                                          \
  do {                                                                                             \
    const tilemlp_status tried = (call);                                                           \
    if (tried.code != TILEMLP_OK) return tried;                                                    \
  } while (0)

/* Whatever launches work returns NULL, or a static message that says why it failed. */
#define TILEMLP_LAUNCH(call)                                                                       \
  do {                                                                                             \
    const char *failure = (call);                                                                  \
    if (failure) return failure;                                                                   \
  } while (0)

/* ---- Matrices and sums ------------------------------------------------------------------ */

/* Element (i, j) is data[i * stride + j], or data[j * stride + i] if transposed. */
typedef struct tilemlp_matrix {
  void *data;
  int64_t rows, cols, stride;
  bool transposed;
} tilemlp_matrix;

/* Where a result goes. A 16-bit sum that stays open over several launches keeps its leading bits
 * in `out` and eight more in `carry`. */
typedef struct tilemlp_sum {
  tilemlp_matrix out; /* never transposed */
  bool fp32;          /* out is fp32, whatever the weights' type */
  bool add;           /* start from out's value */
  bool read_carry, write_carry;
  int8_t *carry;
  int64_t carry_stride;
} tilemlp_sum;

/* ---- The target: a CPU or a card -------------------------------------------------------- */

/* One call's resources. */
typedef struct tilemlp_queue {
  void *state; /* the target's, from open() */
  void *stream;
  void *staging; /* 256-byte aligned; the target's to use as it likes during the call */
  int64_t staging_bytes;
  bool fused;
} tilemlp_queue;

/* What the planner knows of a path. Only ratios matter. */
typedef struct tilemlp_machine {
  double flops, bytes_per_second;
  double launch_seconds, item_seconds; /* beyond their arithmetic */
  double carry_bytes; /* the cost of passing an element through a carry, as bytes moved */
  double byte_share;  /* with no budget, a byte of workspace counts as this share of the time */
  int64_t workers, item_rows, item_cols; /* a product is cut into items, run `workers` at a time */
  int64_t min_staging, max_staging;
  bool stages_sums; /* its kernels pass sums through the staging, as a library's always do */
} tilemlp_machine;

typedef struct tilemlp_device {
  void *state;
  const char *why_not_fused; /* NULL where the fused path is available */
  tilemlp_machine library, fused;
} tilemlp_device;

typedef struct tilemlp_target {
  const char *name;

  /* config->intermediate is filled in. */
  const char *(*open)(const tilemlp_config *config, tilemlp_device *device);
  void (*close)(void *state);

  /* Starts a forward or a backward call; may be NULL. */
  const char *(*begin)(const tilemlp_queue *queue);

  /* sum = the fp32 matrix `in`, or zeros where its data is NULL. */
  const char *(*round_into)(const tilemlp_queue *queue, const tilemlp_sum *sum,
                            const tilemlp_matrix *in);
} tilemlp_target;

/* ---- The program's tables --------------------------------------------------------------- */

/* A result is the gradient of a parameter, by its index, or one of these. A pass computes a set of
 * them, and an entry of a table counts if any of its `needs` is in that set. */
enum { TILEMLP_DX = TILEMLP_MAX_PARAMS, TILEMLP_FUSED_Y, TILEMLP_LIBRARY_Y, TILEMLP_ROUTING };

#define TILEMLP_FOR(result) (UINT32_C(1) << (result))
#define TILEMLP_ALWAYS UINT32_MAX /* a buffer's needs, even if the set is empty */

typedef enum tilemlp_axis {
  TILEMLP_FIXED, /* of length 1 */
  TILEMLP_TILE,
  TILEMLP_ALL_TOKENS,
  TILEMLP_BLOCK,
  TILEMLP_ALL_UNITS
} tilemlp_axis;

/* `times` the length of an axis, once that is rounded up to a multiple of `alignment`. */
typedef struct tilemlp_extent {
  tilemlp_axis axis;
  int64_t times, alignment;
} tilemlp_extent;

/* A tensor of the caller's, and its gradient. */
typedef struct tilemlp_parameter {
  tilemlp_param index;
  tilemlp_extent rows, cols;
  bool stacked;   /* it runs through all units, and then through all of them again */
  bool expands;   /* forward multiplies by it to get from hidden to units */
  bool contracts; /* or from units to hidden */
} tilemlp_parameter;

/* A matrix in the workspace, or in the memory that forward saves for backward. */
typedef struct tilemlp_buffer {
  tilemlp_extent rows, cols;
  int64_t element_bytes;
  uint32_t needs;
  uint32_t recompute_needs; /* these count only if forward did not keep every token */
  bool is_carry;            /* only a 16-bit gradient that several tiles add to needs it */
} tilemlp_buffer;

/* A sum in backward. Tiles add to it, or else blocks if it has an axis of tokens. */
typedef struct tilemlp_gradient {
  int result;
  tilemlp_extent rows, cols;
  bool small;       /* not a product: it takes no time to speak of, and stays open in fp32 */
  bool every_block; /* it has no axis of units, and yet each block of each tile adds to it */
} tilemlp_gradient;

typedef enum { TILEMLP_ALL_ROWS, TILEMLP_KEPT, TILEMLP_RECOMPUTED, TILEMLP_NEW_UNITS } tilemlp_rows;

/* An m x n x k product on one tile and block; or, if k is zero, a pass over m x n elements. */
typedef struct tilemlp_work {
  int launch; /* neighbours with the same number share their waves */
  uint32_t needs;
  tilemlp_extent m, n, k;
  int64_t element_bytes;
  tilemlp_rows rows;
  bool overlaps; /* it is a kernel of its own, which starts in the last wave of the one before */
} tilemlp_work;

/* ---- The program's passes --------------------------------------------------------------- */

/* A whole row-major tensor. Its data is NULL if the pass has no use for it. */
typedef struct tilemlp_tensor {
  char *data;
  int64_t stride, element_bytes;
} tilemlp_tensor;

typedef struct tilemlp_range {
  int64_t start, count;
} tilemlp_range;

/* One forward or backward. */
typedef struct tilemlp_call {
  const tilemlp_plan *plan;
  const tilemlp_args *args;
  tilemlp_queue queue;
  uint32_t results;
  int64_t tokens, kept_tokens, tile_tokens, units;
  tilemlp_tensor x, y, dy, dx, weights[TILEMLP_MAX_PARAMS], grads[TILEMLP_MAX_PARAMS];
  tilemlp_tensor buffers[TILEMLP_MAX_BUFFERS], saved[TILEMLP_MAX_BUFFERS];
  char *body; /* the workspace after staging */
} tilemlp_call;

/* A tile of tokens by a block of units, and where they lie in buffers that hold only one. */
typedef struct tilemlp_tile {
  tilemlp_range tokens, units;
  tilemlp_range buffer_tokens, buffer_units;
  bool kept;      /* under tilemlp_split_at_kept(): forward saves these tokens' buffers */
  bool new_units; /* the tile before, if there was one, had other units */
} tilemlp_tile;

typedef const char *tilemlp_step(const tilemlp_call *call, const tilemlp_tile *tile);

typedef struct tilemlp_pass {
  tilemlp_step *start; /* once, on all units and no tokens; may be NULL */
  tilemlp_step *tile;  /* on every tile and block */
} tilemlp_pass;

static inline bool tilemlp_wants(const tilemlp_call *call, uint32_t needs) {
  return (call->results & needs) != 0;
}

static inline tilemlp_matrix tilemlp_window(tilemlp_tensor whole, tilemlp_range rows,
                                            tilemlp_range cols) {
  const int64_t offset = ((rows.start * whole.stride) + cols.start) * whole.element_bytes;
  const tilemlp_matrix window = {whole.data ? whole.data + offset : whole.data, rows.count,
                                 cols.count, whole.stride, false};
  return window;
}

/* Runs `step` on a tile's kept tokens, then on the rest. */
const char *tilemlp_split_at_kept(const tilemlp_call *call, const tilemlp_tile *tile,
                                  tilemlp_step *step);

/* A part of the caller's gradient, added to or overwritten as the caller chose. */
tilemlp_sum tilemlp_callers_sum(const tilemlp_call *call, int result, tilemlp_matrix window);

/* What one tile and block add to a gradient. */
typedef struct tilemlp_share {
  tilemlp_sum sum;
  bool closes; /* `sum` is an fp32 accumulator's last, to be rounded into `gradient` */
  tilemlp_sum gradient;
} tilemlp_share;

/* `index` is into the layer's gradients, and `window` is the share's part of the caller's. */
tilemlp_share tilemlp_share_of(const tilemlp_call *call, const tilemlp_tile *tile, int index,
                               tilemlp_matrix window);

/* Follows the launch that adds a share. */
const char *tilemlp_close(const tilemlp_call *call, const tilemlp_share *share);

/* The caller's buffers. Each must exist, be aligned, and overlap no other. */
typedef struct tilemlp_region {
  const char *prefix, *name; /* read together: "the gradient of " "up" */
  const void *data;
  int64_t bytes, alignment;
} tilemlp_region;

typedef struct tilemlp_regions {
  tilemlp_region list[5 * TILEMLP_MAX_PARAMS];
  int count;
} tilemlp_regions;

/* An empty buffer may be anything, null included. */
void tilemlp_add_region(tilemlp_regions *all, const char *prefix, const char *name,
                        const void *data, int64_t elements, tilemlp_dtype dtype);

/* ---- The layer -------------------------------------------------------------------------- */

typedef struct tilemlp_layer {
  const char *name;
  uint64_t fingerprint;
  int64_t hidden, intermediate;
  tilemlp_dtype dtype;
  tilemlp_tile_policy tile;
  int64_t keep;            /* bytes, TILEMLP_KEEP_NONE or TILEMLP_KEEP_ALL */
  uint32_t keep_needs;     /* the gradients for which keeping saves work */
  bool keep_binds_weights; /* what was kept is right only beside the very same weights */

  int64_t alignment; /* tiles, blocks, slices and kept tokens are multiples, but for the last */
  int64_t routes;    /* unless 0, the loop takes each of the caller's tokens as so many */

  bool tiles_outer;    /* a tile's blocks share work, and so must follow each other */
  bool forward_blocks; /* forward may have more than one block */
  int weight_bits[TILEMLP_MAX_PARAMS]; /* of an element; 0 for a parameter in `dtype` */
  int64_t weights_per_unit;            /* how many vectors along hidden a unit has */

  const tilemlp_parameter *parameters;
  const tilemlp_buffer *buffers, *saved;
  const tilemlp_gradient *gradients;
  const tilemlp_work *fused_work, *library_work;
  int parameters_count, buffers_count, saved_count, gradients_count;
  int fused_work_count, library_work_count;

  tilemlp_pass forward, backward;
  tilemlp_config (*config)(int64_t intermediate);

  /* What only this program has to check, or may rewrite; any of these may be NULL. */
  tilemlp_param (*owner_of)(tilemlp_param param); /* the parameter that it is tied to, or itself */
  tilemlp_status (*check_options)(tilemlp_plan_options *options, int64_t units);
  tilemlp_status (*check_args)(const tilemlp_plan_options *options, tilemlp_args *args,
                               bool backward, tilemlp_regions *more);
  const tilemlp_target *target;
} tilemlp_layer;

tilemlp_status tilemlp_create(const tilemlp_layer *layer, const tilemlp_config *config,
                              tilemlp_context **context);

/* ---- For the sharding runtime ----------------------------------------------------------- */

const tilemlp_layer *tilemlp_layer_of(const tilemlp_context *context);

/* Forward or backward. It may leave out the pass's start if the call before had the same plan,
 * pass, weights, workspace and stream, succeeded, and nothing has written those since. */
tilemlp_status tilemlp_run_pass(const tilemlp_plan *plan, const tilemlp_args *given, bool backward,
                                bool starts);

#endif
