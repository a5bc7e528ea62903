/* What a schedule needs of the workspace, and where each part lies. */
#include "tilemlp_internal.h"

int64_t tilemlp_buffer_stride(int64_t cols) {
  return tilemlp_round_up(cols, 8);
}

int64_t tilemlp_value_row_bytes(const tilemlp_context *context, int64_t units) {
  return tilemlp_buffer_stride(units) * tilemlp_dtype_bytes(context->layer->dtype);
}

int64_t tilemlp_pre_row_bytes(const tilemlp_context *context, int64_t units) {
  return context->pre_per_unit * tilemlp_value_row_bytes(context, units);
}

/* The fused path writes only A. The library writes A over G, unless G's rows hold pairs. */
int64_t tilemlp_forward_row_bytes(const tilemlp_context *context, bool fused) {
  const int64_t value = tilemlp_value_row_bytes(context, context->intermediate);
  const bool paired = context->pre_per_unit > context->projections;
  return fused ? value : (context->pre_per_unit + paired) * value;
}

int64_t tilemlp_contributions(const tilemlp_plan *plan, const tilemlp_schedule *schedule,
                              const tilemlp_step *step) {
  if (step->out->rows == TILEMLP_AXIS_TOKENS) {
    return tilemlp_ceil_div(plan->context->intermediate, schedule->block);
  }
  return tilemlp_ceil_div(plan->options.tokens, schedule->rows);
}

/* A sum is open along the whole of the inner loop's axis, and one step of the outer loop's. */
tilemlp_shape tilemlp_open_shape(const tilemlp_plan *plan, const tilemlp_schedule *schedule,
                                 const tilemlp_view *view) {
  const tilemlp_layer *layer = plan->context->layer;
  const int64_t rows = schedule->blocks_outer ? plan->options.tokens : schedule->rows;
  const int64_t units = schedule->blocks_outer ? schedule->block : plan->context->intermediate;
  return (tilemlp_shape){tilemlp_extent(layer, view->rows, rows, units),
                         tilemlp_extent(layer, view->cols, rows, units)};
}

/* Staging grows with the body, so that a small budget is not spent on it. The fused path needs it
 * only for its counters, and for calls that fall back to the library. */
static void add_staging(const tilemlp_plan *plan, tilemlp_layout *layout, int64_t body_bytes) {
  const tilemlp_machine *machine = tilemlp_plan_machine(plan);
  const int64_t share = body_bytes / (plan->fused ? 64 : 8);
  const int64_t bytes = tilemlp_max(machine->min_staging, tilemlp_min(share, machine->max_staging));
  layout->staging_bytes = tilemlp_round_up(bytes, TILEMLP_WORKSPACE_ALIGN);

  /* The last term lets the caller's pointer have any alignment. */
  layout->total_bytes = layout->staging_bytes + body_bytes + TILEMLP_WORKSPACE_ALIGN;
}

tilemlp_layout tilemlp_forward_layout(const tilemlp_plan *plan, int64_t rows) {
  tilemlp_layout layout = {0};
  if (plan->context->layer->fp8) {
    const int64_t units = plan->context->intermediate;
    add_staging(plan, &layout, tilemlp_place_copies(plan, false, rows, units, &layout));
    return layout;
  }
  const int64_t fallback_row = tilemlp_forward_row_bytes(plan->context, false);
  const int64_t buffers = rows * tilemlp_forward_row_bytes(plan->context, plan->fused);
  add_staging(plan, &layout, tilemlp_max(buffers, fallback_row));
  return layout;
}

tilemlp_layout tilemlp_backward_layout(const tilemlp_plan *plan, const tilemlp_schedule *schedule) {
  const tilemlp_context *context = plan->context;
  tilemlp_layout layout = {0};
  int64_t end = 0;
  if (context->layer->fp8) {
    end = tilemlp_place_copies(plan, true, schedule->rows, schedule->block, &layout);
  } else if (plan->needs_value || plan->needs_pre_grad) {
    end = schedule->rows * (tilemlp_pre_row_bytes(context, schedule->block) +
                            tilemlp_value_row_bytes(context, schedule->block));
  }
  for (int i = 0; i < context->layer->step_count; i++) {
    const tilemlp_step *step = &context->layer->steps[i];
    if (tilemlp_dtype_bytes(tilemlp_wanted(plan, step)) != 2) continue;
    if (tilemlp_contributions(plan, schedule, step) < 2) continue;
    const tilemlp_shape shape = tilemlp_open_shape(plan, schedule, step->out);
    tilemlp_open_sum *sum = &layout.sums[i];
    sum->bytes = step->stage == TILEMLP_STAGE_BIAS_GRADIENT ? 4 : schedule->sum_bytes;
    sum->offset = tilemlp_round_up(end, TILEMLP_WORKSPACE_ALIGN);
    end = sum->offset + (shape.rows * shape.cols * sum->bytes);
  }
  add_staging(plan, &layout, end);
  return layout;
}
