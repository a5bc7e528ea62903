/* The tile loop, the same for every spec and target. Functions that return a string return NULL,
 * or the target's reason for failing. */
#include "tilemlp_internal.h"

static bool is_kept(const tilemlp_call *call, const tilemlp_tile *tile) {
  return tile->row < call->plan->kept_rows;
}

static void resolve_projections(const tilemlp_call *call, const tilemlp_tile *tile,
                                tilemlp_product *project) {
  const tilemlp_context *context = call->plan->context;
  for (int i = 0; i < context->projections; i++) {
    project[i] = tilemlp_resolve_step(call, tile, context->project[i]);
  }
}

/* X -> A, and G and U too where they are kept. */
static const char *activate(const tilemlp_call *call, const tilemlp_tile *tile) {
  tilemlp_product project[TILEMLP_MAX_PROJECTIONS];
  resolve_projections(call, tile, project);
  tilemlp_pointwise pointwise = tilemlp_resolve_pointwise(call, tile);
  if (call->queue.fused) {
    if (!is_kept(call, tile)) pointwise.pre[0].data = pointwise.pre[1].data = NULL;
    return call->target->fused_activate(&call->queue, project, &pointwise);
  }
  TILEMLP_STEP(call->target->multiply(&call->queue, project, call->plan->context->projections));
  return call->target->activate(&call->queue, &pointwise);
}

/* X, dY -> A, dG, dU: those of them that a wanted gradient needs. */
static const char *activate_grad(const tilemlp_call *call, const tilemlp_tile *tile) {
  const bool kept = is_kept(call, tile);
  tilemlp_pointwise pointwise = tilemlp_resolve_pointwise(call, tile);
  if (!call->plan->needs_pre_grad) {
    return kept ? call->target->activate(&call->queue, &pointwise) : activate(call, tile);
  }
  if (!call->plan->needs_value) pointwise.value.data = NULL;

  tilemlp_product products[1 + TILEMLP_MAX_PROJECTIONS];
  products[0] = tilemlp_resolve_step(call, tile, call->plan->context->backproject);
  resolve_projections(call, tile, products + 1);
  if (call->queue.fused) {
    return call->target->fused_activate_grad(&call->queue, kept ? NULL : products + 1, products,
                                             &pointwise);
  }
  const int count = kept ? 1 : 1 + call->plan->context->projections;
  TILEMLP_STEP(call->target->multiply(&call->queue, products, count));
  return call->target->activate_grad(&call->queue, &pointwise);
}

/* Runs a stage on a tile's kept rows, then on the rest. */
static const char *split_at_kept(const tilemlp_call *call, const tilemlp_tile *tile,
                                 const char *(*stage)(const tilemlp_call *, const tilemlp_tile *)) {
  tilemlp_tile part = *tile;
  part.rows = tilemlp_min(tile->rows, tilemlp_max(call->plan->kept_rows - tile->row, 0));
  if (part.rows) TILEMLP_STEP(stage(call, &part));
  part.row += part.rows;
  part.buffer_row += part.rows;
  part.rows = tile->rows - part.rows;
  return part.rows ? stage(call, &part) : NULL;
}

/* One tile's share of a gradient: where it is added, and what is left to do if it is the last. */
typedef struct share {
  tilemlp_sum sum;
  bool settles; /* `sum` is a finished accumulator, to be rounded into `gradient` */
  tilemlp_sum gradient;
} share;

static share find_share(const tilemlp_call *call, const tilemlp_tile *tile,
                        const tilemlp_step *step) {
  const tilemlp_plan *plan = call->plan;
  const bool over_units = step->out->rows == TILEMLP_AXIS_TOKENS;
  const bool opens = over_units ? tile->unit == 0 : tile->row == 0;
  const bool closes = over_units ? tile->unit + tile->units == plan->context->intermediate
                                 : tile->row + tile->rows == plan->options.tokens;
  const int scratch_bytes = plan->layout.sums[step - plan->context->layer->steps].bytes;
  const tilemlp_matrix scratch = tilemlp_resolve_open_sum(call, tile, step);
  tilemlp_sum sum = tilemlp_resolve_gradient(call, tile, step);
  if (scratch_bytes == 4) {
    return (share){{.out = scratch, .fp32 = true, .add = !opens}, closes, sum};
  }
  sum.add = sum.add || !opens;
  if (scratch_bytes == 1) {
    sum.carry = scratch.data;
    sum.carry_stride = scratch.stride;
    sum.read_carry = !opens;
    sum.write_carry = !closes;
  }
  return (share){.sum = sum};
}

static const char *sum_bias(const tilemlp_call *call, const tilemlp_tile *tile,
                            const tilemlp_step *step, const tilemlp_sum *sum) {
  const tilemlp_view *view = step->terms[0][0];
  if (call->plan->context->layer->fp8 && tilemlp_has_units(view)) {
    const tilemlp_matrix copy = tilemlp_resolve_copy(call, tile, view, TILEMLP_AXIS_TOKENS);
    const float *fold = tilemlp_resolve_fold(call, tile, view, TILEMLP_AXIS_TOKENS);
    return call->target->sum_copy_rows(&call->queue, sum, &copy, fold, step->bias_scale);
  }
  const tilemlp_matrix in = tilemlp_resolve(call, tile, view);
  return call->target->sum_columns(&call->queue, sum, &in, step->bias_scale);
}

/* The products go to the target together, so that it can fill one's last wave with another. */
static const char *add_gradients(const tilemlp_call *call, const tilemlp_tile *tile) {
  const tilemlp_layer *layer = call->plan->context->layer;
  tilemlp_product products[TILEMLP_MAX_PRODUCTS];
  share shares[TILEMLP_MAX_STEPS];
  int product_count = 0;
  int share_count = 0;
  for (const tilemlp_step *step = layer->steps; step < layer->steps + layer->step_count; step++) {
    if (tilemlp_wanted(call->plan, step) == TILEMLP_NONE) continue;
    const bool is_bias = step->stage == TILEMLP_STAGE_BIAS_GRADIENT;

    /* The down bias is the same in every block. */
    if (is_bias && !tilemlp_has_units(step->out) && tile->unit > 0) continue;
    const share *next = &shares[share_count];
    shares[share_count++] = find_share(call, tile, step);
    if (is_bias) {
      TILEMLP_STEP(sum_bias(call, tile, step, &next->sum));
    } else {
      products[product_count] = tilemlp_resolve_step(call, tile, step);
      products[product_count++].sum = next->sum;
    }
  }
  if (product_count) TILEMLP_STEP(call->target->multiply(&call->queue, products, product_count));
  for (const share *one = shares; one < shares + share_count; one++) {
    if (one->settles)
      TILEMLP_STEP(call->target->settle(&call->queue, &one->gradient, &one->sum.out));
  }
  return NULL;
}

/* With no tokens, every weight gradient is an empty sum. */
static const char *clear_gradients(const tilemlp_call *call) {
  const tilemlp_layer *layer = call->plan->context->layer;
  const tilemlp_tile all = {.units = call->plan->context->intermediate};
  for (const tilemlp_step *step = layer->steps; step < layer->steps + layer->step_count; step++) {
    if (step->out->source != TILEMLP_SOURCE_GRAD || !tilemlp_wanted(call->plan, step)) continue;
    const tilemlp_sum sum = tilemlp_resolve_gradient(call, &all, step);
    const tilemlp_matrix zeros = {.rows = sum.out.rows, .cols = sum.out.cols};
    if (!sum.add) TILEMLP_STEP(call->target->settle(&call->queue, &sum, &zeros));
  }
  return NULL;
}

/* In FP8, a tile's first block casts its tokens, and the first tile all of the weights. Their
 * copies and scales have a place of their own in the body, which nothing else in a pass writes. */
static const char *cast_inputs(const tilemlp_call *call, const tilemlp_tile *tile) {
  if (call->layout->copy_count == 0 || tile->unit > 0) return NULL;
  const tilemlp_tile all = {.units = call->plan->context->intermediate};
  if (tile->row == 0 && !call->weights_are_cast) {
    TILEMLP_STEP(tilemlp_cast_inputs(call, &all, TILEMLP_AXIS_UNITS));
  }
  return tilemlp_cast_inputs(call, tile, TILEMLP_AXIS_TOKENS);
}

static const char *forward(tilemlp_call *call) {
  const tilemlp_plan *plan = call->plan;
  const tilemlp_context *context = plan->context;
  const int64_t tokens = plan->options.tokens;
  if (tokens == 0) return NULL;

  /* A call that falls back from the fused path needs more per row, so it takes fewer rows. */
  const int64_t row_bytes = tilemlp_forward_row_bytes(context, call->queue.fused);
  const int64_t room = plan->workspace_bytes - call->queue.staging_bytes - TILEMLP_WORKSPACE_ALIGN;
  const int64_t rows =
      context->layer->fp8 ? plan->forward_rows : tilemlp_min(plan->forward_rows, room / row_bytes);
  const int64_t pre_bytes = tilemlp_pre_row_bytes(context, context->intermediate);
  call->buffer_rows = rows;
  call->buffer_units = context->intermediate;
  call->value_offset = row_bytes > pre_bytes ? rows * pre_bytes : 0;

  for (int64_t row = 0; row < tokens; row += rows) {
    const tilemlp_tile tile = {
        .row = row, .rows = tilemlp_min(rows, tokens - row), .units = context->intermediate};
    TILEMLP_STEP(cast_inputs(call, &tile));
    TILEMLP_STEP(split_at_kept(call, &tile, activate));
    const tilemlp_product output = tilemlp_resolve_step(call, &tile, context->output);
    TILEMLP_STEP(call->target->multiply(&call->queue, &output, 1));
  }
  return NULL;
}

static const char *backward(tilemlp_call *call) {
  const tilemlp_plan *plan = call->plan;
  const tilemlp_schedule *schedule = &plan->schedule;
  const int64_t tokens = plan->options.tokens;
  const int64_t units = plan->context->intermediate;
  if (tokens == 0) return clear_gradients(call);

  call->buffer_rows = schedule->rows;
  call->buffer_units = schedule->block;
  call->value_offset = schedule->rows * tilemlp_pre_row_bytes(plan->context, schedule->block);

  const int64_t tiles = tilemlp_ceil_div(tokens, schedule->rows);
  const int64_t blocks = tilemlp_ceil_div(units, schedule->block);
  for (int64_t i = 0; i < tiles * blocks; i++) {
    const int64_t row = (schedule->blocks_outer ? i % tiles : i / blocks) * schedule->rows;
    const int64_t unit = (schedule->blocks_outer ? i / tiles : i % blocks) * schedule->block;
    const tilemlp_tile tile = {.row = row,
                               .rows = tilemlp_min(schedule->rows, tokens - row),
                               .unit = unit,
                               .units = tilemlp_min(schedule->block, units - unit)};
    TILEMLP_STEP(cast_inputs(call, &tile));
    if (plan->needs_value || plan->needs_pre_grad)
      TILEMLP_STEP(split_at_kept(call, &tile, activate_grad));
    TILEMLP_STEP(add_gradients(call, &tile));
  }
  return NULL;
}

static tilemlp_status run(const tilemlp_plan *plan, const tilemlp_args *args, bool is_backward,
                          bool weights_are_cast) {
  tilemlp_call call = {.plan = plan, .args = args, .weights_are_cast = weights_are_cast};
  TILEMLP_TRY(tilemlp_check_args(plan, args, is_backward, &call.queue.fused));
  call.target = plan->context->layer->target;
  call.layout = is_backward ? &plan->layout : &plan->forward_layout;
  call.queue.state = plan->context->device.state;
  call.queue.stream = args->stream;
  if (plan->workspace_bytes) {
    char *start = (char *)args->workspace + (-(uintptr_t)args->workspace % TILEMLP_WORKSPACE_ALIGN);
    call.queue.staging = start;
    call.queue.staging_bytes = call.layout->staging_bytes;
    call.body = start + call.queue.staging_bytes;
  }

  const char *failure = call.target->begin ? call.target->begin(&call.queue) : NULL;
  if (!failure) failure = is_backward ? backward(&call) : forward(&call);
  if (!failure) return tilemlp_ok();
  return tilemlp_fail(TILEMLP_DEVICE_ERROR, "%s %s failed: %s", plan->context->layer->name,
                      is_backward ? "backward" : "forward", failure);
}

tilemlp_status tilemlp_forward(const tilemlp_plan *plan, const tilemlp_args *args) {
  return run(plan, args, false, false);
}

tilemlp_status tilemlp_backward(const tilemlp_plan *plan, const tilemlp_args *args) {
  return run(plan, args, true, false);
}

tilemlp_status tilemlp_continue_pass(const tilemlp_plan *plan, const tilemlp_args *args,
                                     bool backward) {
  return run(plan, args, backward, true);
}
