/* Weights that fsdp gathers as FP8: a rank quantises its shard, the codes and scales travel in one
 * message, and every rank widens them.
 *
 * Only the all-gather is on the collective stream. The kernels around it are brief, but there each
 * would queue for a multiprocessor behind a product, and hold up the collectives that follow. */
#include "internal.h"

enum { MESSAGE_ALIGN = 16 };

/* ---- Orientation ---- */

/* G and U sum over hidden, and so does dA. Y and dX sum over units. A weight that is both up and
 * down has one orientation in a pass all the same, which is that of G, U and dA.
 *
 * In FP8, kept G and U are sums of codes, and backward takes their scales from its own weights. So
 * those have to be forward's, just as if G and U were recomputed. */
tilemlp_travel tilemlp_choose_travel(const tilemlp_kind *kind, int param, tilemlp_gather format,
                                     bool no_dx) {
  const tilemlp_layer_facts *layer = &kind->facts;
  const bool projects = layer->params[param].projects;
  const bool outputs = layer->params[param].outputs;
  if (format == TILEMLP_GATHER_DTYPE || (!projects && !outputs)) return (tilemlp_travel){0};
  if (format == TILEMLP_GATHER_FP8) return (tilemlp_travel){.scaling = TILEMLP_PER_TENSOR};

  const bool along_rows = projects != layer->params[param].units_in_cols;
  return (tilemlp_travel){.scaling = along_rows ? TILEMLP_ALONG_ROWS : TILEMLP_ALONG_COLS,
                          .cols = kind->info.shapes[param].cols,
                          .turns =
                              !projects || (!outputs && !no_dx && !layer->needs_forward_weights),
                          .projects = projects,
                          .spec_recomputes = projects && layer->keep != TILEMLP_KEEP_ALL};
}

void tilemlp_share_travel(tilemlp_travel *first, const tilemlp_travel *other) {
  first->turns &= other->turns && other->scaling == first->scaling;
  first->projects |= other->projects;
  first->spec_recomputes |= other->spec_recomputes;
}

/* Any `keep` but all may leave some rank rows to recompute, and all ranks have to choose alike. */
static tilemlp_scaling scaling_in(const tilemlp_travel *travel, tilemlp_pass pass, int64_t keep) {
  const bool recomputes = keep == TILEMLP_KEEP_SPEC ? travel->spec_recomputes
                                                    : travel->projects && keep != TILEMLP_KEEP_ALL;
  if (pass != TILEMLP_BACKWARD || !travel->turns || recomputes) return travel->scaling;
  return travel->scaling == TILEMLP_ALONG_ROWS ? TILEMLP_ALONG_COLS : TILEMLP_ALONG_ROWS;
}

void tilemlp_hash_orientations(tilemlp_ranks *ranks, const tilemlp_batch_options *options) {
  for (int32_t i = 0; i < ranks->parameter_count && !options->evaluation; i++) {
    const tilemlp_travel *travel = &ranks->parameters[i].travel;
    if (!travel->turns) continue;
    tilemlp_mix(ranks, TILEMLP_TOPIC_CALLS, scaling_in(travel, TILEMLP_BACKWARD, options->keep));
  }
}

/* ---- Messages ---- */

/* Both orientations take the room of the larger, so the size never depends on a rank's options. */
int64_t tilemlp_message_bytes(const tilemlp_parameter *one) {
  const int64_t cols = one->travel.cols;
  const int64_t scales = cols ? one->shard_count / cols * tilemlp_ceil_div(cols, TILEMLP_BLOCK)
                              : (int64_t)sizeof(float);
  return tilemlp_round_up(one->shard_count + scales, MESSAGE_ALIGN);
}

static tilemlp_coding describe(const tilemlp_ranks *ranks, const tilemlp_parameter *one,
                               tilemlp_scaling scaling) {
  const int64_t cols = one->travel.cols ? one->travel.cols : one->shard_count;
  return (tilemlp_coding){.scaling = scaling,
                          .values = one->weights,
                          .dtype = one->dtype,
                          .rows = one->shard_count / cols,
                          .cols = cols,
                          .count = one->count,
                          .message_bytes = tilemlp_message_bytes(one),
                          .maxima_pitch = ranks->parameter_count,
                          .ranks = ranks->config.data.ranks};
}

/* One collective for all weights, whose result holds until the optimizer may run. One for each
 * weight would make every prefetch wait for the reductions ahead of it. */
static void exchange_maxima(tilemlp_ranks *ranks) {
  const tilemlp_communicator *axis = &ranks->config.data;
  const int64_t bytes = ranks->parameter_count * (int64_t)sizeof *ranks->maxima;
  if (!ranks->maxima) ranks->maxima = tilemlp_allocate(ranks, axis->ranks * bytes, "the scales");
  if (!ranks->maxima) return;

  uint32_t *own = ranks->maxima + ((int64_t)axis->rank * ranks->parameter_count);
  tilemlp_fill(ranks, own, 0, bytes, ranks->config.stream);
  for (int32_t i = 0; i < ranks->parameter_count; i++) {
    if (ranks->parameters[i].travel.scaling != TILEMLP_PER_TENSOR) continue;
    tilemlp_coding job = describe(ranks, &ranks->parameters[i], TILEMLP_PER_TENSOR);
    job.maxima = own + i;
    tilemlp_run_coding(ranks, ranks->device->measure, &job);
  }
  tilemlp_collectives_follow_model(ranks);
  tilemlp_communicate(
      ranks, axis,
      (tilemlp_collective){
          .kind = TILEMLP_ALL_GATHER, .send = own, .receive = ranks->maxima, .count = bytes});
  tilemlp_mark_collectives(ranks, &ranks->fence);
  tilemlp_model_follows(ranks, ranks->fence);
  ranks->maxima_known = true;
}

/* ---- A weight's way ---- */

static bool holds(const tilemlp_buffer *buffer, tilemlp_scaling scaling) {
  return buffer && buffer->scaling == scaling;
}

/* A weight that is lent for the other direction stays as it is. */
static tilemlp_scaling wanted(const tilemlp_batch *batch, const tilemlp_parameter *one,
                              tilemlp_pass pass) {
  const int32_t forwards = one->uses[TILEMLP_FORWARD] + one->uses[TILEMLP_REPLAY];
  const bool lent = (pass == TILEMLP_BACKWARD ? forwards : one->uses[TILEMLP_BACKWARD]) > 0;
  if (lent && one->gathered) return one->gathered->scaling;
  return scaling_in(&one->travel, pass, batch->options.keep);
}

void tilemlp_drop_codes(tilemlp_ranks *ranks, tilemlp_parameter *one) {
  if (!one->codes) return;
  tilemlp_model_follows(ranks, one->codes->done);
  one->codes->taken = false;
  one->codes = NULL;
}

void tilemlp_gather_codes(const tilemlp_batch *batch, tilemlp_parameter *one, tilemlp_pass pass) {
  tilemlp_ranks *ranks = batch->ranks;
  const tilemlp_scaling scaling = scaling_in(&one->travel, pass, batch->options.keep);
  if (holds(one->gathered, scaling) || holds(one->codes, scaling)) return;
  if (scaling == TILEMLP_PER_TENSOR && !ranks->maxima_known) exchange_maxima(ranks);
  tilemlp_drop_codes(ranks, one);
  one->codes = tilemlp_take_buffer(ranks, one, TILEMLP_FOR_CODES);
  if (!one->codes) return;
  one->codes->scaling = scaling;

  tilemlp_coding job = describe(ranks, one, scaling);
  job.messages = (uint8_t *)one->codes->data + (ranks->config.data.rank * job.message_bytes);
  if (ranks->maxima) job.maxima = ranks->maxima + (one - ranks->parameters);
  tilemlp_run_coding(ranks, ranks->device->quantize, &job);
  tilemlp_collectives_follow_model(ranks);
  tilemlp_communicate(ranks, &ranks->config.data,
                      (tilemlp_collective){.kind = TILEMLP_ALL_GATHER,
                                           .send = job.messages,
                                           .receive = one->codes->data,
                                           .count = job.message_bytes});
  tilemlp_mark_collectives(ranks, &one->codes->done);
}

void tilemlp_widen_codes(const tilemlp_batch *batch, tilemlp_parameter *one, tilemlp_pass pass) {
  tilemlp_ranks *ranks = batch->ranks;
  const tilemlp_scaling scaling = wanted(batch, one, pass);
  if (holds(one->gathered, scaling) || !holds(one->codes, scaling)) return;
  if (!one->gathered) one->gathered = tilemlp_take_buffer(ranks, one, TILEMLP_FOR_WIDENED);
  if (!one->gathered) return;
  one->gathered->scaling = scaling;

  tilemlp_coding job = describe(ranks, one, scaling);
  job.values = one->gathered->data;
  job.messages = one->codes->data;
  tilemlp_model_follows(ranks, one->codes->done);
  tilemlp_run_coding(ranks, ranks->device->widen, &job);
  tilemlp_drop_codes(ranks, one);
}
