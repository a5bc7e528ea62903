#include "ranks/core/kinds.h"

#include "ranks/status.h"
#include "ranks/transport/streams.h"

#include <stdlib.h>

void tilemlp_drop_plan(tilemlp_shared_plan *shared) {
  if (!shared || --shared->holders > 0) return;
  tilemlp_plan_destroy(shared->plan);
  free(shared);
}

void tilemlp_close_kind(tilemlp_kind *kind) {
  tilemlp_drop_plan(kind->proposed);
  tilemlp_drop_plan(kind->agreed);
  tilemlp_destroy(kind->context);
  kind->proposed = kind->agreed = NULL;
  kind->context = NULL;
}

tilemlp_status tilemlp_open_kind(tilemlp_kind *kind, const tilemlp_ranks_config *config,
                                 int64_t units) {
  tilemlp_close_kind(kind);
  tilemlp_config layer = kind->bundle.config(units);
  layer.multiprocessors = config->multiprocessors;
  layer.tf32 = config->tf32;
  TILEMLP_TRY(kind->bundle.create(&layer, &kind->context));
  kind->facts = tilemlp_layer_facts_of(kind->context);
  kind->info = TILEMLP_INIT(tilemlp_context_info);
  return tilemlp_context_describe(kind->context, &kind->info);
}

tilemlp_plan_options tilemlp_options_for(const tilemlp_kind *kind,
                                         const tilemlp_ranks_config *config,
                                         const tilemlp_batch_options *batch) {
  const bool tile_from_spec = batch->tile.kind == TILEMLP_TILE_SPEC && batch->tile.value == 0;
  tilemlp_plan_options options = TILEMLP_INIT(tilemlp_plan_options);
  options.tokens = batch->tokens;
  options.tile = tile_from_spec ? kind->facts.tile : batch->tile;
  options.keep = batch->keep == TILEMLP_KEEP_SPEC ? kind->facts.keep : batch->keep;
  options.path = batch->path;
  if (batch->evaluation) return options;
  options.dx = kind->no_dx ? TILEMLP_NONE : kind->info.dtype;
  if (kind->facts.routed && !kind->no_routing_grad) options.routing_grad = TILEMLP_FP32;
  options.lasting_carry = config->lasting_carry;
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    const tilemlp_dtype dtype = kind->facts.params[i].dtype;
    if (dtype == TILEMLP_NONE || kind->frozen[i]) continue;
    options.grads[i] = tilemlp_grad_dtype(config, dtype);
  }
  return options;
}

static bool same_options(const tilemlp_plan_options *a, const tilemlp_plan_options *b) {
  return a->tokens == b->tokens && a->tile.kind == b->tile.kind && a->tile.value == b->tile.value &&
         a->keep == b->keep && a->path == b->path && a->dx == b->dx &&
         a->routing_grad == b->routing_grad && memcmp(a->grads, b->grads, sizeof a->grads) == 0;
}

/* The GPU is idle while a step is planned, and most steps are like the last. */
tilemlp_status tilemlp_update_plan(const tilemlp_kind *kind, tilemlp_shared_plan **latest,
                                   tilemlp_plan_options options) {
  if (*latest && same_options(&(*latest)->options, &options)) return tilemlp_ok();
  tilemlp_shared_plan *made = malloc(sizeof *made);
  if (!made) return tilemlp_error(TILEMLP_OUT_OF_MEMORY, "no host memory for a plan");
  *made = (tilemlp_shared_plan){NULL, options, TILEMLP_INIT(tilemlp_plan_info), 1};
  tilemlp_status status = tilemlp_plan_create(kind->context, &options, &made->plan);
  if (status.code == TILEMLP_OK) status = tilemlp_plan_describe(made->plan, &made->info);
  tilemlp_drop_plan(status.code == TILEMLP_OK ? *latest : made);
  if (status.code == TILEMLP_OK) *latest = made;
  return status;
}

/* CUDA loads a kernel at its first launch, and the host then waits for running kernels with no
 * timeout. cuBLAS chooses its kernels by size, so they cannot be loaded in advance. A call that may
 * be the first of its size therefore waits for the collectives here, where the timeout holds. */
tilemlp_status tilemlp_run_layer(tilemlp_transport *transport, tilemlp_kind *kind,
                                 const tilemlp_shared_plan *shared, const tilemlp_args *args,
                                 bool backward) {
  uint64_t size = 1;
  while (size <= (uint64_t)shared->options.tokens) size *= 2;
  if (transport->count > 1 && !(kind->has_run[backward] & size)) {
    tilemlp_drain(transport, transport->config.collective_stream);
    TILEMLP_TRY(transport->broken);
    kind->has_run[backward] |= size;
  }

  /* On the library path experts wait for the model's stream, also with no timeout. */
  if (transport->count > 1 && kind->facts.routed && shared->info.path == TILEMLP_PATH_LIBRARY) {
    tilemlp_drain(transport, transport->config.stream);
    TILEMLP_TRY(transport->broken);
  }
  return (backward ? tilemlp_backward : tilemlp_forward)(shared->plan, args);
}
