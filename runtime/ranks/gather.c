/* fsdp's weights: which groups are whole, and which comes next.
 *
 * A group is released only when another is entered and none of its own uses is running. Everything
 * here follows from the order of the calls, so all ranks gather alike. */
#include "internal.h"

enum { NO_GROUP = -1, NAN_BYTE = 0xff };

/* Following the model orders this after the optimizer, and after the buffers' last readers. */
static void gather(tilemlp_ranks *ranks, int32_t group) {
  if (group == NO_GROUP || ranks->groups[group].gathered) return;
  tilemlp_collectives_follow_model(ranks);
  for (int32_t i = 0; i < ranks->parameter_count; i++) {
    tilemlp_parameter *one = &ranks->parameters[i];
    if (one->group != group) continue;
    one->gathered = tilemlp_take_buffer(ranks, one, false);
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

static void release(tilemlp_ranks *ranks, int32_t group) {
  if (ranks->config.poison) tilemlp_model_follows(ranks, ranks->groups[group].arrived);
  for (int32_t i = 0; i < ranks->parameter_count; i++) {
    tilemlp_buffer *buffer = ranks->parameters[i].gathered;
    if (ranks->parameters[i].group != group || !buffer) continue;
    if (ranks->config.poison) {
      tilemlp_fill(ranks, buffer->data, NAN_BYTE, buffer->bytes, ranks->config.stream);
    }
    buffer->taken = false;
    ranks->parameters[i].gathered = NULL;
  }
  ranks->groups[group].gathered = false;
}

void tilemlp_release_groups(tilemlp_ranks *ranks) {
  for (int32_t group = 0; group < ranks->group_count; group++) {
    if (ranks->groups[group].gathered) release(ranks, group);
  }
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

void tilemlp_enter_group(tilemlp_batch *batch, int32_t group, tilemlp_pass pass) {
  tilemlp_ranks *ranks = batch->ranks;
  const int32_t next =
      pass == TILEMLP_FORWARD ? predict_forward(ranks, group) : latest_awaited(batch, group, true);
  for (int32_t other = 0; other < ranks->group_count; other++) {
    if (other == group || other == next || !ranks->groups[other].gathered) continue;
    if (!is_kept(batch, other, pass)) release(ranks, other);
  }
  gather(ranks, group);
  gather(ranks, next);
  tilemlp_model_follows(ranks, ranks->groups[group].arrived);
}
