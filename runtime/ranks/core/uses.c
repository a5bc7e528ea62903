/* Counts the uses of each parameter, so that its gradient leaves with the last. A use that is wrong
 * for the moment fails the step but still goes ahead, as it will on the other ranks. */
#include "ranks/core/gradients.h"
#include "ranks/core/registry.h"
#include "ranks/core/state.h"
#include "ranks/status.h"
#include "ranks/transport/streams.h"

#include <inttypes.h>

typedef struct use {
  void *weights;
  tilemlp_open_gradient grad;
} use;

static void misuse(tilemlp_ranks *ranks, int32_t parameter, const char *what) {
  tilemlp_note(&ranks->transport,
               tilemlp_error(TILEMLP_BAD_USAGE, "%s %s", ranks->parameters[parameter].name, what));
}

static void count_forward(tilemlp_batch *batch, int32_t parameter) {
  tilemlp_ranks *ranks = batch->ranks;
  if (ranks->in_backward == batch) {
    misuse(ranks, parameter, "has a forward after backward has begun: pass TILEMLP_REPLAY");
  }
  batch->awaited[parameter]++;
  if (!ranks->fsdp) return;
  tilemlp_extend_trail(&ranks->transport, &batch->trail, ranks->parameters[parameter].group,
                       ranks->group_count);
}

static void count_backward(tilemlp_batch *batch, int32_t parameter) {
  tilemlp_ranks *ranks = batch->ranks;
  if (ranks->in_backward && ranks->in_backward != batch) {
    misuse(ranks, parameter, "has a backward before another micro-batch's backward is finished");
  }
  ranks->in_backward = batch;
  if (batch->awaited[parameter] == 0) {
    misuse(ranks, parameter, "has a backward that no forward of this micro-batch is waiting for");
    return;
  }
  batch->awaited[parameter]--;
  if (ranks->fsdp) tilemlp_retrace_trail(&batch->trail, ranks->parameters[parameter].group);
}

static use begin_use(tilemlp_batch *batch, int32_t parameter, tilemlp_pass pass) {
  tilemlp_ranks *ranks = batch->ranks;
  tilemlp_parameter *one = &ranks->parameters[parameter];
  tilemlp_mention(&ranks->meeting, TILEMLP_TOPIC_CALLS, ((uint64_t)parameter * 8) + pass);
  if (pass == TILEMLP_FORWARD && !batch->options.evaluation) count_forward(batch, parameter);
  if (pass == TILEMLP_BACKWARD) count_backward(batch, parameter);
  one->uses[pass]++;

  use begun = {.weights = one->weights};
  if (ranks->fsdp) {
    begun.weights =
        tilemlp_fsdp_begin_use(ranks->fsdp, &batch->trail, parameter, pass, batch->options.keep);
  }
  if (pass == TILEMLP_BACKWARD) begun.grad = tilemlp_begin_term(ranks, parameter);
  return begun;
}

static void end_use(tilemlp_batch *batch, int32_t parameter, tilemlp_pass pass) {
  tilemlp_ranks *ranks = batch->ranks;
  tilemlp_parameter *one = &ranks->parameters[parameter];
  tilemlp_mention(&ranks->meeting, TILEMLP_TOPIC_CALLS, ((uint64_t)parameter * 8) + 4 + pass);
  if (one->uses[pass] == 0) {
    misuse(ranks, parameter, "is released, but is not acquired for this pass");
    return;
  }
  one->uses[pass]--;
  if (ranks->fsdp) tilemlp_fsdp_end_use(ranks->fsdp, parameter, pass);
  if (pass == TILEMLP_BACKWARD && one->uses[pass] == 0 && batch->awaited[parameter] == 0) {
    tilemlp_send_gradient(batch, parameter);
  }
}

/* Notes and refuses a call that does not say which use is meant. */
static bool names_a_use(tilemlp_transport *transport, const char *name, int32_t number,
                        int32_t count, tilemlp_pass pass) {
  if (pass != TILEMLP_FORWARD && pass != TILEMLP_REPLAY && pass != TILEMLP_BACKWARD) {
    tilemlp_note(transport, tilemlp_error(TILEMLP_BAD_ARGUMENT, "pass is unknown: %d", (int)pass));
    return false;
  }
  return tilemlp_note(transport, tilemlp_check_number(name, number, count)).code == TILEMLP_OK;
}

/* ---- A trainer's own parameters ---- */

static bool can_lend(tilemlp_ranks *ranks, int32_t parameter, tilemlp_pass pass) {
  if (!names_a_use(&ranks->transport, "parameter", parameter, ranks->parameter_count, pass))
    return false;
  if (!ranks->parameters[parameter].slice.split) return true;
  misuse(ranks, parameter, "is split over the tensor axis, so only its MLP can use it");
  return false;
}

tilemlp_status tilemlp_acquire(tilemlp_batch *batch, int32_t parameter, tilemlp_pass pass,
                               const void **weights, void **grad) {
  if (weights) *weights = NULL;
  if (grad) *grad = NULL;
  if (!batch) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "batch is null");
  tilemlp_transport *transport = &batch->ranks->transport;
  if (!can_lend(batch->ranks, parameter, pass)) return transport->failure;
  const tilemlp_parameter *one = &batch->ranks->parameters[parameter];
  const use lent = begin_use(batch, parameter, pass);
  if (lent.grad.sum && !lent.grad.add) {
    tilemlp_fill(transport, lent.grad.sum, 0, one->count * tilemlp_dtype_bytes(one->grad_dtype),
                 transport->config.stream);
  }

  /* A carry holds only beside the value that it was split from, which the trainer now changes. */
  if (lent.grad.carry)
    tilemlp_fill(transport, lent.grad.carry, 0, one->count, transport->config.stream);
  if (!weights || (lent.grad.sum && !grad)) {
    tilemlp_note(transport, tilemlp_error(TILEMLP_BAD_ARGUMENT, "the %s pointer for %s is null",
                                          weights ? "grad" : "weights", one->name));
  }
  if (weights) *weights = lent.weights;
  if (grad) *grad = lent.grad.sum;
  return transport->failure;
}

tilemlp_status tilemlp_release(tilemlp_batch *batch, int32_t parameter, tilemlp_pass pass) {
  if (!batch) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "batch is null");
  if (can_lend(batch->ranks, parameter, pass)) end_use(batch, parameter, pass);
  return batch->ranks->transport.failure;
}

/* ---- MLPs ---- */

static tilemlp_status read_args(const tilemlp_batch *batch, const tilemlp_args *given,
                                tilemlp_args *args) {
  const size_t first_size = offsetof(tilemlp_args, stream) + sizeof args->stream;
  TILEMLP_TRY(tilemlp_read_struct(args, sizeof *args, given, first_size, "args"));
  if (args->stream && args->stream != batch->ranks->transport.config.stream) {
    return tilemlp_error(TILEMLP_BAD_ARGUMENT, "args->stream is not config.stream");
  }
  if (args->has_tokens && args->tokens != batch->options.tokens) {
    return tilemlp_error(TILEMLP_BAD_ARGUMENT,
                         "args->tokens is %" PRId64 ", but the micro-batch has %" PRId64,
                         args->tokens, batch->options.tokens);
  }
  args->has_tokens = false;
  args->tokens = 0;
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    if (!args->weights[i] && !args->grads[i] && !args->carries[i]) continue;
    return tilemlp_error(TILEMLP_BAD_ARGUMENT, "args gives %s, which the ranks' runtime holds",
                         tilemlp_param_name((tilemlp_param)i));
  }
  return tilemlp_ok();
}

static void compute_mlp(const tilemlp_batch *batch, const tilemlp_mlp *mlp,
                        const tilemlp_args *args, bool backward) {
  tilemlp_ranks *ranks = batch->ranks;
  tilemlp_transport *transport = &ranks->transport;
  tilemlp_kind *kind = &ranks->kinds.list[mlp->kind];
  const tilemlp_shared_plan *shared = batch->plans[mlp->kind];
  if (!shared)
    tilemlp_blame(transport, mlp->name, tilemlp_error(TILEMLP_BAD_USAGE, "its plan has failed"));
  if (ranks->exchange) {
    ranks->splitter->run(ranks->exchange,
                         &(tilemlp_split_call){mlp->name, kind, shared, batch->tiles,
                                               batch->options.tokens, args, backward});
  } else if (!tilemlp_has_failed(transport)) {
    tilemlp_blame(transport, mlp->name, tilemlp_run_layer(transport, kind, shared, args, backward));
  }
}

tilemlp_status tilemlp_run_mlp(tilemlp_batch *batch, int32_t mlp, tilemlp_pass pass,
                               const tilemlp_args *args) {
  if (!batch) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "batch is null");
  tilemlp_transport *transport = &batch->ranks->transport;
  if (!names_a_use(transport, "mlp", mlp, batch->ranks->mlp_count, pass)) return transport->failure;
  const tilemlp_mlp *layer = &batch->ranks->mlps[mlp];
  tilemlp_args filled;
  tilemlp_blame(transport, layer->name, read_args(batch, args, &filled));
  if (tilemlp_has_failed(transport)) filled = TILEMLP_INIT(tilemlp_args);

  filled.stream = transport->config.stream;
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    if (layer->parameters[i] < 0) continue;
    const use begun = begin_use(batch, layer->parameters[i], pass);
    filled.weights[i] = begun.weights;
    filled.grads[i] = begun.grad.sum;
    filled.carries[i] = begun.grad.carry;
    filled.add_grads[i] = begun.grad.add;
  }
  compute_mlp(batch, layer, &filled, pass == TILEMLP_BACKWARD);
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    if (layer->parameters[i] >= 0) end_use(batch, layer->parameters[i], pass);
  }
  return transport->failure;
}
