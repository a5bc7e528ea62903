/* MLPs of one spec that want the same gradients are of one kind, and share a context and plans. */
#ifndef TILEMLP_RANKS_KINDS_H
#define TILEMLP_RANKS_KINDS_H

#include "ranks/core/layer.h"
#include "ranks/transport/transport.h"

/* A plan lives for as long as a kind or a micro-batch holds it. */
typedef struct tilemlp_shared_plan {
  tilemlp_plan *plan;
  tilemlp_plan_options options;
  tilemlp_plan_info info;
  int32_t holders;
} tilemlp_shared_plan;

typedef struct tilemlp_kind {
  tilemlp_bundle bundle;
  bool frozen[TILEMLP_MAX_PARAMS], no_dx, no_routing_grad;
  tilemlp_context *context; /* for this rank's slice of the units */
  tilemlp_context_info info;
  tilemlp_layer_facts facts;
  tilemlp_shared_plan *proposed, *agreed; /* the latest ones */
  uint64_t has_run[2]; /* in forward and in backward: a bit for each power of two of tokens */
} tilemlp_kind;

typedef struct tilemlp_kinds {
  tilemlp_kind *list;
  int32_t count;
} tilemlp_kinds;

static inline tilemlp_dtype tilemlp_grad_dtype(const tilemlp_ranks_config *config,
                                               tilemlp_dtype weights) {
  return config->grads_in_weights_type ? weights : TILEMLP_FP32;
}

/* Gives a kind that has a bundle its context, for a slice of `units`, in place of any that it had.
 */
tilemlp_status tilemlp_open_kind(tilemlp_kind *kind, const tilemlp_ranks_config *config,
                                 int64_t units);
void tilemlp_close_kind(tilemlp_kind *kind);

/* For a plan over all of this rank's tokens, with the spec's defaults filled in. */
tilemlp_plan_options tilemlp_options_for(const tilemlp_kind *kind,
                                         const tilemlp_ranks_config *config,
                                         const tilemlp_batch_options *batch);

/* Leaves a plan for `options` in `*latest`, which stays as it is after a failure. */
tilemlp_status tilemlp_update_plan(const tilemlp_kind *kind, tilemlp_shared_plan **latest,
                                   tilemlp_plan_options options);
void tilemlp_drop_plan(tilemlp_shared_plan *shared);

/* Forward or backward. */
tilemlp_status tilemlp_run_layer(tilemlp_transport *transport, tilemlp_kind *kind,
                                 const tilemlp_shared_plan *shared, const tilemlp_args *args,
                                 bool backward);

#endif
