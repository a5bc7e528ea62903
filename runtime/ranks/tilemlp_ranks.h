/* Training on several ranks: tiles are agreed, a tied weight is one parameter, and each gradient
 * leaves once.
 *
 *   tilemlp_ranks_create -> add parameters and MLPs -> for each micro-batch:
 *       tilemlp_ranks_agree -> forward uses -> backward uses -> tilemlp_ranks_finish
 *
 * Every rank makes the same calls in the same order; only tokens and budgets differ. That holds
 * after a failure too: carry on to the next agree or finish, which reports it on every rank and
 * abandons the step. The runtime never writes a weight after loading it. */
#ifndef TILEMLP_RANKS_H
#define TILEMLP_RANKS_H

#include "tilemlp.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Communicators ---------------------------------------------------------------------- */

typedef enum tilemlp_collective_kind {
  TILEMLP_ALL_GATHER,    /* count bytes -> ranks * count */
  TILEMLP_ALL_REDUCE,    /* count elements -> count */
  TILEMLP_REDUCE_SCATTER /* ranks * count elements -> count */
} tilemlp_collective_kind;

/* The buffers are apart, or in place: the smaller is this rank's part of the larger. */
typedef struct tilemlp_collective {
  tilemlp_collective_kind kind;
  const void *send;
  void *receive;
  int64_t count;       /* positive, and equal on all ranks */
  tilemlp_dtype dtype; /* TILEMLP_NONE for a gather, which moves bytes */
  bool mean;           /* divide the sum by the number of ranks */
  void *stream;
  double timeout_seconds;
} tilemlp_collective;

/* tilemlp_mpi.h and tilemlp_nccl.h make one. A zeroed one is a single rank. */
typedef struct tilemlp_communicator {
  int32_t rank, ranks;
  void *state;

  /* On the GPU this queues the collective on its stream. On the CPU it completes it. */
  tilemlp_status (*run)(void *state, const tilemlp_collective *collective);

  /* Reports a failure of queued collectives, without waiting. May be NULL. */
  tilemlp_status (*poll)(void *state);
} tilemlp_communicator;

/* ---- The runtime ------------------------------------------------------------------------ */

/* One model on one rank. One thread may use it at a time. */
typedef struct tilemlp_ranks tilemlp_ranks;

/* Memory on the device, aligned to 256 bytes; NULL if there is none. */
typedef struct tilemlp_allocator {
  void *state;
  void *(*allocate)(void *state, int64_t bytes);
  void (*free)(void *state, void *memory);
} tilemlp_allocator;

typedef struct tilemlp_ranks_config {
  size_t size;

  tilemlp_communicator data; /* ranks with different tokens */
  bool fsdp;                 /* each of them holds a shard of a parameter, instead of a copy */
  bool mean;                 /* gradients are divided by the number of these ranks */
  bool keep_gathered;        /* fsdp: weights stay from forward until their backward */
  bool defer_reduction;      /* fsdp: whole gradients stay open until the last micro-batch */

  tilemlp_communicator tensor; /* ranks with different slices of the intermediate dimension */
  bool replicated_tokens;      /* they all pass the same tokens, instead of each its own */

  /* Both are fp32 otherwise. */
  bool grads_in_weights_type, partial_sums_in_weights_type;

  void *stream;                /* all of the model's work, the optimizer's too, is ordered on it */
  void *collective_stream;     /* NULL for one of our own */
  tilemlp_allocator allocator; /* zeroed for cudaMalloc or aligned_alloc */
  double timeout_seconds;      /* for one wait; 0 for ten minutes */
  int32_t multiprocessors;     /* the most that the MLPs' kernels may occupy; 0 for all */
  bool tf32;
  bool poison; /* fills released weights with NaN, to find a late read */

  /* If set, it replaces our reduction. It is called once in each step for every parameter that is
   * not frozen, as soon as its last use is in, and in the same order on every rank. `grad` is this
   * rank's own sum, and is ready for work on `stream`, which finish waits for. It is called after a
   * failure too, and should join the trainer's collective even if it then returns one. */
  tilemlp_status (*emit)(void *state, int32_t parameter, void *grad, void *stream);
  void *emit_state;

  /* Weights and gradients stay in the trainer's buffers on the device, and nothing is allocated for
   * them. Neither this nor `emit` goes with fsdp or a tensor axis. */
  bool borrow;

  /* With grads_in_weights_type: a byte per element keeps what rounding loses between the
   * micro-batches of a step. */
  bool lasting_carry;
} tilemlp_ranks_config;

typedef struct tilemlp_ranks_info {
  size_t size;
  int32_t parameters;     /* physical ones, numbered from 0 */
  int64_t shard_bytes;    /* the weights, gradients and carries that are not borrowed */
  int64_t gathered_bytes; /* fsdp: whole weights and gradients of the groups in use, at the peak */
  int64_t exchange_bytes; /* tensor: tiles on their way between ranks */
  bool broken;            /* a wait timed out or a device failed: abort the communicators */
} tilemlp_ranks_info;

tilemlp_status tilemlp_ranks_create(const tilemlp_ranks_config *config, tilemlp_ranks **ranks);
tilemlp_status tilemlp_ranks_describe(const tilemlp_ranks *ranks, tilemlp_ranks_info *info);

/* Finish its micro-batches first, and abort NCCL's communicators if it is broken. NULL is fine. */
void tilemlp_ranks_destroy(tilemlp_ranks *ranks);

/* ---- Parameters: all are added before the first micro-batch ----------------------------- */

typedef struct tilemlp_parameter_options {
  size_t size;
  const char *name;

  /* The whole tensor, on the host or the device, and equal on all ranks. This rank's part is
   * copied. A tensor with the address and the values of an earlier one is a tie, so keep each until
   * everything has been added, or set `distinct`. Under config.borrow this is the live tensor. */
  const void *values;
  tilemlp_shape shape;
  bool transposed; /* `values` holds the transpose of `shape`, and so will weights and gradients */
  tilemlp_dtype dtype;
  bool frozen;
  int32_t group; /* equal numbers are gathered together; 0 for a group of its own */

  void *grad;    /* config.borrow: where the gradient goes. Unused if frozen. */
  bool distinct; /* this is a new tensor, even at an address that an earlier one had */
} tilemlp_parameter_options;

/* A tensor that is already there is a tie: it keeps its number, its name, its group and the
 * format that it is gathered in. */
tilemlp_status tilemlp_ranks_add_parameter(tilemlp_ranks *ranks,
                                           const tilemlp_parameter_options *options,
                                           int32_t *parameter);

/* For <name>_add_mlp(), in a sharded bundle's <name>_ranks.h. The fields are as above. */
typedef struct tilemlp_mlp_options {
  size_t size;
  const char *name;
  const void *weights[TILEMLP_MAX_PARAMS];
  bool frozen[TILEMLP_MAX_PARAMS];
  bool no_dx; /* nothing before this MLP needs a gradient */
  int32_t group;

  void *grads[TILEMLP_MAX_PARAMS];
  void *carries[TILEMLP_MAX_PARAMS]; /* config.borrow with lasting_carry: a byte per element */
  bool distinct;

  bool no_routing_grad; /* experts: nothing needs the gradient of the routing weights */
} tilemlp_mlp_options;

/* What <name>_add_mlp() passes on. */
typedef struct tilemlp_bundle {
  tilemlp_config (*config)(int64_t intermediate);
  tilemlp_status (*create)(const tilemlp_config *config, tilemlp_context **context);
  int64_t intermediate; /* 0 for the spec's */
} tilemlp_bundle;

tilemlp_status tilemlp_ranks_add_mlp(tilemlp_ranks *ranks, tilemlp_bundle bundle,
                                     const tilemlp_mlp_options *options, int32_t *mlp);

/* The same for a ddp bundle. It links no code for a tensor axis or for gathers in FP8. */
tilemlp_status tilemlp_ranks_add_whole_mlp(tilemlp_ranks *ranks, tilemlp_bundle bundle,
                                           const tilemlp_mlp_options *options, int32_t *mlp);

/* A spec's `gather`: what fsdp sends of an MLP's weights. Its biases always go as they are. */
typedef enum tilemlp_gather {
  TILEMLP_GATHER_DTYPE,
  TILEMLP_GATHER_FP8,  /* E4M3, with one scale for the tensor */
  TILEMLP_GATHER_MXFP8 /* E4M3, with an E8M0 scale for every 32 elements */
} tilemlp_gather;

/* Without fsdp, or on one rank, nothing is gathered and the format has no effect. */
tilemlp_status tilemlp_ranks_add_mlp_as(tilemlp_ranks *ranks, tilemlp_bundle bundle,
                                        tilemlp_gather format, const tilemlp_mlp_options *options,
                                        int32_t *mlp);

/* This rank's part of a parameter, for the optimizer and for checkpoints. The pointers never
 * change. The gradient is whole once a step's last micro-batch has finished. */
typedef struct tilemlp_shard {
  size_t size;
  const char *name;     /* valid until something more is added */
  const void *values;   /* the address that it was added with */
  void *weights, *grad; /* grad is NULL if frozen */
  tilemlp_dtype dtype, grad_dtype;
  int64_t count; /* elements; may be 0 */

  /* With j = first + i, element i is element start + j / run * pitch + j % run of the tensor. */
  int64_t first, start, run, pitch;

  bool copy; /* a lower rank has the same elements: leave them out of norms and checkpoints */
} tilemlp_shard;

tilemlp_status tilemlp_ranks_shard(const tilemlp_ranks *ranks, int32_t parameter,
                                   tilemlp_shard *shard);

/* ---- Micro-batches ---------------------------------------------------------------------- */

/* Any number may be in flight, but only one at a time in its backward pass. */
typedef struct tilemlp_batch tilemlp_batch;

typedef struct tilemlp_batch_options {
  size_t size;
  int64_t tokens;           /* this rank's; may be 0 */
  tilemlp_tile_policy tile; /* this rank's */
  int64_t keep;
  tilemlp_path path;
  bool accumulate; /* not the last micro-batch before the optimizer */
  bool evaluation; /* no backward follows, and gradients stay as they are */

  /* If positive, nothing is exchanged and failures wait for finish. The caller vouches that this
   * is the most tokens of any rank of the tensor axis, and that all use one tile policy.
   * A budget on a tensor axis is agreed all the same, since slices differ in width, and so is
   * the first micro-batch under `borrow` or `emit`. */
  int64_t most_tokens;
} tilemlp_batch_options;

/* Enough for any of the MLPs. */
typedef struct tilemlp_batch_info {
  size_t size;
  int64_t workspace_bytes, saved_bytes;
  int64_t tiles, rows; /* the agreed ones under tensor, else backward's in the first MLP */
  tilemlp_path path;
} tilemlp_batch_info;

/* Waits for the other ranks. After a failure there is no batch. */
tilemlp_status tilemlp_ranks_agree(tilemlp_ranks *ranks, const tilemlp_batch_options *options,
                                   tilemlp_batch **batch);
tilemlp_status tilemlp_batch_describe(const tilemlp_batch *batch, tilemlp_batch_info *info);

/* Sends the gradients that are still due, waits for all ranks and frees the batch. */
tilemlp_status tilemlp_ranks_finish(tilemlp_batch *batch);

/* ---- Uses: each returns this rank's first failure since the last agree or finish -------- */

typedef enum tilemlp_pass {
  TILEMLP_FORWARD,
  TILEMLP_REPLAY, /* a forward again, for checkpointing; it expects no backward of its own */
  TILEMLP_BACKWARD
} tilemlp_pass;

/* Leave out args->weights, grads, carries and stream. y and dx have the weights' type. */
tilemlp_status tilemlp_run_mlp(tilemlp_batch *batch, int32_t mlp, tilemlp_pass pass,
                               const tilemlp_args *args);

/* Lends the whole of a trainer's own parameter to work on config.stream, until its release. In
 * backward, add to *grad, which is NULL if frozen; otherwise `grad` may be NULL. *weights is NULL
 * only for a wrong argument or a lack of memory. Uses may nest. */
tilemlp_status tilemlp_acquire(tilemlp_batch *batch, int32_t parameter, tilemlp_pass pass,
                               const void **weights, void **grad);
tilemlp_status tilemlp_release(tilemlp_batch *batch, int32_t parameter, tilemlp_pass pass);

#ifdef __cplusplus
}
#endif
#endif
