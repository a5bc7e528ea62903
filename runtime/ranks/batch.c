/* A micro-batch, from agreement to finish. */
#include "internal.h"

#include <stdlib.h>

enum { CALL_AGREE = -8, CALL_FINISH = -9 }; /* uses are hashed as numbers from 0 up */

static void abandon_step(tilemlp_ranks *ranks) {
  tilemlp_forget_gradients(ranks);
  ranks->abandoned_steps++;
}

/* Proposes tiles, and unless the caller vouches for them, hears what the others can afford. */
static tilemlp_status negotiate(tilemlp_ranks *ranks, const tilemlp_batch_options *options,
                                tilemlp_demand *demand) {
  tilemlp_mix(ranks, TILEMLP_TOPIC_CALLS, (uint64_t)CALL_AGREE);
  tilemlp_mix(ranks, TILEMLP_TOPIC_CALLS, (options->accumulate * 2U) + options->evaluation);
  tilemlp_hash_orientations(ranks, options);
  tilemlp_propose_tiles(ranks, options, demand);
  if (options->most_tokens <= 0 || tilemlp_demands_may_differ(ranks, options)) {
    return tilemlp_meet(ranks, demand);
  }
  demand->tokens = options->most_tokens;
  return ranks->broken;
}

tilemlp_status tilemlp_ranks_agree(tilemlp_ranks *ranks, const tilemlp_batch_options *options,
                                   tilemlp_batch **batch) {
  if (!ranks) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "ranks is null");
  if (batch) *batch = NULL;
  tilemlp_batch *made = calloc(1, sizeof *made + ((size_t)ranks->kind_count * sizeof *made->plans));
  tilemlp_status status = tilemlp_check_size(options, sizeof *options, "options");
  if (!batch) status = tilemlp_error(TILEMLP_BAD_ARGUMENT, "the batch pointer is null");
  if (!made) status = tilemlp_error(TILEMLP_OUT_OF_MEMORY, "no host memory for a micro-batch");

  /* Without these there can be no batch, but the others still have to hear of it. */
  tilemlp_demand demand = {0, INT64_MAX, 1};
  const bool usable = tilemlp_note(ranks, status).code == TILEMLP_OK && batch && made;
  status = usable ? negotiate(ranks, options, &demand) : tilemlp_meet(ranks, &demand);
  if (!usable || status.code != TILEMLP_OK) {
    free(made);
    abandon_step(ranks);
    return status;
  }
  made->ranks = ranks;
  made->options = *options;
  made->abandoned_steps = ranks->abandoned_steps;
  tilemlp_adopt_tiles(made, demand);
  ranks->started = true;
  ranks->route_position = 0;
  *batch = made;
  return tilemlp_ok();
}

tilemlp_status tilemlp_batch_describe(const tilemlp_batch *batch, tilemlp_batch_info *info) {
  if (!batch) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "batch is null");
  TILEMLP_TRY(tilemlp_check_size(info, sizeof *info, "info"));
  const bool split = tilemlp_is_split(batch->ranks);
  *info = (tilemlp_batch_info){.size = sizeof *info, .tiles = batch->tiles, .rows = batch->rows};
  for (int32_t kind = batch->ranks->kind_count - 1; kind >= 0; kind--) {
    if (!batch->plans[kind]) continue;
    const tilemlp_plan_info plan = batch->plans[kind]->info;
    info->workspace_bytes = tilemlp_max(info->workspace_bytes, plan.workspace_bytes);
    info->saved_bytes =
        tilemlp_max(info->saved_bytes, plan.saved_bytes * (split ? batch->tiles : 1));
    info->path = plan.path;
    if (split) continue;
    info->tiles = plan.tiles;
    info->rows = plan.rows;
  }
  return tilemlp_ok();
}

static void end_forgotten_uses(tilemlp_ranks *ranks) {
  for (int32_t i = 0; i < ranks->parameter_count; i++) {
    tilemlp_parameter *one = &ranks->parameters[i];
    for (int pass = 0; pass <= TILEMLP_BACKWARD; pass++) {
      if (one->uses[pass] == 0) continue;
      tilemlp_note(ranks, tilemlp_error(TILEMLP_BAD_USAGE, "%s was never released", one->name));
      ranks->groups[one->group].running -= one->uses[pass];
      one->uses[pass] = 0;
    }
  }
}

/* Waits until both streams are idle on every rank. */
static tilemlp_status settle(tilemlp_ranks *ranks) {
  tilemlp_demand unused = {0};
  tilemlp_mix(ranks, TILEMLP_TOPIC_CALLS, (uint64_t)CALL_FINISH);
  if (ranks->count == 1) {
    tilemlp_drain(ranks, ranks->config.stream);
  } else {
    tilemlp_collectives_follow_model(ranks);
  }
  const tilemlp_status verdict = tilemlp_meet(ranks, &unused);
  for (tilemlp_buffer *one = ranks->buffers; one; one = one->next) one->emission = 0;
  return verdict;
}

tilemlp_status tilemlp_ranks_finish(tilemlp_batch *batch) {
  if (!batch) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "batch is null");
  tilemlp_ranks *ranks = batch->ranks;
  const bool stale = batch->abandoned_steps != ranks->abandoned_steps;
  const bool trains = !batch->options.evaluation && !stale;
  const bool had_backward = ranks->in_backward == batch;
  if (trains && ranks->in_backward && !had_backward) {
    tilemlp_note(ranks, tilemlp_error(TILEMLP_BAD_USAGE,
                                      "finish the micro-batch that is in its backward pass first"));
  }
  end_forgotten_uses(ranks);
  if (trains) tilemlp_flush_gradients(batch);
  tilemlp_release_groups(ranks); /* the optimizer is about to make them stale */

  tilemlp_status verdict = settle(ranks);
  if (verdict.code != TILEMLP_OK || (stale && had_backward)) abandon_step(ranks);
  if (trains && !batch->options.accumulate) tilemlp_forget_gradients(ranks);
  if (verdict.code == TILEMLP_OK && stale) {
    verdict =
        tilemlp_error(TILEMLP_BAD_USAGE, "this micro-batch belongs to a step that has failed");
  }
  if (had_backward) ranks->in_backward = NULL;
  for (int32_t i = 0; i < ranks->kind_count; i++) tilemlp_drop_plan(batch->plans[i]);
  free(batch->awaited);
  free(batch);
  return verdict;
}
