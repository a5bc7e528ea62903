/* What a bundle hands to the runtime: its program, as a table, and its target's steps.
 * Private to tilemlp; TILEMLP_RUNTIME_VERSION guards it. */
#ifndef TILEMLP_LAYER_H
#define TILEMLP_LAYER_H

#include "tilemlp.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { TILEMLP_MAX_TERMS = 2, TILEMLP_MAX_PROJECTIONS = 2, TILEMLP_MAX_PRODUCTS = 4 };

/* ---- The program ------------------------------------------------------------------------ */

/* A "unit" is one index of the intermediate dimension. */
typedef enum tilemlp_axis {
  TILEMLP_AXIS_ONE,
  TILEMLP_AXIS_TOKENS,
  TILEMLP_AXIS_HIDDEN,
  TILEMLP_AXIS_UNITS,
  TILEMLP_AXIS_PAIRS /* two per unit: its gate, then its up */
} tilemlp_axis;

typedef enum tilemlp_source {
  TILEMLP_SOURCE_X,
  TILEMLP_SOURCE_Y,
  TILEMLP_SOURCE_DY,
  TILEMLP_SOURCE_DX,
  TILEMLP_SOURCE_WEIGHT,   /* index: the parameter */
  TILEMLP_SOURCE_GRAD,     /* index: the parameter */
  TILEMLP_SOURCE_PRE,      /* G or U; index: the projection */
  TILEMLP_SOURCE_PRE_GRAD, /* dG or dU; index: the projection */
  TILEMLP_SOURCE_VALUE,    /* A */
  TILEMLP_SOURCE_VALUE_GRAD
} tilemlp_source;

/* How a view's units lie in a tensor that holds both gate and up. */
typedef enum tilemlp_packing {
  TILEMLP_WHOLE,
  TILEMLP_FIRST_HALF,
  TILEMLP_SECOND_HALF,
  TILEMLP_EVEN_ROWS,
  TILEMLP_ODD_ROWS
} tilemlp_packing;

/* A row-major matrix, by the axes that it is stored along. */
typedef struct tilemlp_view {
  tilemlp_source source;
  int index;
  tilemlp_axis rows, cols;
  tilemlp_packing packing;
} tilemlp_view;

typedef enum tilemlp_stage {
  TILEMLP_STAGE_PROJECT,      /* G, U; in projection order */
  TILEMLP_STAGE_OUTPUT,       /* Y */
  TILEMLP_STAGE_BACKPROJECT,  /* dA */
  TILEMLP_STAGE_GRADIENT,     /* dX and the weights' gradients */
  TILEMLP_STAGE_BIAS_GRADIENT /* the column sums of terms[0][0], times bias_scale */
} tilemlp_stage;

/* out = sum of terms[i][0] * terms[i][1] + bias_scale * bias. As in einsum, the axes say what is
 * transposed: the left factor has out's row axis, the right its column axis, and the axis that
 * they share is summed over. */
typedef struct tilemlp_step {
  tilemlp_stage stage;
  const tilemlp_view *out;
  const tilemlp_view *terms[TILEMLP_MAX_TERMS][2]; /* NULL after the last */
  const tilemlp_view *bias;                        /* or NULL */
  float bias_scale;
} tilemlp_step;

/* `name` is another name for `owner`, which has the one gradient. */
typedef struct tilemlp_tie {
  tilemlp_param name, owner;
} tilemlp_tie;

/* ---- What a target is asked to do ------------------------------------------------------- */

/* Element (i, j) is data[i * stride + j], or data[j * stride + i] if transposed. */
typedef struct tilemlp_matrix {
  void *data;
  int64_t rows, cols, stride;
  bool transposed;

  /* Only in FP8, where a stored row's scale is what its code 1 is worth. See tilemlp_cast. */
  const float *scales;
} tilemlp_matrix;

/* Where a result goes. A 16-bit sum that stays open over several steps keeps its leading bits in
 * `out` and eight more in `carry` (tilemlp_carry.h). */
typedef struct tilemlp_sum {
  tilemlp_matrix out; /* never transposed */
  bool fp32;          /* out is fp32, whatever the spec's type */
  bool add;           /* start from out's value */
  bool read_carry, write_carry;
  int8_t *carry;
  int64_t carry_stride;
} tilemlp_sum;

/* sum = sum of left[i] * right[i] + bias_scale * bias, in fp32. No dimension is zero. */
typedef struct tilemlp_product {
  tilemlp_sum sum;
  int terms;
  tilemlp_matrix left[TILEMLP_MAX_TERMS], right[TILEMLP_MAX_TERMS];
  const void *bias; /* one value per column, or NULL; only on a sum that is not added to */
  float bias_scale;
} tilemlp_product;

/* ---- FP8 ---------------------------------------------------------------------------------
 *
 * Every factor of every product is an E4M3 copy in the workspace, stored with the summed axis along
 * its rows. So a left factor is never transposed, and a right one always is. A sum of codes is
 * multiplied by left[0].scales[i] and right[0].scales[j]; the terms of a product share those.
 *
 * A copy is padded with zeros to whole grains both ways. It lies in bands of eight rows: the piece
 * of a band by a grain whose corner is (i, j) starts at data[i * stride + j * 8]. The order within
 * a piece is the target's own. G, U and dA are plain sums of codes in bf16, without their scales
 * or biases. G and U are kept likewise, in bands that are a grain high. */
enum { TILEMLP_FP8_GRAIN = 16, TILEMLP_FP8_BAND = 8 };

/* to[n](i, j) = from[n](i, j) * fold[n][j] / scales[i], with the scale that brings row i's largest
 * magnitude in any term to 448. `from` is in the spec's type, and may be transposed. */
typedef struct tilemlp_cast {
  int terms;
  tilemlp_matrix from[TILEMLP_MAX_TERMS], to[TILEMLP_MAX_TERMS];
  const float *fold[TILEMLP_MAX_TERMS]; /* NULL for ones */
  float *scales;
  float *norms; /* or NULL; the Euclidean norm of each row */
} tilemlp_cast;

/* The vectors along one axis of A, dG and dU, which templates/fp8/recipe.h describes. All have room
 * for whole grains, and are zero in the padding. Those of a projection follow its columns. */
typedef struct tilemlp_scales {
  int64_t count;

  /* From the casts: of X and dY for tokens, and of the weights for units. The backproject ones are
   * NULL where dG and dU are not needed. */
  float *project[TILEMLP_MAX_PROJECTIONS], *project_norms[TILEMLP_MAX_PROJECTIONS];
  float *backproject, *backproject_norms;
  const void *biases[TILEMLP_MAX_PROJECTIONS]; /* units only */

  /* From the recipe: this axis's factor in the scales of A and of dG and dU, and its factor in what
   * an epilogue multiplies them by to get their codes. Tokens use only index 0 of any array. */
  float *value, *pre_grad[TILEMLP_MAX_PROJECTIONS];
  float *value_cast, *pre_grad_cast[TILEMLP_MAX_PROJECTIONS];

  float *largest; /* TILEMLP_FP8_GRAIN floats that scale_units() leaves for scale_tokens() */
} tilemlp_scales;

/* ---- Steps ------------------------------------------------------------------------------- */

/* The activation's operands, all in the spec's type and untransposed. `pre` is {G, U}, or {U} for
 * an ungated layer, or one matrix of gate and up pairs. An output may be the same memory as an
 * input of the same shape, and is skipped where its data is NULL. */
typedef struct tilemlp_pointwise {
  int64_t rows, units;
  tilemlp_matrix pre[TILEMLP_MAX_PROJECTIONS], value;
  tilemlp_matrix value_grad, pre_grad[TILEMLP_MAX_PROJECTIONS]; /* backward only */

  /* In FP8, `value` and `pre_grad` are copies, and so are these: the same stored units by tokens.
   */
  tilemlp_matrix turned_value, turned_pre_grad[TILEMLP_MAX_PROJECTIONS];
  tilemlp_scales token_scales, unit_scales;

  /* In FP8, instead of `value_grad`: two copies whose pieces may each hold half of dA, at its token
   * and its column of `pre`. They are the very ones that dG and dU then replace. */
  tilemlp_matrix value_grad_halves[2];
} tilemlp_pointwise;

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
  int64_t workers, item_rows, item_cols; /* a product is cut into items, run `workers` at a time */
  int64_t min_staging, max_staging;
} tilemlp_machine;

typedef struct tilemlp_device {
  void *state;
  const char *why_not_fused; /* NULL where the fused path is available */
  tilemlp_machine library, fused;
} tilemlp_device;

/* A step returns NULL, or a static message that says why it failed. */
typedef struct tilemlp_target {
  const char *name;

  /* config->intermediate is filled in. */
  const char *(*open)(const tilemlp_config *config, tilemlp_device *device);
  void (*close)(void *state);

  /* Starts a forward or a backward call; may be NULL. */
  const char *(*begin)(const tilemlp_queue *queue);

  /* Up to TILEMLP_MAX_PRODUCTS products, none of which reads another's result. */
  const char *(*multiply)(const tilemlp_queue *queue, const tilemlp_product *products, int count);

  /* pre -> value */
  const char *(*activate)(const tilemlp_queue *queue, const tilemlp_pointwise *pointwise);

  /* pre, value_grad -> value, pre_grad */
  const char *(*activate_grad)(const tilemlp_queue *queue, const tilemlp_pointwise *pointwise);

  /* sum (one row, no carry) = scale * the column sums of `in`, added up in a fixed order. */
  const char *(*sum_columns)(const tilemlp_queue *queue, const tilemlp_sum *sum,
                             const tilemlp_matrix *in, float scale);

  /* sum (no carry) = the fp32 matrix `in`, or zeros where its data is NULL. */
  const char *(*settle)(const tilemlp_queue *queue, const tilemlp_sum *sum,
                        const tilemlp_matrix *in);

  /* The fused path; NULL on a target without one. `pre` stays in registers, and fused_activate
   * also stores it where its data is not NULL. fused_activate_grad reads `pre` instead of
   * recomputing it if `project` is NULL, and otherwise passes dA through `value_grad`. */
  const char *(*fused_activate)(const tilemlp_queue *queue, const tilemlp_product *project,
                                const tilemlp_pointwise *pointwise);
  const char *(*fused_activate_grad)(const tilemlp_queue *queue, const tilemlp_product *project,
                                     const tilemlp_product *backproject,
                                     const tilemlp_pointwise *pointwise);

  /* An FP8 layer has these too, and only the fused path. */
  const char *(*cast)(const tilemlp_queue *queue, const tilemlp_cast *cast);
  const char *(*scale_units)(const tilemlp_queue *queue, const tilemlp_scales *units);
  const char *(*scale_tokens)(const tilemlp_queue *queue, const tilemlp_scales *tokens);

  /* sum (one row, no carry) = scale * each row's sum of the copy `in`, whose columns have the
   * scales `fold`. */
  const char *(*sum_copy_rows)(const tilemlp_queue *queue, const tilemlp_sum *sum,
                               const tilemlp_matrix *in, const float *fold, float scale);
} tilemlp_target;

/* ---- A bundle --------------------------------------------------------------------------- */

typedef struct tilemlp_layer {
  const char *name;
  uint64_t fingerprint;
  int64_t hidden, intermediate;
  tilemlp_dtype dtype;
  bool fp8; /* its products are */
  tilemlp_tile_policy tile;
  int64_t keep; /* bytes, TILEMLP_KEEP_NONE or TILEMLP_KEEP_ALL */
  const tilemlp_step *steps;
  int step_count;
  const tilemlp_tie *ties;
  int tie_count;
  const tilemlp_target *target;
} tilemlp_layer;

tilemlp_status tilemlp_create(const tilemlp_layer *layer, const tilemlp_config *config,
                              tilemlp_context **context);

/* A config that states the spec's own type and shapes, at `intermediate` units (0: the spec's). */
tilemlp_config tilemlp_layer_config(const tilemlp_layer *layer, int64_t intermediate);

#ifdef __cplusplus
}
#endif
#endif
