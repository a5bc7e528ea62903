/* What the files of this folder share.
 *
 * A rank that has failed still takes part in every collective, so that the others reach the next
 * meeting and hear why. Most functions therefore return nothing, and note failures in the ranks. */
#ifndef TILEMLP_RANKS_INTERNAL_H
#define TILEMLP_RANKS_INTERNAL_H

#include "core/integers.h"
#include "core/layer.h"
#include "core/status.h"
#include "device.h"
#include "tilemlp_ranks.h"

enum { TILEMLP_NAME_BYTES = 96 };

/* Each has its own order between the streams, so a buffer never changes its purpose. */
typedef enum tilemlp_purpose {
  TILEMLP_FOR_WEIGHTS, /* the collective stream writes it */
  TILEMLP_FOR_WIDENED, /* only the model's stream touches it */
  TILEMLP_FOR_CODES,   /* every rank's message; the model's stream has it first and last */
  TILEMLP_FOR_GRADS    /* the model's stream writes it, and the collective stream has it last */
} tilemlp_purpose;

/* A whole weight or gradient under fsdp. It is kept for the next one of its size. */
typedef struct tilemlp_buffer {
  struct tilemlp_buffer *next;
  void *data;
  int64_t bytes;
  tilemlp_purpose purpose;
  tilemlp_scaling scaling; /* of the codes that it holds, or was widened from */
  bool taken;
  void *done; /* event: the gather of its codes, or its reduction */

  /* While its reduction may still be running. */
  int64_t emission; /* counts from 1; 0 once it is known to be over */
  int32_t group;
} tilemlp_buffer;

/* A tensor rank's part of a tensor: `runs` runs of `run` elements, `pitch` apart. */
typedef struct tilemlp_slice {
  int64_t start, run, pitch, runs;
  bool split; /* otherwise every tensor rank has all of it */
} tilemlp_slice;

/* How fsdp gathers a parameter. Zeroed, it goes as it is. */
typedef struct tilemlp_travel {
  tilemlp_scaling scaling; /* forward's */

  /* Only with blocks. */
  int64_t cols;         /* of the slice */
  bool turns;           /* backward may gather it along the other axis */
  bool projects;        /* G or U come from it, so it cannot turn if they are recomputed */
  bool spec_recomputes; /* which they may be under its spec's `keep` */
} tilemlp_travel;

typedef struct tilemlp_parameter {
  char name[TILEMLP_NAME_BYTES];
  const void *values;
  tilemlp_shape shape;
  tilemlp_dtype dtype, grad_dtype;
  tilemlp_slice slice;
  tilemlp_travel travel;
  bool of_mlp; /* otherwise a trainer has added it */
  int32_t group;

  int64_t count, shard_count; /* elements of the slice, and of a padded shard of it */
  void *weights, *grad;       /* the shard's */
  tilemlp_buffer *codes, *gathered, *sum;

  int32_t uses[TILEMLP_BACKWARD + 1]; /* running, by pass */
  bool summing;                       /* the accumulator holds terms that have not left */
  bool delivered;                     /* `grad` holds a reduction of this step */
} tilemlp_parameter;

typedef struct tilemlp_group {
  int32_t label, running;
  bool gathered;
  bool replayed; /* that was its latest use */
  void *arrived; /* event: those of its parameters that travel as they are */
} tilemlp_group;

/* A plan lives for as long as a cache or a micro-batch holds it. */
typedef struct tilemlp_shared_plan {
  tilemlp_plan *plan;
  tilemlp_plan_options options;
  tilemlp_plan_info info;
  int32_t holders;
} tilemlp_shared_plan;

/* MLPs of one spec that want the same gradients share a context and plans. */
typedef struct tilemlp_kind {
  tilemlp_bundle bundle;
  tilemlp_context *context;
  tilemlp_context_info info;
  tilemlp_layer_facts facts;
  bool frozen[TILEMLP_MAX_PARAMS], no_dx;
  tilemlp_shared_plan *proposed, *agreed;
} tilemlp_kind;

typedef struct tilemlp_mlp {
  char name[TILEMLP_NAME_BYTES];
  int32_t kind;
  int32_t parameters[TILEMLP_MAX_PARAMS]; /* -1 where it has none */
} tilemlp_mlp;

/* What ranks must have in common. */
typedef enum tilemlp_topic {
  TILEMLP_TOPIC_CONFIG,
  TILEMLP_TOPIC_SPECS,
  TILEMLP_TOPIC_TIES,
  TILEMLP_TOPIC_PARAMETERS,
  TILEMLP_TOPIC_GATHER,
  TILEMLP_TOPIC_CALLS, /* since the last meeting */
  TILEMLP_TOPICS
} tilemlp_topic;

/* What a rank asks of the tensor axis's tiles. */
typedef struct tilemlp_demand {
  int64_t tokens, most_rows, least_tiles;
} tilemlp_demand;

typedef struct tilemlp_report {
  uint64_t magic, hashes[TILEMLP_TOPICS];
  tilemlp_demand demand;
  tilemlp_status failure;
} tilemlp_report;

struct tilemlp_ranks {
  tilemlp_ranks_config config; /* defaults filled in; fsdp only if there are ranks to shard over */
  const tilemlp_device_operations *device;
  int32_t rank, count; /* over both axes; the tensor axis is the inner one */
  void *own_stream, *fence;

  tilemlp_status failure; /* the first since the last meeting */
  tilemlp_status broken;  /* the first that no meeting can follow */
  uint64_t hashes[TILEMLP_TOPICS];
  tilemlp_report *reports, *device_reports;

  tilemlp_parameter *parameters;
  tilemlp_group *groups;
  tilemlp_kind *kinds;
  tilemlp_mlp *mlps;
  int32_t parameter_count, group_count, kind_count, mlp_count;
  bool started;

  tilemlp_buffer *buffers;
  int64_t emissions;
  uint32_t *maxima; /* on the device: by rank of the data axis, then by parameter */
  bool maxima_known;
  char *exchange;
  int64_t exchange_bytes;
  void *tile_arrived[2]; /* events */

  /* The groups in the order of the last forward pass, and how far this one has come. */
  int32_t *route;
  int32_t route_length, route_position;

  const tilemlp_batch *in_backward;
  int64_t abandoned_steps;
};

struct tilemlp_batch {
  tilemlp_ranks *ranks;
  tilemlp_batch_options options;
  int64_t abandoned_steps; /* as it was at the start */
  int64_t tiles, rows;     /* of the tensor axis; rows are per rank */

  /* The parameters of the forward uses whose backward has not come, oldest first. */
  int32_t *awaited;
  int32_t awaited_count;
  bool replays; /* it has had a replay */

  tilemlp_shared_plan *plans[]; /* by kind; NULL where planning failed */
};

static inline bool tilemlp_has_failed(const tilemlp_ranks *ranks) {
  return ranks->failure.code != TILEMLP_OK;
}

static inline bool tilemlp_is_split(const tilemlp_ranks *ranks) {
  return ranks->config.tensor.ranks > 1;
}

static inline tilemlp_dtype tilemlp_grad_dtype(const tilemlp_ranks *ranks, tilemlp_dtype weights) {
  return ranks->config.grads_in_weights_type ? weights : TILEMLP_FP32;
}

/* ---- ranks.c ---- */

/* Checks the number of a parameter or an MLP. */
tilemlp_status tilemlp_check_number(const char *name, int32_t number, int32_t count);

/* Keeps a failure for the next meeting, and returns it. */
tilemlp_status tilemlp_note(tilemlp_ranks *ranks, tilemlp_status status);

/* Likewise for one after which this rank cannot take part in collectives. */
tilemlp_status tilemlp_note_fatal(tilemlp_ranks *ranks, tilemlp_status status);

void tilemlp_mix(tilemlp_ranks *ranks, tilemlp_topic topic, uint64_t value);

/* Makes room in a list that grows one item at a time. NULL if it cannot, which is fatal. */
void *tilemlp_grow(tilemlp_ranks *ranks, void *list, int32_t count, size_t item_bytes);

/* NULL for no bytes, or for no memory, which is fatal. */
void *tilemlp_allocate(tilemlp_ranks *ranks, int64_t bytes, const char *name);
void tilemlp_free(tilemlp_ranks *ranks, void *memory);

/* ---- streams.c: empty work is skipped ---- */

void tilemlp_check_device(tilemlp_ranks *ranks, const char *failure);
void tilemlp_copy_bytes(tilemlp_ranks *ranks, void *to, const void *from, int64_t bytes,
                        void *stream);
void tilemlp_fill(tilemlp_ranks *ranks, void *to, int byte, int64_t bytes, void *stream);
void tilemlp_convert(tilemlp_ranks *ranks, tilemlp_conversion conversion, void *stream);

/* On the model's stream. */
void tilemlp_run_coding(tilemlp_ranks *ranks, tilemlp_coder *coder, const tilemlp_coding *job);

/* Later collectives wait for the model's work so far. */
void tilemlp_collectives_follow_model(tilemlp_ranks *ranks);

/* Marks the collectives so far, and makes the model's later work wait for a mark. */
void tilemlp_mark_collectives(tilemlp_ranks *ranks, void **event);
void tilemlp_model_follows(tilemlp_ranks *ranks, void *event);

/* Does nothing on an axis of one rank, so there it has to be in place. */
void tilemlp_communicate(tilemlp_ranks *ranks, const tilemlp_communicator *axis,
                         tilemlp_collective collective);

/* The host waits for a stream, until the timeout. */
void tilemlp_drain(tilemlp_ranks *ranks, void *stream);

/* ---- meeting.c ---- */

/* Hears from every rank, and clears this one's failure. `demand` becomes its tensor axis's. */
tilemlp_status tilemlp_meet(tilemlp_ranks *ranks, tilemlp_demand *demand);

/* ---- registry.c ---- */

/* A record that is not yet checked, and not split over the tensor axis. */
tilemlp_parameter tilemlp_draft(const tilemlp_ranks *ranks,
                                const tilemlp_parameter_options *options);

/* Adds all of the drafts to a label's group, or none of them, and gives their numbers. */
tilemlp_status tilemlp_register(tilemlp_ranks *ranks, const tilemlp_parameter *drafts, int count,
                                int32_t label, int32_t *numbers);

/* ---- buffers.c ---- */

tilemlp_buffer *tilemlp_take_buffer(tilemlp_ranks *ranks, const tilemlp_parameter *parameter,
                                    tilemlp_purpose purpose);

/* ---- gather.c ---- */

/* Makes a group's weights ready for the model's stream, and starts on the next group's. */
void tilemlp_enter_group(tilemlp_batch *batch, int32_t group, tilemlp_pass pass);
void tilemlp_release_groups(tilemlp_ranks *ranks);

/* ---- quantized.c ---- */

tilemlp_travel tilemlp_choose_travel(const tilemlp_kind *kind, int param, tilemlp_gather format,
                                     bool no_dx);

/* For a weight that another MLP uses too. */
void tilemlp_share_travel(tilemlp_travel *first, const tilemlp_travel *other);

/* Backward's orientations follow from `keep`, so ranks must not differ in them. */
void tilemlp_hash_orientations(tilemlp_ranks *ranks, const tilemlp_batch_options *options);

int64_t tilemlp_message_bytes(const tilemlp_parameter *one);

/* Starts the gather that a pass needs, and ends it. Neither repeats what has been done. */
void tilemlp_gather_codes(const tilemlp_batch *batch, tilemlp_parameter *one, tilemlp_pass pass);
void tilemlp_widen_codes(const tilemlp_batch *batch, tilemlp_parameter *one, tilemlp_pass pass);

void tilemlp_drop_codes(tilemlp_ranks *ranks, tilemlp_parameter *one);

/* ---- uses.c ---- */

typedef struct tilemlp_use {
  void *weights, *grad;
  bool add; /* `grad` holds earlier terms */
} tilemlp_use;

tilemlp_use tilemlp_begin_use(tilemlp_batch *batch, int32_t parameter, tilemlp_pass pass);
void tilemlp_end_use(tilemlp_batch *batch, int32_t parameter, tilemlp_pass pass);

/* Notes a failure under the MLP's name. */
void tilemlp_blame(tilemlp_ranks *ranks, const tilemlp_mlp *mlp, tilemlp_status status);

/* ---- gradients.c ---- */

void tilemlp_open_gradient(tilemlp_ranks *ranks, tilemlp_parameter *parameter, tilemlp_use *use);

/* Sends the accumulator, unless it is empty or waits for a later micro-batch. */
void tilemlp_emit(const tilemlp_batch *batch, tilemlp_parameter *parameter);

/* Sends what is due at the end of a backward pass. */
void tilemlp_flush_gradients(const tilemlp_batch *batch);

/* The next backward starts a new sum. */
void tilemlp_forget_gradients(tilemlp_ranks *ranks);

/* ---- plans.c ---- */

void tilemlp_drop_plan(tilemlp_shared_plan *shared);

void tilemlp_propose_tiles(tilemlp_ranks *ranks, const tilemlp_batch_options *options,
                           tilemlp_demand *demand);

/* Even under one policy: the rows that a budget affords depend on the width of a rank's slice. */
bool tilemlp_demands_may_differ(const tilemlp_ranks *ranks, const tilemlp_batch_options *options);

void tilemlp_adopt_tiles(tilemlp_batch *batch, tilemlp_demand demand);

/* ---- tensor.c ---- */

/* The tokens that one product sees when each rank brings `rows`. */
int64_t tilemlp_tile_tokens(const tilemlp_ranks *ranks, int64_t rows);

/* Enough for any of the MLPs. */
int64_t tilemlp_exchange_bytes(const tilemlp_ranks *ranks, int64_t rows);

void tilemlp_run_split(tilemlp_batch *batch, const tilemlp_mlp *mlp, const tilemlp_args *args,
                       bool backward);

#endif
