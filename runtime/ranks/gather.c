/* fsdp's weights: which groups are whole, and which comes next.
 *
 * A group is released only when another is entered and none of its own uses is running. Everything
 * here follows from the order of the calls, so all ranks gather alike. */
#include "internal.h"

enum { NO_GROUP = -1, NAN_BYTE = 0xff };

/* Following the model orders this after the optimizer, and after the buffers' last readers. */
static void gather_unscaled(tilemlp_ranks *ranks, int32_t group) {
  tilemlp_collectives_follow_model(ranks);
  for (int32_t i = 0; i < ranks->parameter_count; i++) {
    tilemlp_parameter *one = &ranks->parameters[i];
    if (one->group != group || one->travel.scaling) continue;
    one->gathered = tilemlp_take_buffer(ranks, one, TILEMLP_FOR_WEIGHTS);
    if (!one->gathered) continue;
    tilemlp_communicate(
        ranks, &ranks->config.data,
        (tilemlp_collective){.kind = TILEMLP_ALL_GATHER,
                             .send = one->weights,
                             .receive = one->gathered->data,
                             .count = one->shard_count * tilemlp_dtype_bytes(one->dtype)});
  }
  tilemlp_mark_collectives(ranks, &ranks->groups[group].arrived);
  ranks->groups[group].gathered = true;
}

/* A group that is there already may hold a weight in the other pass's orientation. */
static void gather(const tilemlp_batch *batch, int32_t group, tilemlp_pass pass) {
  tilemlp_ranks *ranks = batch->ranks;
  if (group == NO_GROUP) return;
  if (!ranks->groups[group].gathered) gather_unscaled(ranks, group);
  for (int32_t i = 0; i < ranks->parameter_count; i++) {
    tilemlp_parameter *one = &ranks->parameters[i];
    if (one->group == group && one->travel.scaling) tilemlp_gather_codes(batch, one, pass);
  }
}

static void widen(const tilemlp_batch *batch, int32_t group, tilemlp_pass pass) {
  for (int32_t i = 0; i < batch->ranks->parameter_count; i++) {
    tilemlp_parameter *one = &batch->ranks->parameters[i];
    if (one->group == group && one->travel.scaling) tilemlp_widen_codes(batch, one, pass);
  }
}

static void release(tilemlp_ranks *ranks, int32_t group) {
  if (ranks->config.poison) tilemlp_model_follows(ranks, ranks->groups[group].arrived);
  for (int32_t i = 0; i < ranks->parameter_count; i++) {
    tilemlp_parameter *one = &ranks->parameters[i];
    if (one->group != group) continue;
    tilemlp_drop_codes(ranks, one);
    if (!one->gathered) continue;
    if (ranks->config.poison) {
      tilemlp_fill(ranks, one->gathered->data, NAN_BYTE, one->gathered->bytes,
                   ranks->config.stream);
    }
    one->gathered->taken = false;
    one->gathered = NULL;
  }
  ranks->groups[group].gathered = false;
}

void tilemlp_release_groups(tilemlp_ranks *ranks) {
  for (int32_t group = 0; group < ranks->group_count; group++) {
    if (ranks->groups[group].gathered) release(ranks, group);
  }
  ranks->maxima_known = false;
}

/* Forward is expected to repeat the last forward pass. Off that route, groups are expected in the
 * order in which they were added. */
static int32_t predict_forward(tilemlp_ranks *ranks, int32_t group) {
  const int32_t at = ranks->route_position;
  if (at > 0 && ranks->route[at - 1] == group) {
    return at < ranks->route_length ? ranks->route[at] : NO_GROUP;
  }
  if (at < ranks->route_length && ranks->route[at] == group) {
    ranks->route_position++;
    return at + 1 < ranks->route_length ? ranks->route[at + 1] : NO_GROUP;
  }
  int32_t *route = tilemlp_grow(ranks, ranks->route, at + 1, sizeof *route);
  if (!route) return NO_GROUP;
  ranks->route = route;
  route[at] = group;
  route[at + 1] = group + 1 < ranks->group_count ? group + 1 : NO_GROUP;
  ranks->route_position = at + 1;
  ranks->route_length = at + 2;
  return route[at + 1];
}

/* The group of the latest use that awaits its backward, among `group`'s uses or among the others.
 */
static int32_t latest_awaited(const tilemlp_batch *batch, int32_t group, bool among_others) {
  for (int32_t i = batch->awaited_count - 1; i >= 0; i--) {
    const int32_t found = batch->ranks->parameters[batch->awaited[i]].group;
    if ((found != group) == among_others) return found;
  }
  return NO_GROUP;
}

static bool is_kept(const tilemlp_batch *batch, int32_t group, tilemlp_pass pass) {
  if (batch->ranks->groups[group].running) return true;
  return batch->ranks->config.keep_gathered &&
         (pass != TILEMLP_BACKWARD || latest_awaited(batch, group, false) != NO_GROUP);
}

/* Once a micro-batch has replayed a group, the others are expected to begin with a replay too. */
static tilemlp_pass predict_pass(const tilemlp_batch *batch, int32_t group, tilemlp_pass now) {
  if (now == TILEMLP_FORWARD || group == NO_GROUP) return now;
  return batch->replays && !batch->ranks->groups[group].replayed ? TILEMLP_REPLAY
                                                                 : TILEMLP_BACKWARD;
}

void tilemlp_enter_group(tilemlp_batch *batch, int32_t group, tilemlp_pass pass) {
  tilemlp_ranks *ranks = batch->ranks;
  const int32_t next =
      pass == TILEMLP_FORWARD ? predict_forward(ranks, group) : latest_awaited(batch, group, true);
  for (int32_t other = 0; other < ranks->group_count; other++) {
    if (other == group || other == next || !ranks->groups[other].gathered) continue;
    if (!is_kept(batch, other, pass)) release(ranks, other);
  }
  ranks->groups[group].replayed = pass == TILEMLP_REPLAY;
  batch->replays |= pass == TILEMLP_REPLAY;

  gather(batch, group, pass);
  if (pass == TILEMLP_REPLAY && latest_awaited(batch, NO_GROUP, true) == group) {
    /* Its own backward comes next, so the weights that turn go ahead of the next group. */
    widen(batch, group, pass);
    gather(batch, group, TILEMLP_BACKWARD);
  }
  gather(batch, next, predict_pass(batch, next, pass));
  widen(batch, group, pass);
  tilemlp_model_follows(ranks, ranks->groups[group].arrived);
}
