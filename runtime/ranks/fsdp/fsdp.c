/* Which groups of parameters are whole, and when they are gathered and released.
 *
 * A group is released only when another is entered and none of its own uses is running. Everything
 * here follows from the order of the calls, so all ranks gather alike. A use costs the host the
 * same however many parameters the model has. */
#include "ranks/fsdp/fsdp.h"

#include "ranks/fsdp/codec.h"
#include "ranks/integers.h"
#include "ranks/transport/digest.h"
#include "ranks/transport/streams.h"

#include <stdlib.h>

enum { NO_WEIGHT = -1, NAN_BYTE = 0xff };
enum { SHARD_ALIGNMENT = 8 }; /* elements: every shard of a whole tensor starts on 16 bytes */

typedef struct weight_group {
  int32_t first, last; /* weights */
  int32_t running;     /* uses */
  bool has_codes, gathered;
  bool replayed; /* that was its latest use */
  void *arrived; /* event: those of its weights that are gathered as they are */

  /* The list of gathered groups that may have become free to release. */
  bool listed;
  int32_t next_listed;
} weight_group;

/* What a use asks for. Uses of one group often follow each other, and then ask for the same. */
typedef struct request {
  int32_t group, next;
  tilemlp_pass pass;
  bool backward_follows; /* this is a replay, and the group's backward comes next */
  int64_t keep;
} request;

struct tilemlp_fsdp {
  tilemlp_transport *transport;
  tilemlp_weights weights;
  weight_group *groups;
  int32_t group_count, first_listed;
  tilemlp_route route;
  request last;
};

/* ---- Setting up ---- */

tilemlp_fsdp *tilemlp_fsdp_create(tilemlp_transport *transport) {
  tilemlp_fsdp *fsdp = tilemlp_allocate_host(transport, sizeof *fsdp);
  if (!fsdp) return NULL;
  fsdp->transport = fsdp->weights.transport = fsdp->weights.pool.transport = transport;
  fsdp->first_listed = fsdp->last.group = TILEMLP_NO_GROUP;
  return fsdp;
}

void tilemlp_fsdp_destroy(tilemlp_fsdp *fsdp) {
  tilemlp_empty_pool(&fsdp->weights.pool);
  tilemlp_free(fsdp->transport, fsdp->weights.maxima);
  for (int32_t i = 0; i < fsdp->group_count; i++) {
    fsdp->transport->device->destroy_event(fsdp->groups[i].arrived);
  }
  free(fsdp->weights.list);
  free(fsdp->groups);
  free(fsdp->route.groups);
  free(fsdp);
}

/* A cut after a multiple of 32 rows goes through no block of either orientation. */
int64_t tilemlp_fsdp_shard_count(const tilemlp_fsdp *fsdp, int64_t count,
                                 const tilemlp_gather_format *format) {
  return tilemlp_round_up(tilemlp_ceil_div(count, fsdp->transport->config.data.ranks),
                          format->cols ? TILEMLP_BLOCK * format->cols : SHARD_ALIGNMENT);
}

void tilemlp_fsdp_add(tilemlp_fsdp *fsdp, const tilemlp_sharded *shard) {
  const int32_t number = fsdp->weights.count;
  tilemlp_weight *list = tilemlp_grow(fsdp->transport, fsdp->weights.list, number, sizeof *list);
  if (list) fsdp->weights.list = list;
  weight_group *groups =
      tilemlp_grow(fsdp->transport, fsdp->groups, fsdp->group_count, sizeof *groups);
  if (groups) fsdp->groups = groups;
  if (!list || !groups) return;

  list[fsdp->weights.count++] = (tilemlp_weight){.shard = *shard, .next_in_group = NO_WEIGHT};
  weight_group *group = &groups[shard->group];
  if (shard->group == fsdp->group_count) {
    *group = (weight_group){.first = number};
    fsdp->group_count++;
  } else {
    list[group->last].next_in_group = number;
  }
  group->last = number;
  if (shard->codec) group->has_codes = true;
}

void tilemlp_fsdp_share(tilemlp_fsdp *fsdp, int32_t parameter,
                        const tilemlp_gather_format *format) {
  tilemlp_sharded *shard = &fsdp->weights.list[parameter].shard;
  if (shard->codec) shard->codec->share(&shard->format, format);
}

int64_t tilemlp_fsdp_bytes(const tilemlp_fsdp *fsdp) { return fsdp->weights.pool.bytes; }

uint64_t tilemlp_fsdp_backward_formats(const tilemlp_fsdp *fsdp, int64_t keep) {
  uint64_t hash = 0;
  for (int32_t i = 0; i < fsdp->weights.count; i++) {
    const tilemlp_sharded *shard = &fsdp->weights.list[i].shard;
    if (!shard->codec) continue;
    hash = tilemlp_hash(hash, shard->codec->scaling_in(&shard->format, TILEMLP_BACKWARD, keep));
  }
  return hash;
}

/* ---- Gathering and releasing a group ---- */

static tilemlp_weight *weight_at(const tilemlp_fsdp *fsdp, int32_t number) {
  return number == NO_WEIGHT ? NULL : &fsdp->weights.list[number];
}

#define EACH_WEIGHT(one, fsdp, group)                                                              \
  for (tilemlp_weight * (one) = weight_at(fsdp, (fsdp)->groups[group].first); one;                 \
       (one) = weight_at(fsdp, (one)->next_in_group))

static void list_for_release(tilemlp_fsdp *fsdp, int32_t group) {
  if (fsdp->groups[group].listed) return;
  fsdp->groups[group].listed = true;
  fsdp->groups[group].next_listed = fsdp->first_listed;
  fsdp->first_listed = group;
}

/* Following the model orders this after the optimizer, and after the buffers' last readers. */
static void gather_unscaled(tilemlp_fsdp *fsdp, int32_t group) {
  tilemlp_transport *transport = fsdp->transport;
  tilemlp_collectives_follow_model(transport);
  EACH_WEIGHT(one, fsdp, group) {
    if (one->shard.codec) continue;
    const int64_t bytes = one->shard.shard_count * tilemlp_dtype_bytes(one->shard.dtype);
    one->gathered = tilemlp_take_whole(&fsdp->weights, one, TILEMLP_FOR_WEIGHTS, bytes);
    if (!one->gathered) continue;
    tilemlp_all_gather(transport, &transport->config.data, one->shard.weights, one->gathered->data,
                       bytes);
  }
  tilemlp_mark_collectives(transport, &fsdp->groups[group].arrived);
  fsdp->groups[group].gathered = true;
  list_for_release(fsdp, group);
}

/* A group that is there already may hold a weight in the other pass's orientation. */
static void gather_group(tilemlp_fsdp *fsdp, int32_t group, tilemlp_pass pass, int64_t keep) {
  if (!fsdp->groups[group].gathered) gather_unscaled(fsdp, group);
  if (!fsdp->groups[group].has_codes) return;
  EACH_WEIGHT(one, fsdp, group) {
    if (one->shard.codec) one->shard.codec->gather(&fsdp->weights, one, pass, keep);
  }
}

static void widen_group(tilemlp_fsdp *fsdp, int32_t group, tilemlp_pass pass, int64_t keep) {
  if (!fsdp->groups[group].has_codes) return;
  EACH_WEIGHT(one, fsdp, group) {
    if (one->shard.codec) one->shard.codec->widen(&fsdp->weights, one, pass, keep);
  }
}

static void release_group(tilemlp_fsdp *fsdp, int32_t group) {
  tilemlp_transport *transport = fsdp->transport;
  if (!fsdp->groups[group].gathered) return;
  if (transport->config.poison) tilemlp_model_follows(transport, fsdp->groups[group].arrived);
  EACH_WEIGHT(one, fsdp, group) {
    if (one->shard.codec) one->shard.codec->drop(&fsdp->weights, one);
    if (one->gathered && transport->config.poison) {
      tilemlp_fill(transport, one->gathered->data, NAN_BYTE, one->gathered->bytes,
                   transport->config.stream);
    }
    tilemlp_return_buffer(&one->gathered);
  }
  fsdp->groups[group].gathered = false;
}

void tilemlp_fsdp_release_weights(tilemlp_fsdp *fsdp) {
  for (int32_t group = 0; group < fsdp->group_count; group++) release_group(fsdp, group);
  fsdp->weights.maxima_known = false;
  fsdp->last.group = TILEMLP_NO_GROUP;
}

/* ---- Uses ---- */

/* A group that has to stay leaves the list, and joins it again when one of its uses ends. */
static void release_others(tilemlp_fsdp *fsdp, const tilemlp_trail *trail, const request *now) {
  const bool keeps = fsdp->transport->config.keep_gathered;
  if (keeps && now->pass != TILEMLP_BACKWARD) return;
  for (int32_t *place = &fsdp->first_listed; *place != TILEMLP_NO_GROUP;) {
    const int32_t other = *place;
    weight_group *group = &fsdp->groups[other];
    if (other == now->group || other == now->next) {
      place = &group->next_listed;
      continue;
    }
    *place = group->next_listed;
    group->listed = false;
    if (!group->running && !(keeps && tilemlp_is_on_trail(trail, other)))
      release_group(fsdp, other);
  }
}

/* Once a micro-batch has replayed a group, the others are expected to begin with a replay too. */
static tilemlp_pass next_pass(const tilemlp_fsdp *fsdp, const tilemlp_trail *trail,
                              const request *now) {
  if (now->pass == TILEMLP_FORWARD) return now->pass;
  return trail->has_replays && !fsdp->groups[now->next].replayed ? TILEMLP_REPLAY
                                                                 : TILEMLP_BACKWARD;
}

static void enter_group(tilemlp_fsdp *fsdp, const tilemlp_trail *trail, const request *now) {
  gather_group(fsdp, now->group, now->pass, now->keep);
  if (now->backward_follows) {
    /* The weights that backward wants in the other orientation go ahead of the next group. */
    widen_group(fsdp, now->group, now->pass, now->keep);
    gather_group(fsdp, now->group, TILEMLP_BACKWARD, now->keep);
  }
  if (now->next != TILEMLP_NO_GROUP) {
    gather_group(fsdp, now->next, next_pass(fsdp, trail, now), now->keep);
  }
  widen_group(fsdp, now->group, now->pass, now->keep);
}

static bool same_request(const request *a, const request *b) {
  return a->group == b->group && a->next == b->next && a->pass == b->pass &&
         a->backward_follows == b->backward_follows && a->keep == b->keep;
}

void tilemlp_fsdp_begin_batch(tilemlp_fsdp *fsdp) { fsdp->route.position = 0; }

void *tilemlp_fsdp_begin_use(tilemlp_fsdp *fsdp, tilemlp_trail *trail, int32_t parameter,
                             tilemlp_pass pass, int64_t keep) {
  tilemlp_weight *one = &fsdp->weights.list[parameter];
  request now = {.group = one->shard.group, .pass = pass, .keep = keep};
  now.next = pass == TILEMLP_FORWARD
                 ? tilemlp_follow_route(fsdp->transport, &fsdp->route, now.group, fsdp->group_count)
                 : tilemlp_latest_on_trail(trail, now.group);
  now.backward_follows =
      pass == TILEMLP_REPLAY && tilemlp_latest_on_trail(trail, TILEMLP_NO_GROUP) == now.group;

  weight_group *group = &fsdp->groups[now.group];
  ++*(pass == TILEMLP_BACKWARD ? &one->backward_uses : &one->forward_uses);
  group->running++;
  group->replayed = pass == TILEMLP_REPLAY;
  trail->has_replays |= group->replayed;

  release_others(fsdp, trail, &now);
  if (!same_request(&now, &fsdp->last)) enter_group(fsdp, trail, &now);
  fsdp->last = now;

  /* It may have been in use for the other pass when its group was entered. */
  if (one->shard.codec) one->shard.codec->widen(&fsdp->weights, one, pass, keep);
  tilemlp_model_follows(fsdp->transport, group->arrived);
  return one->gathered ? one->gathered->data : NULL;
}

void tilemlp_fsdp_end_use(tilemlp_fsdp *fsdp, int32_t parameter, tilemlp_pass pass) {
  tilemlp_weight *one = &fsdp->weights.list[parameter];
  --*(pass == TILEMLP_BACKWARD ? &one->backward_uses : &one->forward_uses);
  fsdp->groups[one->shard.group].running--;
  list_for_release(fsdp, one->shard.group);
}

/* ---- Whole gradients ---- */

void *tilemlp_fsdp_open_sum(tilemlp_fsdp *fsdp, int32_t parameter, int64_t bytes_per_element) {
  tilemlp_weight *one = &fsdp->weights.list[parameter];
  if (!one->sum) {
    one->sum = tilemlp_take_whole(&fsdp->weights, one, TILEMLP_FOR_GRADS,
                                  one->shard.shard_count * bytes_per_element);
  }
  return one->sum ? one->sum->data : NULL;
}

void tilemlp_fsdp_close_sum(tilemlp_fsdp *fsdp, int32_t parameter, bool is_reducing) {
  tilemlp_weight *one = &fsdp->weights.list[parameter];
  if (is_reducing) {
    tilemlp_return_after_reduction(&fsdp->weights.pool, &one->sum, one->shard.group);
  } else {
    tilemlp_return_buffer(&one->sum);
  }
}

void tilemlp_fsdp_end_batch(tilemlp_fsdp *fsdp) {
  tilemlp_reductions_finished(&fsdp->weights.pool);
}
