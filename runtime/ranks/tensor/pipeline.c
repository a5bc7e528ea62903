#include "ranks/tensor/pipeline.h"

#include "ranks/integers.h"
#include "ranks/tensor/exchange.h"
#include "ranks/tensor/rows.h"
#include "ranks/transport/streams.h"

typedef struct pipeline {
  tilemlp_exchange *exchange;
  tilemlp_transport *transport;
  const tilemlp_split_call *call;
  tilemlp_exchange_layout layout;
  bool has_result;
  tilemlp_dtype dtype;
  int64_t part_count; /* the elements that each rank brings to a tile */
  int64_t part;       /* which of a tile's parts holds this rank's rows */
} pipeline;

/* How many elements of the caller's own rows a tile has. None, once they cannot be trusted. */
static int64_t own_count(const pipeline *flow, int64_t tile) {
  const int64_t left = flow->call->tokens - (tile * flow->call->tiles.rows);
  if (left <= 0 || tilemlp_has_failed(flow->transport)) return 0;
  return tilemlp_min(left, flow->call->tiles.rows) * flow->call->kind->info.hidden;
}

static void gather_rows(const pipeline *flow, int64_t tile, const char *from, char *to) {
  tilemlp_transport *transport = flow->transport;
  void *stream = transport->config.collective_stream;
  const int64_t size = tilemlp_dtype_bytes(flow->dtype);
  const int64_t part_bytes = flow->part_count * size;
  const int64_t own_bytes = own_count(flow, tile) * size;
  char *part = to + (flow->part * part_bytes);
  if (own_bytes) tilemlp_copy_bytes(transport, part, from + (tile * part_bytes), own_bytes, stream);
  tilemlp_fill(transport, part + own_bytes, 0, part_bytes - own_bytes, stream);
  if (transport->config.replicated_tokens) return;
  tilemlp_all_gather(transport, &transport->config.tensor, part, to, part_bytes);
}

static void bring_in(const pipeline *flow, int64_t tile) {
  const tilemlp_split_call *call = flow->call;
  const tilemlp_slot *slot = &flow->layout.slots[tile % 2];
  if (tile >= call->tiles.count) return;
  gather_rows(flow, tile, call->args->x, slot->x);
  if (call->backward) gather_rows(flow, tile, call->args->dy, slot->dy);
  tilemlp_mark_collectives(flow->transport, &flow->exchange->arrived[tile % 2]);
}

static void compute_tile(const pipeline *flow, int64_t tile) {
  if (tilemlp_has_failed(flow->transport)) return;
  const tilemlp_split_call *call = flow->call;
  const tilemlp_slot *slot = &flow->layout.slots[tile % 2];
  tilemlp_args args = *call->args;
  args.x = slot->x;
  args.dy = slot->dy;
  args.y = slot->term;
  args.dx = flow->has_result ? slot->term : NULL;
  args.add_dx = false;
  if (args.saved) args.saved = (char *)args.saved + (tile * call->shared->info.saved_bytes);
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    const bool has_own_sum = args.grads[i] && flow->layout.sums[i];
    if (has_own_sum) args.grads[i] = flow->layout.sums[i];
    args.add_grads[i] = tile > 0 || (args.add_grads[i] && !has_own_sum);
    args.carries[i] = NULL;
  }

  /* Between tiles only the slots and the caller's result are written, and that has been found apart
   * from the workspace. No tile is computed after one has failed. */
  tilemlp_blame(flow->transport, call->name,
                tile > 0 ? tilemlp_layer_continue(call->shared->plan, &args, call->backward)
                         : tilemlp_run_layer(flow->transport, call->kind, call->shared, &args,
                                             call->backward));
}

static void send_out(const pipeline *flow, int64_t tile) {
  tilemlp_transport *transport = flow->transport;
  const tilemlp_ranks_config *config = &transport->config;
  const tilemlp_split_call *call = flow->call;
  const int64_t count = flow->part_count;
  char *terms = flow->layout.slots[tile % 2].term;
  tilemlp_dtype dtype = TILEMLP_FP32;
  if (config->partial_sums_in_weights_type && flow->dtype != dtype) {
    char *narrow = flow->layout.slots[tile % 2].x; /* which this tile has finished with */
    tilemlp_convert(transport,
                    (tilemlp_conversion){narrow, terms, flow->dtype, dtype,
                                         .count = tilemlp_tile_tokens(flow->exchange, count)},
                    config->collective_stream);
    terms = narrow;
    dtype = flow->dtype;
  }
  char *sum = terms + (flow->part * count * tilemlp_dtype_bytes(dtype));
  const tilemlp_collective_kind kind =
      config->replicated_tokens ? TILEMLP_ALL_REDUCE : TILEMLP_REDUCE_SCATTER;
  tilemlp_communicate(
      transport, &config->tensor,
      (tilemlp_collective){
          .kind = kind, .send = terms, .receive = sum, .count = count, .dtype = dtype});

  const int64_t own = own_count(flow, tile);
  if (own == 0) return;
  char *result = call->backward ? call->args->dx : call->args->y;
  tilemlp_convert(transport,
                  (tilemlp_conversion){result + (tile * count * tilemlp_dtype_bytes(flow->dtype)),
                                       sum, flow->dtype, dtype, own,
                                       .add = call->backward && call->args->add_dx},
                  config->collective_stream);
}

/* Rounds the fp32 sums into the gradients, once. */
static void round_into_gradients(const pipeline *flow) {
  const tilemlp_args *args = flow->call->args;
  for (int i = 0; i < TILEMLP_MAX_PARAMS && !tilemlp_has_failed(flow->transport); i++) {
    if (!args->grads[i] || !flow->layout.sums[i]) continue;
    const tilemlp_shape shape = flow->call->kind->info.shapes[i];
    tilemlp_convert(flow->transport,
                    (tilemlp_conversion){args->grads[i], flow->layout.sums[i], flow->dtype,
                                         TILEMLP_FP32, shape.rows * shape.cols, args->add_grads[i],
                                         args->carries[i]},
                    args->stream);
  }
}

void tilemlp_run_pipeline(tilemlp_exchange *exchange, const tilemlp_split_call *call) {
  tilemlp_transport *transport = exchange->transport;
  if (tilemlp_is_broken(transport)) return;
  const pipeline flow = {
      .exchange = exchange,
      .transport = transport,
      .call = call,
      .layout = tilemlp_lay_out_exchange(exchange, call->kind, call->tiles.rows),
      .has_result = !call->backward || !call->kind->no_dx,
      .dtype = call->kind->info.dtype,
      .part_count = call->tiles.rows * call->kind->info.hidden,
      .part = transport->config.replicated_tokens ? 0 : transport->config.tensor.rank};
  if (!tilemlp_has_failed(transport))
    tilemlp_blame(transport, call->name, tilemlp_check_rows(call));

  tilemlp_collectives_follow_model(transport);
  bring_in(&flow, 0);
  for (int64_t tile = 0; tile < call->tiles.count; tile++) {
    bring_in(&flow, tile + 1);
    tilemlp_model_follows(transport, exchange->arrived[tile % 2]);
    compute_tile(&flow, tile);
    tilemlp_collectives_follow_model(transport);
    if (flow.has_result) send_out(&flow, tile);
  }

  /* With no tokens anywhere, the gradients are still to be cleared. */
  if (call->tiles.count == 0) compute_tile(&flow, 0);
  round_into_gradients(&flow);
  tilemlp_model_follows_collectives(transport);
}
