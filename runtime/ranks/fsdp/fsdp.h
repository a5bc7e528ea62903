/* Sharding over the data axis: makes a parameter whole while it is used, and lends a buffer for its
 * whole gradient. Parameters are known by their numbers, in the order of adding. */
#ifndef TILEMLP_RANKS_FSDP_H
#define TILEMLP_RANKS_FSDP_H

#include "ranks/fsdp/format.h"
#include "ranks/fsdp/routes.h"

typedef struct tilemlp_fsdp tilemlp_fsdp;
typedef struct tilemlp_codec tilemlp_codec;

/* This rank's shard of a parameter. */
typedef struct tilemlp_sharded {
  char name[TILEMLP_NAME_BYTES];
  void *weights;
  tilemlp_dtype dtype;
  int64_t count, shard_count; /* elements of all shards without padding, and of one with it */
  int32_t group;              /* a group that is there, or the next number */
  tilemlp_gather_format format;
  const tilemlp_codec *codec; /* NULL unless the format has scales */
} tilemlp_sharded;

tilemlp_fsdp *tilemlp_fsdp_create(tilemlp_transport *transport);
void tilemlp_fsdp_destroy(tilemlp_fsdp *fsdp);

/* The elements of a padded shard. */
int64_t tilemlp_fsdp_shard_count(const tilemlp_fsdp *fsdp, int64_t count,
                                 const tilemlp_gather_format *format);
void tilemlp_fsdp_add(tilemlp_fsdp *fsdp, const tilemlp_sharded *shard);

/* Another MLP uses the parameter too, and would gather it in `format`. */
void tilemlp_fsdp_share(tilemlp_fsdp *fsdp, int32_t parameter, const tilemlp_gather_format *format);

/* Of all buffers for whole weights and gradients. */
int64_t tilemlp_fsdp_bytes(const tilemlp_fsdp *fsdp);

/* A hash of the formats that backward gathers in. They follow from `keep`, which a rank chooses. */
uint64_t tilemlp_fsdp_backward_formats(const tilemlp_fsdp *fsdp, int64_t keep);

void tilemlp_fsdp_begin_batch(tilemlp_fsdp *fsdp);

/* Returns the whole weight, ready for the model's stream, and starts on the next group. */
void *tilemlp_fsdp_begin_use(tilemlp_fsdp *fsdp, tilemlp_trail *trail, int32_t parameter,
                             tilemlp_pass pass, int64_t keep);
void tilemlp_fsdp_end_use(tilemlp_fsdp *fsdp, int32_t parameter, tilemlp_pass pass);

/* Releases every whole weight, since the optimizer is about to make them stale. */
void tilemlp_fsdp_release_weights(tilemlp_fsdp *fsdp);

/* The buffer in which a parameter's whole gradient adds up. It is the same one until it is closed,
 * and `is_reducing` says that the collectives queued so far are still using it. */
void *tilemlp_fsdp_open_sum(tilemlp_fsdp *fsdp, int32_t parameter, int64_t bytes_per_element);
void tilemlp_fsdp_close_sum(tilemlp_fsdp *fsdp, int32_t parameter, bool is_reducing);

/* Both streams are known to be idle. */
void tilemlp_fsdp_end_batch(tilemlp_fsdp *fsdp);

#endif
