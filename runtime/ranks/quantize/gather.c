/* Weights that fsdp gathers as FP8: a rank quantises its shard, the codes and scales go in one
 * message, and every rank widens them.
 *
 * Only the all-gather is on the collectives' stream. The kernels around it are brief, but there
 * each would queue for a multiprocessor behind a product, and hold up the collectives that follow.
 */
#include "ranks/core/mlps.h"
#include "ranks/fsdp/codec.h"
#include "ranks/integers.h"
#include "ranks/quantize/coders.h"
#include "ranks/quantize/formats.h"
#include "ranks/transport/streams.h"

enum { MESSAGE_ALIGNMENT = 16 };

/* Both orientations take the room of the larger, so the size never depends on a rank's options. */
static int64_t message_bytes(const tilemlp_sharded *shard) {
  const int64_t cols = shard->format.cols;
  const int64_t scales = cols ? shard->shard_count / cols * tilemlp_ceil_div(cols, TILEMLP_BLOCK)
                              : (int64_t)sizeof(float);
  return tilemlp_round_up(shard->shard_count + scales, MESSAGE_ALIGNMENT);
}

static tilemlp_coding describe_coding(const tilemlp_weights *all, const tilemlp_sharded *shard,
                                      tilemlp_scaling scaling) {
  const int64_t cols = shard->format.cols ? shard->format.cols : shard->shard_count;
  return (tilemlp_coding){.scaling = scaling,
                          .values = shard->weights,
                          .dtype = shard->dtype,
                          .rows = shard->shard_count / cols,
                          .cols = cols,
                          .count = shard->count,
                          .message_bytes = message_bytes(shard),
                          .maxima_pitch = all->count,
                          .ranks = all->transport->config.data.ranks};
}

static void run_coder(tilemlp_transport *transport, tilemlp_coder *coder,
                      const tilemlp_coding *job) {
  if (tilemlp_is_broken(transport)) return;
  tilemlp_check_device(transport, coder(job, transport->config.stream));
}

/* One collective for all weights, whose result holds until the optimizer may run. One for each
 * weight would make every prefetch wait for the reductions ahead of it. */
static void exchange_maxima(tilemlp_weights *all) {
  tilemlp_transport *transport = all->transport;
  const tilemlp_communicator *axis = &transport->config.data;
  const int64_t bytes = all->count * (int64_t)sizeof *all->maxima;
  if (!all->maxima) all->maxima = tilemlp_allocate(transport, axis->ranks * bytes, "the scales");
  if (!all->maxima) return;

  uint32_t *own = all->maxima + ((int64_t)axis->rank * all->count);
  tilemlp_fill(transport, own, 0, bytes, transport->config.stream);
  for (int32_t i = 0; i < all->count; i++) {
    if (all->list[i].shard.format.scaling != TILEMLP_PER_TENSOR) continue;
    tilemlp_coding job = describe_coding(all, &all->list[i].shard, TILEMLP_PER_TENSOR);
    job.maxima = own + i;
    run_coder(transport, tilemlp_measure_shard, &job);
  }
  tilemlp_collectives_follow_model(transport);
  tilemlp_all_gather(transport, axis, own, all->maxima, bytes);
  tilemlp_model_follows_collectives(transport);
  all->maxima_known = true;
}

static bool holds(const tilemlp_buffer *buffer, tilemlp_scaling scaling) {
  return buffer && buffer->scaling == scaling;
}

static void drop_codes(tilemlp_weights *all, tilemlp_weight *one) {
  if (one->codes) tilemlp_model_follows(all->transport, one->codes->done);
  tilemlp_return_buffer(&one->codes);
}

static void gather_codes(tilemlp_weights *all, tilemlp_weight *one, tilemlp_pass pass,
                         int64_t keep) {
  tilemlp_transport *transport = all->transport;
  const tilemlp_scaling scaling = tilemlp_scaling_in(&one->shard.format, pass, keep);
  if (holds(one->gathered, scaling) || holds(one->codes, scaling)) return;
  if (scaling == TILEMLP_PER_TENSOR && !all->maxima_known) exchange_maxima(all);
  drop_codes(all, one);
  tilemlp_coding job = describe_coding(all, &one->shard, scaling);
  one->codes = tilemlp_take_whole(all, one, TILEMLP_FOR_CODES, job.message_bytes);
  if (!one->codes) return;
  one->codes->scaling = scaling;

  job.messages = (uint8_t *)one->codes->data + (transport->config.data.rank * job.message_bytes);
  if (all->maxima) job.maxima = all->maxima + (one - all->list);
  run_coder(transport, tilemlp_quantize_shard, &job);
  tilemlp_collectives_follow_model(transport);
  tilemlp_all_gather(transport, &transport->config.data, job.messages, one->codes->data,
                     job.message_bytes);
  tilemlp_mark_collectives(transport, &one->codes->done);
}

static void widen_codes(tilemlp_weights *all, tilemlp_weight *one, tilemlp_pass pass,
                        int64_t keep) {
  /* A weight that is in use for the other pass stays as it is. */
  if (one->gathered && (pass == TILEMLP_BACKWARD ? one->forward_uses : one->backward_uses)) return;
  const tilemlp_scaling scaling = tilemlp_scaling_in(&one->shard.format, pass, keep);
  if (holds(one->gathered, scaling) || !holds(one->codes, scaling)) return;
  const int64_t bytes = one->shard.shard_count * tilemlp_dtype_bytes(one->shard.dtype);
  if (!one->gathered) one->gathered = tilemlp_take_whole(all, one, TILEMLP_FOR_WIDENED, bytes);
  if (!one->gathered) return;
  one->gathered->scaling = scaling;

  tilemlp_coding job = describe_coding(all, &one->shard, scaling);
  job.values = one->gathered->data;
  job.messages = one->codes->data;
  tilemlp_model_follows(all->transport, one->codes->done);
  run_coder(all->transport, tilemlp_widen_messages, &job);
  drop_codes(all, one);
}

const tilemlp_codec tilemlp_fp8_codec = {.open = tilemlp_load_coders,
                                         .choose = tilemlp_choose_format,
                                         .share = tilemlp_share_format,
                                         .scaling_in = tilemlp_scaling_in,
                                         .gather = gather_codes,
                                         .widen = widen_codes,
                                         .drop = drop_codes};
