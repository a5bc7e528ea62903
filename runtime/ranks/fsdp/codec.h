/* What fsdp asks of quantize/ for a weight that is gathered as 8-bit codes. It is a table, so that
 * a trainer that gathers no such weight links none of that code. */
#ifndef TILEMLP_RANKS_CODEC_H
#define TILEMLP_RANKS_CODEC_H

#include "ranks/fsdp/buffers.h"
#include "ranks/fsdp/fsdp.h"

/* A parameter's shard, and what is whole of it at present. */
typedef struct tilemlp_weight {
  tilemlp_sharded shard;
  tilemlp_buffer *codes, *gathered, *sum;
  tilemlp_shelf *shelves[TILEMLP_PURPOSES];
  int32_t forward_uses, backward_uses; /* running */
  int32_t next_in_group;
} tilemlp_weight;

typedef struct tilemlp_weights {
  tilemlp_transport *transport;
  tilemlp_pool pool;
  tilemlp_weight *list; /* by parameter */
  int32_t count;

  /* Each shard's largest magnitude, on the device: by rank of the data axis, then by parameter. */
  uint32_t *maxima;
  bool maxima_known;
} tilemlp_weights;

static inline tilemlp_buffer *tilemlp_take_whole(tilemlp_weights *all, tilemlp_weight *one,
                                                 tilemlp_purpose purpose, int64_t bytes_per_rank) {
  return tilemlp_take_buffer(&all->pool, &one->shelves[purpose], purpose,
                             all->transport->config.data.ranks * bytes_per_rank, one->shard.name);
}

struct tilemlp_layer_facts;

struct tilemlp_codec {
  /* Loads the kernels. Returns NULL, or why it failed. */
  const char *(*open)(void);

  /* For a parameter of an MLP, whose slice on this rank has `cols` columns. */
  tilemlp_gather_format (*choose)(tilemlp_gather gather, const struct tilemlp_layer_facts *layer,
                                  int param, int64_t cols, bool no_dx);

  /* Narrows `first` to what another MLP that uses the weight can share. */
  void (*share)(tilemlp_gather_format *first, const tilemlp_gather_format *other);

  tilemlp_scaling (*scaling_in)(const tilemlp_gather_format *format, tilemlp_pass pass,
                                int64_t keep);

  /* Start the gather that a pass needs, and end it. Neither repeats what has been done. */
  void (*gather)(tilemlp_weights *all, tilemlp_weight *one, tilemlp_pass pass, int64_t keep);
  void (*widen)(tilemlp_weights *all, tilemlp_weight *one, tilemlp_pass pass, int64_t keep);

  /* Gives up codes that were never widened. */
  void (*drop)(tilemlp_weights *all, tilemlp_weight *one);
};

#endif
