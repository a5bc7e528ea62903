/* A parameter has one accumulator: its gradient itself, or under fsdp a whole buffer that it holds
 * from its first backward use until the sum leaves. */
#include "internal.h"

void tilemlp_open_gradient(tilemlp_ranks *ranks, tilemlp_parameter *parameter, tilemlp_use *use) {
  if (parameter->grad_dtype == TILEMLP_NONE) return;
  if (ranks->config.fsdp && !parameter->sum) {
    parameter->sum = tilemlp_take_buffer(ranks, parameter, TILEMLP_FOR_GRADS);
    if (!parameter->sum) return;
  }
  use->grad = parameter->sum ? parameter->sum->data : parameter->grad;
  use->add = parameter->summing;
  parameter->summing = true;
}

/* Reduces over the data axis, and returns where this rank's part of the sum will be. */
static void *reduce_over_data(tilemlp_ranks *ranks, const tilemlp_parameter *one) {
  const tilemlp_ranks_config *config = &ranks->config;
  tilemlp_collective reduction = {.kind = TILEMLP_ALL_REDUCE,
                                  .send = one->grad,
                                  .receive = one->grad,
                                  .count = one->shard_count,
                                  .dtype = one->grad_dtype,
                                  .mean = config->mean};
  if (one->sum) {
    const int64_t bytes = one->shard_count * tilemlp_dtype_bytes(one->grad_dtype);
    reduction.kind = TILEMLP_REDUCE_SCATTER;
    reduction.send = one->sum->data;
    if (one->delivered) reduction.receive = (char *)one->sum->data + (config->data.rank * bytes);
  }
  tilemlp_communicate(ranks, &config->data, reduction);
  return reduction.receive;
}

static void reduce(tilemlp_ranks *ranks, tilemlp_parameter *one) {
  const tilemlp_ranks_config *config = &ranks->config;
  tilemlp_collectives_follow_model(ranks);
  void *sum = reduce_over_data(ranks, one);

  /* An MLP's slice has seen all tokens of the tensor axis, but a trainer's tensor only its own. */
  if (!one->slice.split && !config->replicated_tokens) {
    tilemlp_communicate(ranks, &config->tensor,
                        (tilemlp_collective){.kind = TILEMLP_ALL_REDUCE,
                                             .send = sum,
                                             .receive = sum,
                                             .count = one->shard_count,
                                             .dtype = one->grad_dtype});
  }
  if (sum != one->grad) {
    const tilemlp_dtype dtype = one->grad_dtype;
    tilemlp_convert(ranks,
                    (tilemlp_conversion){one->grad, sum, dtype, dtype, one->shard_count, true},
                    config->collective_stream);
  }
  if (one->sum) {
    tilemlp_mark_collectives(ranks, &one->sum->done);
    one->sum->emission = ++ranks->emissions;
    one->sum->group = one->group;
    one->sum->taken = false;
    one->sum = NULL;
  }
}

void tilemlp_emit(const tilemlp_batch *batch, tilemlp_parameter *parameter) {
  tilemlp_ranks *ranks = batch->ranks;
  const bool waits = !ranks->config.fsdp || ranks->config.defer_reduction;
  if (!parameter->summing || (waits && batch->options.accumulate)) return;
  if (ranks->count > 1) reduce(ranks, parameter);
  parameter->summing = false;
  parameter->delivered = true;
}

void tilemlp_flush_gradients(const tilemlp_batch *batch) {
  tilemlp_ranks *ranks = batch->ranks;
  for (int32_t i = ranks->parameter_count - 1; i >= 0; i--) {
    tilemlp_parameter *one = &ranks->parameters[i];
    tilemlp_emit(batch, one);
    if (batch->options.accumulate || one->delivered) continue;

    /* No rank has used it in this step. */
    tilemlp_fill(ranks, one->grad, 0, one->shard_count * tilemlp_dtype_bytes(one->grad_dtype),
                 ranks->config.stream);
  }
}

void tilemlp_forget_gradients(tilemlp_ranks *ranks) {
  for (int32_t i = 0; i < ranks->parameter_count; i++) {
    tilemlp_parameter *one = &ranks->parameters[i];
    if (one->sum) one->sum->taken = false;
    one->sum = NULL;
    one->summing = one->delivered = false;
  }
}
