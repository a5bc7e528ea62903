/* Which FP8 copies a pass needs, and where they lie. Tensor cores read FP8 only along the summed
 * axis, so a view has one copy for each axis that a step sums it over. */
#include "tilemlp_internal.h"

const tilemlp_copy *tilemlp_find_copy(const tilemlp_layout *layout, const tilemlp_view *view,
                                      tilemlp_axis depth) {
  for (const tilemlp_copy *copy = layout->copies; copy < layout->copies + layout->copy_count;
       copy++) {
    if (copy->view == view && copy->depth == depth) return copy;
  }
  return NULL;
}

static void need_copy(tilemlp_layout *layout, const tilemlp_view *view, tilemlp_axis rows,
                      const tilemlp_view *partner) {
  const tilemlp_axis depth = tilemlp_summed_axis(view, rows);
  if (tilemlp_find_copy(layout, view, depth)) return;
  layout->copies[layout->copy_count++] =
      (tilemlp_copy){.view = view, .partner = partner, .rows = rows, .depth = depth};
}

/* Backward casts the projections' factors even where G and U were kept, for their scales. */
static bool reads_copies(const tilemlp_plan *plan, bool backward, const tilemlp_step *step) {
  switch (step->stage) {
  case TILEMLP_STAGE_PROJECT:
    return !backward || plan->needs_value || plan->needs_pre_grad;
  case TILEMLP_STAGE_OUTPUT:
    return !backward;
  case TILEMLP_STAGE_BACKPROJECT:
    return backward && plan->needs_pre_grad;
  default:
    return backward && tilemlp_wanted(plan, step) &&
           (step->stage == TILEMLP_STAGE_GRADIENT || tilemlp_has_units(step->out));
  }
}

static void list_copies(const tilemlp_plan *plan, bool backward, tilemlp_layout *layout) {
  const tilemlp_layer *layer = plan->context->layer;
  for (const tilemlp_step *step = layer->steps; step < layer->steps + layer->step_count; step++) {
    if (!reads_copies(plan, backward, step)) continue;
    for (int i = 0; i < tilemlp_term_count(step); i++) {
      const tilemlp_view *left = step->terms[i][0];
      const tilemlp_view *right = step->terms[i][1];
      need_copy(layout, left, right ? step->out->rows : step->out->cols, right);
      if (right) need_copy(layout, right, step->out->cols, left);
    }
  }
}

const tilemlp_view *tilemlp_value_grad_host(const tilemlp_context *context, int half) {
  if (half >= context->pre_per_unit) return context->backproject->out;
  const tilemlp_step *step = context->layer->steps;
  while (step->out->source != TILEMLP_SOURCE_DX) step++;
  return step->terms[half % context->projections][0];
}

/* A weight's copy is whole, so that it is cast once per call. The others hold one tile. */
int64_t tilemlp_place_copies(const tilemlp_plan *plan, bool backward, int64_t rows, int64_t units,
                             tilemlp_layout *layout) {
  const tilemlp_context *context = plan->context;
  const tilemlp_layer *layer = context->layer;
  const int64_t tokens = tilemlp_round_up(rows, TILEMLP_FP8_GRAIN);
  const bool stores_value_grad =
      backward && plan->needs_pre_grad && plan->kept_rows < plan->options.tokens;
  list_copies(plan, backward, layout);
  for (int half = 0; stores_value_grad && half < 2; half++) {
    need_copy(layout, tilemlp_value_grad_host(context, half), TILEMLP_AXIS_TOKENS, NULL);
  }

  int64_t end = 0;
  for (tilemlp_copy *copy = layout->copies; copy < layout->copies + layout->copy_count; copy++) {
    const bool whole = copy->view->source == TILEMLP_SOURCE_WEIGHT;
    const int64_t width = whole ? context->intermediate : units;
    copy->offset = end;
    copy->stride = tilemlp_extent(layer, copy->depth, tokens, width);
    end += tilemlp_extent(layer, copy->rows, tokens, width) * copy->stride;
  }
  layout->scales_offset = end;
  const int64_t floats = TILEMLP_FP8_GRAIN + (TILEMLP_HIDDEN_VECTORS * layer->hidden) +
                         (TILEMLP_SCALES_VECTORS * (context->intermediate + tokens));
  return end + (floats * (int64_t)sizeof(float));
}
