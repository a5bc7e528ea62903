#include "ranks/core/gradients.h"

#include "ranks/core/state.h"
#include "ranks/status.h"
#include "ranks/transport/streams.h"

static int64_t grad_bytes(const tilemlp_parameter *one) {
  return one->shard_count * tilemlp_dtype_bytes(one->grad_dtype);
}

tilemlp_open_gradient tilemlp_begin_term(tilemlp_ranks *ranks, int32_t parameter) {
  tilemlp_parameter *one = &ranks->parameters[parameter];
  if (one->grad_dtype == TILEMLP_NONE) return (tilemlp_open_gradient){0};
  tilemlp_open_gradient open = {one->grad, one->carry, one->summing};
  if (ranks->fsdp) {
    /* A whole gradient's carry lies after it. */
    const int64_t size = tilemlp_dtype_bytes(one->grad_dtype);
    int8_t *whole = tilemlp_fsdp_open_sum(ranks->fsdp, parameter, one->mlp_carry ? size + 1 : size);
    const int64_t whole_bytes = ranks->transport.config.data.ranks * grad_bytes(one);
    open.sum = whole;
    open.carry = whole && one->mlp_carry ? whole + whole_bytes : NULL;
  }
  one->sum = open.sum;
  one->summing = true;
  return open;
}

static void reduce_over(tilemlp_transport *transport, const tilemlp_communicator *axis,
                        const tilemlp_parameter *one, tilemlp_collective reduction) {
  reduction.count = one->shard_count;
  reduction.dtype = one->grad_dtype;
  tilemlp_communicate(transport, axis, reduction);
}

static void reduce_gradient(tilemlp_transport *transport, const tilemlp_parameter *one) {
  const tilemlp_ranks_config *config = &transport->config;
  if (!one->sum) return;

  /* Under fsdp, a later micro-batch's part stays in the whole buffer, and is added from there. */
  const bool adds = config->fsdp && one->delivered;
  void *part = adds ? (char *)one->sum + (config->data.rank * grad_bytes(one)) : one->grad;
  reduce_over(
      transport, &config->data, one,
      (tilemlp_collective){.kind = config->fsdp ? TILEMLP_REDUCE_SCATTER : TILEMLP_ALL_REDUCE,
                           .send = one->sum,
                           .receive = part,
                           .mean = config->mean});

  /* An MLP's slice has seen all tokens of the tensor axis, but a trainer's tensor only its own. */
  if (!one->slice.split && !config->replicated_tokens) {
    reduce_over(transport, &config->tensor, one,
                (tilemlp_collective){.kind = TILEMLP_ALL_REDUCE, .send = part, .receive = part});
  }
  if (adds) {
    const tilemlp_dtype dtype = one->grad_dtype;
    tilemlp_convert(
        transport,
        (tilemlp_conversion){one->grad, part, dtype, dtype, one->shard_count, true, one->carry},
        config->collective_stream);
  } else if (config->fsdp && one->carry) {
    tilemlp_fill(transport, one->carry, 0, one->shard_count, config->collective_stream);
  }
}

/* It is called after a failure too, since the other ranks are in the trainer's collective. */
static void emit_gradient(tilemlp_transport *transport, const tilemlp_parameter *one,
                          int32_t parameter) {
  const tilemlp_ranks_config *config = &transport->config;
  if (tilemlp_is_broken(transport)) return;
  const tilemlp_status status =
      config->emit(config->emit_state, parameter, one->grad, config->collective_stream);
  if (status.code == TILEMLP_OK) return;
  tilemlp_note(transport, tilemlp_error(status.code, "emit failed for %s: %.*s", one->name,
                                        (int)sizeof status.message, status.message));
}

void tilemlp_send_gradient(const tilemlp_batch *batch, int32_t parameter) {
  tilemlp_ranks *ranks = batch->ranks;
  tilemlp_transport *transport = &ranks->transport;
  tilemlp_parameter *one = &ranks->parameters[parameter];
  const bool waits = !transport->config.fsdp || transport->config.defer_reduction;
  if (!one->summing || (waits && batch->options.accumulate)) return;
  if (transport->config.emit || transport->count > 1) tilemlp_collectives_follow_model(transport);
  if (transport->config.emit) {
    emit_gradient(transport, one, parameter);
  } else {
    reduce_gradient(transport, one);
  }
  if (ranks->fsdp) tilemlp_fsdp_close_sum(ranks->fsdp, parameter, true);
  one->summing = false;
  one->delivered = true;
}

void tilemlp_flush_gradients(const tilemlp_batch *batch) {
  tilemlp_transport *transport = &batch->ranks->transport;
  for (int32_t i = batch->ranks->parameter_count - 1; i >= 0; i--) {
    tilemlp_parameter *one = &batch->ranks->parameters[i];
    if (one->grad && !batch->options.accumulate && !one->summing && !one->delivered) {
      /* No rank has used it in this step. Zeros need no reduction, but `emit` is promised a call.
       */
      tilemlp_fill(transport, one->grad, 0, grad_bytes(one), transport->config.stream);
      one->summing = transport->config.emit != NULL;
    }
    tilemlp_send_gradient(batch, i);
  }
}

void tilemlp_forget_gradients(tilemlp_ranks *ranks) {
  for (int32_t i = 0; i < ranks->parameter_count; i++) {
    if (ranks->fsdp && !tilemlp_is_broken(&ranks->transport))
      tilemlp_fsdp_close_sum(ranks->fsdp, i, false);
    ranks->parameters[i].summing = ranks->parameters[i].delivered = false;
  }
}
