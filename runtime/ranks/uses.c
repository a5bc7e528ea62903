/* Counts the uses of each parameter, so that its gradient leaves with the last. A use that is wrong
 * for the moment fails the step but still goes ahead, as it will on the other ranks. */
#include "internal.h"

#include <string.h>

static int32_t find_awaited(const tilemlp_batch *batch, int32_t parameter) {
  int32_t i = batch->awaited_count - 1;
  while (i >= 0 && batch->awaited[i] != parameter) i--;
  return i;
}

static void misuse(tilemlp_ranks *ranks, int32_t parameter, const char *what) {
  tilemlp_note(ranks,
               tilemlp_error(TILEMLP_BAD_USAGE, "%s %s", ranks->parameters[parameter].name, what));
}

static void count_forward(tilemlp_batch *batch, int32_t parameter) {
  tilemlp_ranks *ranks = batch->ranks;
  if (ranks->in_backward == batch) {
    misuse(ranks, parameter, "has a forward after backward has begun: pass TILEMLP_REPLAY");
  }
  int32_t *list = tilemlp_grow(ranks, batch->awaited, batch->awaited_count, sizeof *list);
  if (!list) return;
  batch->awaited = list;
  list[batch->awaited_count++] = parameter;
}

static void count_backward(tilemlp_batch *batch, int32_t parameter) {
  tilemlp_ranks *ranks = batch->ranks;
  if (ranks->in_backward && ranks->in_backward != batch) {
    misuse(ranks, parameter, "has a backward before another micro-batch's backward is finished");
  }
  ranks->in_backward = batch;
  const int32_t at = find_awaited(batch, parameter);
  if (at < 0) {
    misuse(ranks, parameter, "has a backward that no forward of this micro-batch is waiting for");
    return;
  }
  batch->awaited_count--;
  memmove(batch->awaited + at, batch->awaited + at + 1,
          (size_t)(batch->awaited_count - at) * sizeof *batch->awaited);
}

tilemlp_use tilemlp_begin_use(tilemlp_batch *batch, int32_t parameter, tilemlp_pass pass) {
  tilemlp_ranks *ranks = batch->ranks;
  tilemlp_parameter *one = &ranks->parameters[parameter];
  tilemlp_mix(ranks, TILEMLP_TOPIC_CALLS, ((uint64_t)parameter * 8) + pass);
  if (pass == TILEMLP_FORWARD && !batch->options.evaluation) count_forward(batch, parameter);
  if (pass == TILEMLP_BACKWARD) count_backward(batch, parameter);
  one->uses[pass]++;
  ranks->groups[one->group].running++;

  tilemlp_use use = {.weights = one->weights};
  if (ranks->config.fsdp) {
    tilemlp_enter_group(batch, one->group, pass);
    use.weights = one->gathered ? one->gathered->data : NULL;
  }
  if (pass == TILEMLP_BACKWARD) tilemlp_open_gradient(ranks, one, &use);
  return use;
}

void tilemlp_end_use(tilemlp_batch *batch, int32_t parameter, tilemlp_pass pass) {
  tilemlp_ranks *ranks = batch->ranks;
  tilemlp_parameter *one = &ranks->parameters[parameter];
  tilemlp_mix(ranks, TILEMLP_TOPIC_CALLS, ((uint64_t)parameter * 8) + 4 + pass);
  if (one->uses[pass] == 0) {
    misuse(ranks, parameter, "is released, but is not acquired for this pass");
    return;
  }
  one->uses[pass]--;
  ranks->groups[one->group].running--;
  if (pass == TILEMLP_BACKWARD && one->uses[pass] == 0 && find_awaited(batch, parameter) < 0) {
    tilemlp_emit(batch, one);
  }
}

static bool is_known(tilemlp_pass pass) {
  return pass == TILEMLP_FORWARD || pass == TILEMLP_REPLAY || pass == TILEMLP_BACKWARD;
}

/* Notes and refuses a call that does not say which use is meant. */
static bool accept(tilemlp_ranks *ranks, const char *name, int32_t number, int32_t count,
                   tilemlp_pass pass) {
  if (!is_known(pass)) {
    tilemlp_note(ranks, tilemlp_error(TILEMLP_BAD_ARGUMENT, "pass is unknown: %d", (int)pass));
    return false;
  }
  return tilemlp_note(ranks, tilemlp_check_number(name, number, count)).code == TILEMLP_OK;
}

/* ---- A trainer's own parameters ---- */

static bool can_lend(tilemlp_ranks *ranks, int32_t parameter, tilemlp_pass pass) {
  if (!accept(ranks, "parameter", parameter, ranks->parameter_count, pass)) return false;
  if (!ranks->parameters[parameter].slice.split) return true;
  misuse(ranks, parameter, "is split over the tensor axis, so only its MLP can use it");
  return false;
}

tilemlp_status tilemlp_acquire(tilemlp_batch *batch, int32_t parameter, tilemlp_pass pass,
                               const void **weights, void **grad) {
  if (weights) *weights = NULL;
  if (grad) *grad = NULL;
  if (!batch) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "batch is null");
  tilemlp_ranks *ranks = batch->ranks;
  if (!can_lend(ranks, parameter, pass)) return ranks->failure;
  const tilemlp_parameter *one = &ranks->parameters[parameter];
  const tilemlp_use use = tilemlp_begin_use(batch, parameter, pass);
  if (use.grad && !use.add) {
    tilemlp_fill(ranks, use.grad, 0, one->count * tilemlp_dtype_bytes(one->grad_dtype),
                 ranks->config.stream);
  }
  if (!weights || (use.grad && !grad)) {
    tilemlp_note(ranks, tilemlp_error(TILEMLP_BAD_ARGUMENT, "the %s pointer for %s is null",
                                      weights ? "grad" : "weights", one->name));
  }
  if (weights) *weights = use.weights;
  if (grad) *grad = use.grad;
  return ranks->failure;
}

tilemlp_status tilemlp_release(tilemlp_batch *batch, int32_t parameter, tilemlp_pass pass) {
  if (!batch) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "batch is null");
  if (can_lend(batch->ranks, parameter, pass)) tilemlp_end_use(batch, parameter, pass);
  return batch->ranks->failure;
}

/* ---- MLPs ---- */

static tilemlp_status check_args(const tilemlp_ranks *ranks, const tilemlp_args *args) {
  TILEMLP_TRY(tilemlp_check_size(args, sizeof *args, "args"));
  if (args->stream && args->stream != ranks->config.stream) {
    return tilemlp_error(TILEMLP_BAD_ARGUMENT, "args->stream is not config.stream");
  }
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    if (!args->weights[i] && !args->grads[i]) continue;
    return tilemlp_error(TILEMLP_BAD_ARGUMENT, "args gives %s, which the ranks' runtime holds",
                         tilemlp_param_name((tilemlp_param)i));
  }
  return tilemlp_ok();
}

void tilemlp_blame(tilemlp_ranks *ranks, const tilemlp_mlp *mlp, tilemlp_status status) {
  if (status.code == TILEMLP_OK) return;
  tilemlp_note(ranks, tilemlp_error(status.code, "%s: %s", mlp->name, status.message));
}

static void compute(tilemlp_batch *batch, const tilemlp_mlp *mlp, const tilemlp_args *args,
                    bool backward) {
  const tilemlp_shared_plan *shared = batch->plans[mlp->kind];
  if (!shared) {
    tilemlp_blame(batch->ranks, mlp, tilemlp_error(TILEMLP_BAD_USAGE, "its plan has failed"));
  }
  if (tilemlp_is_split(batch->ranks)) {
    tilemlp_run_split(batch, mlp, args, backward);
  } else if (!tilemlp_has_failed(batch->ranks)) {
    tilemlp_blame(batch->ranks, mlp,
                  (backward ? tilemlp_backward : tilemlp_forward)(shared->plan, args));
  }
}

tilemlp_status tilemlp_run_mlp(tilemlp_batch *batch, int32_t mlp, tilemlp_pass pass,
                               const tilemlp_args *args) {
  if (!batch) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "batch is null");
  tilemlp_ranks *ranks = batch->ranks;
  if (!accept(ranks, "mlp", mlp, ranks->mlp_count, pass)) return ranks->failure;
  const tilemlp_mlp *layer = &ranks->mlps[mlp];
  tilemlp_blame(ranks, layer, check_args(ranks, args));

  tilemlp_args filled = tilemlp_has_failed(ranks) ? TILEMLP_INIT(tilemlp_args) : *args;
  filled.stream = ranks->config.stream;
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    if (layer->parameters[i] < 0) continue;
    const tilemlp_use use = tilemlp_begin_use(batch, layer->parameters[i], pass);
    filled.weights[i] = use.weights;
    filled.grads[i] = use.grad;
    filled.add_grads[i] = use.add;
  }
  compute(batch, layer, &filled, pass == TILEMLP_BACKWARD);
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    if (layer->parameters[i] >= 0) tilemlp_end_use(batch, layer->parameters[i], pass);
  }
  return ranks->failure;
}
