/* The tile loop, the same for every program and target. */
#include "../plan/plan.h"

const char *tilemlp_split_at_kept(const tilemlp_call *call, const tilemlp_tile *tile,
                                  tilemlp_step *step) {
  const tilemlp_range all = tile->tokens;
  const int64_t kept = smaller(all.count, larger(call->kept_tokens - all.start, 0));
  tilemlp_tile part = *tile;
  part.tokens.count = part.buffer_tokens.count = kept;
  part.kept = true;
  if (kept > 0) TILEMLP_LAUNCH(step(call, &part));
  part.tokens = (tilemlp_range){all.start + kept, all.count - kept};
  part.buffer_tokens = (tilemlp_range){kept, all.count - kept};
  part.kept = false;
  return kept < all.count ? step(call, &part) : NULL;
}

static tilemlp_tile tile_at(int64_t token, int64_t tokens, int64_t unit, int64_t units) {
  return (tilemlp_tile){{token, tokens}, {unit, units}, {0, tokens}, {0, units}, false, true};
}

static const char *walk_tiles(const tilemlp_call *call, const tilemlp_schedule *schedule,
                              tilemlp_step *step) {
  const int64_t tiles = ceil_div(call->tokens, schedule->rows);
  const int64_t blocks = ceil_div(call->units, schedule->block);
  for (int64_t i = 0; i < tiles * blocks; i++) {
    const int64_t token = (schedule->blocks_outer ? i % tiles : i / blocks) * schedule->rows;
    const int64_t unit = (schedule->blocks_outer ? i / tiles : i % blocks) * schedule->block;
    tilemlp_tile tile = tile_at(token, smaller(schedule->rows, call->tokens - token), unit,
                                smaller(schedule->block, call->units - unit));
    tile.new_units = token == 0 || (blocks > 1 && !schedule->blocks_outer);
    TILEMLP_LAUNCH(step(call, &tile));
  }
  return NULL;
}

static tilemlp_tensor dense_tensor(const void *data, int64_t cols, tilemlp_dtype dtype) {
  return (tilemlp_tensor){(char *)data, cols, tilemlp_dtype_bytes(dtype)};
}

static void find_callers_tensors(tilemlp_call *call) {
  const tilemlp_context *context = call->plan->context;
  const tilemlp_plan_options *options = &call->plan->options;
  const tilemlp_args *args = call->args;
  const tilemlp_dtype dtype = context->layer->dtype;
  const int64_t hidden = context->layer->hidden;
  call->x = dense_tensor(args->x, hidden, dtype);
  call->y = dense_tensor(args->y, hidden, options->partial ? TILEMLP_FP32 : dtype);
  call->dy = dense_tensor(args->dy, hidden, dtype);
  call->dx = dense_tensor(args->dx, hidden, options->dx);
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    call->weights[i] = dense_tensor(args->weights[i], context->shapes[i].cols, dtype);
    call->weights[i].element_bytes = weight_bits(context->layer, i) / 8;
    call->grads[i] = dense_tensor(args->grads[i], context->shapes[i].cols, options->grads[i]);
  }
  const int64_t kept = call->plan->kept_rows;
  if (kept > 0) tilemlp_place_saved(context, kept, args->saved, call->saved);
}

/* With no tokens, every weight's gradient is an empty sum. */
static const char *clear_gradients(const tilemlp_call *call) {
  const tilemlp_context *context = call->plan->context;
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    if (!tilemlp_wants(call, TILEMLP_FOR(i)) || call->args->add_grads[i]) continue;
    const tilemlp_shape shape = context->shapes[i];
    const tilemlp_matrix zeros = {.rows = shape.rows, .cols = shape.cols};
    const tilemlp_sum sum = tilemlp_callers_sum(
        call, i, (tilemlp_matrix){call->grads[i].data, shape.rows, shape.cols, shape.cols, false});
    TILEMLP_LAUNCH(context->layer->target->round_into(&call->queue, &sum, &zeros));
  }
  return NULL;
}

static const char *launch_pass(tilemlp_call *call, bool backward, bool starts) {
  const tilemlp_plan *plan = call->plan;
  const tilemlp_layer *layer = plan->context->layer;
  if (plan->workspace_bytes) {
    char *workspace = call->args->workspace;
    call->queue.staging = workspace + (-(uintptr_t)workspace % TILEMLP_WORKSPACE_ALIGN);
    call->queue.staging_bytes =
        (backward ? &plan->backward_layout : &plan->forward_layout)->staging_bytes;
    call->body = (char *)call->queue.staging + call->queue.staging_bytes;
  }
  if (layer->target->begin) TILEMLP_LAUNCH(layer->target->begin(&call->queue));
  if (call->tokens == 0) return backward ? clear_gradients(call) : NULL;

  tilemlp_schedule schedule = backward ? plan->backward : plan->forward;
  if (!backward && plan->fused && !call->queue.fused) schedule = tilemlp_fallback_schedule(plan);
  tilemlp_place_buffers(plan, &schedule, call->results, call->body, call->buffers);
  call->tile_tokens = schedule.rows;

  const tilemlp_pass *pass = backward ? &layer->backward : &layer->forward;
  const tilemlp_tile all_units = tile_at(0, 0, 0, call->units);
  if (starts && pass->start) TILEMLP_LAUNCH(pass->start(call, &all_units));
  return walk_tiles(call, &schedule, pass->tile);
}

tilemlp_status tilemlp_run_pass(const tilemlp_plan *plan, const tilemlp_args *given, bool backward,
                                bool starts) {
  tilemlp_args args = {0};
  bool fused = false;
  TILEMLP_TRY(tilemlp_check_args(plan, given, backward, &args, &fused));
  tilemlp_call call = {
      .plan = plan,
      .args = &args,
      .queue = {.state = plan->context->device.state, .stream = args.stream, .fused = fused},
      .results = results_of(plan, backward, fused),
      .tokens = args.tokens * larger(plan->context->layer->routes, 1),
      .kept_tokens = plan->kept_rows,
      .units = plan->context->intermediate};
  find_callers_tensors(&call);
  const char *failure = launch_pass(&call, backward, starts);
  if (!failure) return TILEMLP_SUCCESS;
  return tilemlp_fail(TILEMLP_DEVICE_ERROR, "%s %s failed: %s", plan->context->layer->name,
                      backward ? "backward" : "forward", failure);
}

tilemlp_status tilemlp_forward(const tilemlp_plan *plan, const tilemlp_args *args) {
  return tilemlp_run_pass(plan, args, false, true);
}

tilemlp_status tilemlp_backward(const tilemlp_plan *plan, const tilemlp_args *args) {
  return tilemlp_run_pass(plan, args, true, true);
}
