/* A micro-batch, from agreement to finish. */
#include "ranks/core/copies.h"
#include "ranks/core/gradients.h"
#include "ranks/core/state.h"
#include "ranks/integers.h"
#include "ranks/status.h"
#include "ranks/transport/streams.h"

#include <inttypes.h>
#include <stdlib.h>

enum { CALL_AGREE = -8, CALL_FINISH = -9 }; /* uses are hashed as numbers from 0 up */

static void abandon_step(tilemlp_ranks *ranks) {
  tilemlp_forget_gradients(ranks);
  ranks->abandoned_steps++;
}

/* NULL for no memory. */
static tilemlp_batch *new_batch(tilemlp_ranks *ranks) {
  const size_t plan_bytes = (size_t)ranks->kinds.count * sizeof(tilemlp_shared_plan *);
  tilemlp_batch *batch =
      calloc(1, sizeof *batch + plan_bytes + ((size_t)ranks->parameter_count * sizeof(int32_t)));
  if (!batch) return NULL;
  batch->ranks = ranks;
  batch->awaited = (int32_t *)(batch->plans + ranks->kinds.count);
  return batch;
}

static void free_batch(tilemlp_batch *batch) {
  for (int32_t i = 0; i < batch->ranks->kinds.count; i++) tilemlp_drop_plan(batch->plans[i]);
  tilemlp_free_trail(&batch->trail);
  free(batch);
}

/* ---- Agreeing ---- */

static tilemlp_status check_tokens(const tilemlp_batch_options *options) {
  const int64_t most = options->most_tokens ? options->most_tokens : INT64_C(1) << 36;
  if (options->tokens >= 0 && options->tokens <= most) return tilemlp_ok();
  return tilemlp_error(TILEMLP_BAD_ARGUMENT, "tokens is %" PRId64 ", but must be 0 to %s%" PRId64,
                       options->tokens, options->most_tokens ? "most_tokens, " : "", most);
}

/* Without a tensor axis no collective depends on tiles, so each rank plans for itself. Returns
 * whether ranks with the same options may differ in their demands. */
static bool propose_tiles(tilemlp_ranks *ranks, const tilemlp_batch_options *options,
                          tilemlp_demand *demand) {
  tilemlp_transport *transport = &ranks->transport;
  if (tilemlp_note(transport, check_tokens(options)).code == TILEMLP_OK)
    demand->tokens = options->tokens;
  if (ranks->exchange) return ranks->splitter->propose(ranks->exchange, options, demand);
  for (int32_t i = 0; i < ranks->kinds.count; i++) {
    tilemlp_kind *kind = &ranks->kinds.list[i];
    tilemlp_note(transport,
                 tilemlp_update_plan(kind, &kind->agreed,
                                     tilemlp_options_for(kind, &transport->config, options)));
  }
  return false;
}

static tilemlp_status hold_meeting(tilemlp_ranks *ranks, tilemlp_demand *demand) {
  TILEMLP_TRY(tilemlp_meet(&ranks->meeting, demand));
  return tilemlp_compare_copies(ranks);
}

/* Proposes tiles, and unless the caller vouches for them, hears what the others can afford. */
static tilemlp_status negotiate(tilemlp_ranks *ranks, const tilemlp_batch_options *options,
                                tilemlp_demand *demand) {
  tilemlp_meeting *meeting = &ranks->meeting;
  tilemlp_mention(meeting, TILEMLP_TOPIC_CALLS, (uint64_t)CALL_AGREE);
  tilemlp_mention(meeting, TILEMLP_TOPIC_CALLS, (options->accumulate * 2U) + options->evaluation);
  if (ranks->fsdp && !options->evaluation) {
    tilemlp_mention(meeting, TILEMLP_TOPIC_CALLS,
                    tilemlp_fsdp_backward_formats(ranks->fsdp, options->keep));
  }
  tilemlp_present_copies(ranks);
  const bool may_differ = propose_tiles(ranks, options, demand);

  /* A rank whose buffer was refused lacks a parameter, and the trainer's own collectives for it
   * would wait with no timeout. */
  const tilemlp_ranks_config *config = &ranks->transport.config;
  const bool must_hear = !ranks->started && (config->borrow || config->emit);
  if (options->most_tokens <= 0 || may_differ || must_hear) return hold_meeting(ranks, demand);
  demand->tokens = options->most_tokens;
  return ranks->transport.broken;
}

static void start_batch(tilemlp_batch *batch, const tilemlp_batch_options *options,
                        tilemlp_demand demand) {
  tilemlp_ranks *ranks = batch->ranks;
  batch->options = *options;
  batch->abandoned_steps = ranks->abandoned_steps;
  if (ranks->exchange) batch->tiles = ranks->splitter->adopt(ranks->exchange, options, demand);
  for (int32_t i = 0; i < ranks->kinds.count && !tilemlp_has_failed(&ranks->transport); i++) {
    batch->plans[i] = ranks->kinds.list[i].agreed;
    batch->plans[i]->holders++;
  }
  if (ranks->fsdp) tilemlp_fsdp_begin_batch(ranks->fsdp);
  ranks->started = true;
}

tilemlp_status tilemlp_ranks_agree(tilemlp_ranks *ranks, const tilemlp_batch_options *options,
                                   tilemlp_batch **batch) {
  if (!ranks) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "ranks is null");
  if (batch) *batch = NULL;
  tilemlp_batch *made = new_batch(ranks);
  tilemlp_status status = tilemlp_check_size(options, sizeof *options, "options");
  if (!batch) status = tilemlp_error(TILEMLP_BAD_ARGUMENT, "the batch pointer is null");
  if (!made) status = tilemlp_error(TILEMLP_OUT_OF_MEMORY, "no host memory for a micro-batch");

  /* Without these there can be no batch, but the others still have to hear of it. */
  tilemlp_demand demand = {0, INT64_MAX, 1};
  const bool usable =
      tilemlp_note(&ranks->transport, status).code == TILEMLP_OK && options && batch && made;
  status = usable ? negotiate(ranks, options, &demand) : tilemlp_meet(&ranks->meeting, &demand);
  if (!usable || status.code != TILEMLP_OK) {
    free(made);
    abandon_step(ranks);
    return status;
  }
  start_batch(made, options, demand);
  *batch = made;
  return tilemlp_ok();
}

tilemlp_status tilemlp_batch_describe(const tilemlp_batch *batch, tilemlp_batch_info *info) {
  if (!batch) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "batch is null");
  TILEMLP_TRY(tilemlp_check_size(info, sizeof *info, "info"));
  const bool split = batch->ranks->exchange != NULL;
  *info = (tilemlp_batch_info){
      .size = sizeof *info, .tiles = batch->tiles.count, .rows = batch->tiles.rows};
  for (int32_t kind = batch->ranks->kinds.count - 1; kind >= 0; kind--) {
    if (!batch->plans[kind]) continue;
    const tilemlp_plan_info *plan = &batch->plans[kind]->info;
    info->workspace_bytes = tilemlp_max(info->workspace_bytes, plan->workspace_bytes);
    info->saved_bytes =
        tilemlp_max(info->saved_bytes, plan->saved_bytes * (split ? batch->tiles.count : 1));
    info->path = plan->path;
    if (split) continue;
    info->tiles = plan->tiles;
    info->rows = plan->rows;
  }
  return tilemlp_ok();
}

/* ---- Finishing ---- */

static void end_forgotten_uses(tilemlp_ranks *ranks) {
  for (int32_t i = 0; i < ranks->parameter_count; i++) {
    tilemlp_parameter *one = &ranks->parameters[i];
    for (tilemlp_pass pass = TILEMLP_FORWARD; pass <= TILEMLP_BACKWARD; pass++) {
      for (; one->uses[pass] > 0; one->uses[pass]--) {
        tilemlp_note(&ranks->transport,
                     tilemlp_error(TILEMLP_BAD_USAGE, "%s was never released", one->name));
        if (ranks->fsdp) tilemlp_fsdp_end_use(ranks->fsdp, i, pass);
      }
    }
  }
}

/* Waits until both streams are idle on every rank. */
static tilemlp_status wait_for_all(tilemlp_ranks *ranks) {
  tilemlp_transport *transport = &ranks->transport;
  tilemlp_mention(&ranks->meeting, TILEMLP_TOPIC_CALLS, (uint64_t)CALL_FINISH);
  if (transport->count > 1) {
    tilemlp_collectives_follow_model(transport);
  } else {
    if (transport->config.emit) tilemlp_model_follows_collectives(transport);
    tilemlp_drain(transport, transport->config.stream);
  }
  const tilemlp_status verdict = hold_meeting(ranks, &(tilemlp_demand){0});
  if (ranks->fsdp) tilemlp_fsdp_end_batch(ranks->fsdp);
  return verdict;
}

tilemlp_status tilemlp_ranks_finish(tilemlp_batch *batch) {
  if (!batch) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "batch is null");
  tilemlp_ranks *ranks = batch->ranks;
  const bool stale = batch->abandoned_steps != ranks->abandoned_steps;
  const bool trains = !batch->options.evaluation && !stale;
  const bool had_backward = ranks->in_backward == batch;
  if (trains && ranks->in_backward && !had_backward) {
    tilemlp_note(&ranks->transport,
                 tilemlp_error(TILEMLP_BAD_USAGE,
                               "finish the micro-batch that is in its backward pass first"));
  }
  end_forgotten_uses(ranks);
  if (trains) tilemlp_flush_gradients(batch);
  if (ranks->fsdp) tilemlp_fsdp_release_weights(ranks->fsdp);

  tilemlp_status verdict = wait_for_all(ranks);
  if (verdict.code != TILEMLP_OK || (stale && had_backward)) abandon_step(ranks);
  if (trains && !batch->options.accumulate) tilemlp_forget_gradients(ranks);
  if (verdict.code == TILEMLP_OK && stale) {
    verdict =
        tilemlp_error(TILEMLP_BAD_USAGE, "this micro-batch belongs to a step that has failed");
  }
  if (had_backward) ranks->in_backward = NULL;
  free_batch(batch);
  return verdict;
}
