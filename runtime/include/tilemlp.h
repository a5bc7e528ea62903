/* The tilemlp C API: a transformer's MLP, forward and backward, in bounded scratch.
 *
 * A bundle's own header adds one function, <name>_create(). Everything after that is here:
 *
 *   <name>_create -> tilemlp_plan_create -> tilemlp_forward -> tilemlp_backward
 *
 * The caller owns all memory and streams. Nothing prints, exits or keeps global state, and a
 * refused call has changed nothing. */
#ifndef TILEMLP_H
#define TILEMLP_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define TILEMLP_VERSION "0.1.0"

/* Changes whenever generated code and the runtime stop fitting together. Bundles assert it. */
#define TILEMLP_RUNTIME_VERSION 3

/* A zeroed struct that states its size. Zero is every field's default, and the size lets later
 * versions append fields. */
#ifdef __cplusplus
#define TILEMLP_INIT(type)                                                                         \
  ([] {                                                                                            \
    type value{};                                                                                  \
    value.size = sizeof value;                                                                     \
    return value;                                                                                  \
  }())
extern "C" {
#else
#define TILEMLP_INIT(type) ((type){.size = sizeof(type)})
#endif

typedef enum tilemlp_code {
  TILEMLP_OK = 0,
  TILEMLP_BAD_ARGUMENT,  /* a value is wrong in itself */
  TILEMLP_BAD_USAGE,     /* the call is wrong at this point in the sequence */
  TILEMLP_TOO_SMALL,     /* a budget or a buffer; the message gives the bytes needed */
  TILEMLP_UNSUPPORTED,   /* this card, build or size cannot do what was asked */
  TILEMLP_OUT_OF_MEMORY, /* on the host */
  TILEMLP_DEVICE_ERROR,  /* CUDA, cuBLAS or a communicator failed; outputs are undefined */
  TILEMLP_PEER_ERROR,    /* another rank failed or disagrees */
  TILEMLP_TIMEOUT        /* another rank did not arrive */
} tilemlp_code;

typedef struct tilemlp_status {
  tilemlp_code code;
  char message[252]; /* names the cause; empty on success */
} tilemlp_status;

typedef enum tilemlp_dtype {
  TILEMLP_NONE = 0, /* as a gradient's type: not wanted */
  TILEMLP_FP32,
  TILEMLP_FP16,
  TILEMLP_BF16
} tilemlp_dtype;

/* Indexes the per-parameter arrays. A spec has some of these: its header lists which. */
typedef enum tilemlp_param {
  TILEMLP_GATE = 0,
  TILEMLP_UP,
  TILEMLP_GATE_UP, /* gate and up in one tensor, stacked or interleaved */
  TILEMLP_DOWN,
  TILEMLP_GATE_BIAS,
  TILEMLP_UP_BIAS,
  TILEMLP_GATE_UP_BIAS,
  TILEMLP_DOWN_BIAS,
  TILEMLP_GATE_A, /* an adapter's factors: A is [rank, in] and B is [out, rank] */
  TILEMLP_GATE_B,
  TILEMLP_UP_A,
  TILEMLP_UP_B,
  TILEMLP_GATE_UP_A,
  TILEMLP_GATE_UP_B,
  TILEMLP_DOWN_A,
  TILEMLP_DOWN_B
} tilemlp_param;

enum { TILEMLP_MAX_PARAMS = 16 };

/* Dense and row-major. A bias is one row. Experts lie one below the other. */
typedef struct tilemlp_shape {
  int64_t rows, cols;
} tilemlp_shape;

typedef enum tilemlp_path {
  TILEMLP_PATH_AUTO = 0,
  TILEMLP_PATH_FUSED,  /* generated Hopper kernels */
  TILEMLP_PATH_LIBRARY /* cuBLAS or CBLAS, with generated pointwise steps */
} tilemlp_path;

/* ---- Context ---------------------------------------------------------------------------- */

/* Library handles for one spec on one device. One thread may use it at a time. */
typedef struct tilemlp_context tilemlp_context;

typedef struct tilemlp_config {
  size_t size;
  tilemlp_dtype dtype;                      /* of the caller's weights; must be the spec's */
  tilemlp_shape shapes[TILEMLP_MAX_PARAMS]; /* of the caller's weights; must be the spec's */
  int64_t intermediate;    /* if the weights are a slice of the intermediate dimension: its width */
  int32_t multiprocessors; /* the most that kernels may occupy; 0 for all */
  bool tf32;               /* lets an fp32 spec use TF32 products on the GPU */
} tilemlp_config;

typedef struct tilemlp_context_info {
  size_t size;
  const char *name;     /* the spec's */
  const char *target;   /* "cpu" or "cuda" */
  uint64_t fingerprint; /* equal for specs that compute the same function */
  int64_t hidden, intermediate;
  tilemlp_dtype dtype;
  tilemlp_shape shapes[TILEMLP_MAX_PARAMS]; /* 0 x 0 for a parameter that the spec lacks or ties */
  const char *why_not_fused;                /* NULL where the fused path is available */
} tilemlp_context_info;

tilemlp_status tilemlp_context_describe(const tilemlp_context *context, tilemlp_context_info *info);

/* Destroy a context's plans first. NULL is allowed. */
void tilemlp_destroy(tilemlp_context *context);

/* ---- Plan ------------------------------------------------------------------------------- */

/* The tiles for up to some number of tokens. Immutable: any layers and calls may share it. */
typedef struct tilemlp_plan tilemlp_plan;

typedef enum tilemlp_tile_kind {
  TILEMLP_TILE_SPEC = 0, /* whatever the spec says */
  TILEMLP_TILE_AUTO,     /* the least scratch predicted within 2% of the fastest */
  TILEMLP_TILE_BUDGET,   /* the fastest in at most `value` bytes of workspace */
  TILEMLP_TILE_ROWS,     /* `value` tokens per tile */
  TILEMLP_TILE_COUNT     /* at most `value` tiles */
} tilemlp_tile_kind;

typedef struct tilemlp_tile_policy {
  tilemlp_tile_kind kind;
  int64_t value;
} tilemlp_tile_policy;

#define TILEMLP_KEEP_SPEC INT64_C(0)
#define TILEMLP_KEEP_NONE INT64_C(-1)
#define TILEMLP_KEEP_ALL INT64_MAX

typedef struct tilemlp_plan_options {
  size_t size;
  int64_t tokens;
  tilemlp_tile_policy tile;
  int64_t block; /* intermediate units per block in backward; 0 lets the planner choose */
  int64_t keep;  /* the most bytes that forward saves to spare backward's recompute */

  /* The gradients wanted: TILEMLP_FP32 or the weights' type. */
  tilemlp_dtype dx;
  tilemlp_dtype grads[TILEMLP_MAX_PARAMS];

  /* With TILEMLP_PATH_AUTO, a call whose pointers are not 16-byte aligned takes the library. */
  tilemlp_path path;

  /* y is one term of a sum over ranks: it is fp32, and the down bias may be NULL. */
  bool partial;
  char padding[7]; /* keeps the fields below past the size that release 0.1.0 gave this struct */

  /* The weights' 16-bit gradients stay exact from call to call, in tilemlp_args.carries. */
  bool lasting_carry;

  tilemlp_dtype routing_grad; /* TILEMLP_FP32 if the gradient of the routing weights is wanted */
} tilemlp_plan_options;

typedef struct tilemlp_plan_info {
  size_t size;
  int64_t workspace_bytes; /* shared by all layers; carries nothing between calls */
  int64_t saved_bytes;     /* filled by one forward for its own backward */
  tilemlp_path path;
  int64_t forward_rows;  /* tokens per tile in forward */
  int64_t rows, tiles;   /* tokens per tile in backward, and how many tiles */
  int64_t block, blocks; /* intermediate units per block in backward, and how many blocks */
  bool blocks_outer;     /* a block's weight gradients finish before the next block starts */
  int32_t sum_bytes;     /* scratch per element of an open gradient sum: 0, 1 or 4 */
  int64_t kept_rows;     /* the leading tokens that backward does not recompute */
} tilemlp_plan_info;

tilemlp_status tilemlp_plan_create(tilemlp_context *context, const tilemlp_plan_options *options,
                                   tilemlp_plan **plan);
tilemlp_status tilemlp_plan_describe(const tilemlp_plan *plan, tilemlp_plan_info *info);

/* Work that is already queued does not need its plan. NULL is allowed. */
void tilemlp_plan_destroy(tilemlp_plan *plan);

/* ---- Forward and backward --------------------------------------------------------------- */

/* x, y, dy and dx are dense [tokens, hidden]. Forward ignores dy, dx and grads; backward ignores
 * y. A tied parameter is NULL or the pointer that it is tied to. Nothing else may overlap, except
 * that x and dy may be one buffer. */
typedef struct tilemlp_args {
  size_t size;
  const void *x;
  void *y;
  const void *dy;
  void *dx;
  const void *weights[TILEMLP_MAX_PARAMS];
  void *grads[TILEMLP_MAX_PARAMS];

  /* Add to what the buffer holds instead of overwriting it. */
  bool add_dx;
  bool add_grads[TILEMLP_MAX_PARAMS];

  void *workspace;
  int64_t workspace_bytes;
  void *saved;
  int64_t saved_bytes;
  void *stream; /* a cudaStream_t; unused on the CPU */

  /* With `has_tokens`, the call has only `tokens` tokens, from 0 to the plan's. */
  bool has_tokens;
  int64_t tokens;

  /* With a lasting carry: for each 16-bit gradient, a byte per element that holds what rounding
   * lost. Backward overwrites it or adds to it, just as it does the gradient. */
  void *carries[TILEMLP_MAX_PARAMS];

  /* With experts, all [tokens, top_k]: whom each token goes to, the weight of each answer, and
   * that weight's gradient, which backward overwrites. An index out of range adds nothing. */
  const int32_t *routing_indices;
  const float *routing_weights;
  float *routing_grad;

  /* For a spec with `adapter`, and one with `weights = "nf4"`: see tilemlp_adapters.h. */
  const struct tilemlp_adapter_args *adapter;
  const struct tilemlp_nf4_args *nf4;
} tilemlp_args;

/* Neither allocates nor waits for the GPU, so both can be captured in a CUDA graph. */
tilemlp_status tilemlp_forward(const tilemlp_plan *plan, const tilemlp_args *args);
tilemlp_status tilemlp_backward(const tilemlp_plan *plan, const tilemlp_args *args);

/* ---- Names and sizes -------------------------------------------------------------------- */

int64_t tilemlp_dtype_bytes(tilemlp_dtype dtype);
const char *tilemlp_dtype_name(tilemlp_dtype dtype);
const char *tilemlp_param_name(tilemlp_param param);

#ifdef __cplusplus
}
#endif
#endif
