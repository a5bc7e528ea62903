/* FP8 in one call: finds the copies and their scales, and has the inputs cast.
 *
 * X, dY and the weights are cast twice over. Summed over hidden, they come first, and their norms
 * set the scales of A, dG and dU. Summed over tokens or units, they meet one of those three, whose
 * scales along that axis they take on before they are rounded. */
#include "tilemlp_internal.h"

/* The scales are `largest`, the vectors along hidden, those along units, and those along tokens. */
static float *hidden_vector(const tilemlp_call *call, int index) {
  void *first = call->body + call->layout->scales_offset;
  return (float *)first + TILEMLP_FP8_GRAIN + (index * call->plan->context->layer->hidden);
}

/* The projection that a weight belongs to, or -1. */
static int projection_of(const tilemlp_context *context, const tilemlp_view *weight) {
  if (context->project[0]->terms[0][1] == weight) return 0;
  return context->projections > 1 && context->project[1]->terms[0][1] == weight ? 1 : -1;
}

static int tied_down(const tilemlp_context *context) {
  return projection_of(context, context->backproject->terms[0][1]);
}

/* A vector of pairs takes the room of both projections'. */
static tilemlp_scales scales_along(const tilemlp_call *call, const tilemlp_tile *tile,
                                   tilemlp_axis axis) {
  const tilemlp_context *context = call->plan->context;
  const bool of_units = axis != TILEMLP_AXIS_TOKENS;
  const int64_t units = context->intermediate;
  const int64_t pitch = of_units ? units : tilemlp_round_up(call->buffer_rows, TILEMLP_FP8_GRAIN);
  const int64_t start = of_units ? tile->unit : tile->buffer_row;
  const int64_t spread = of_units ? context->pre_per_unit / context->projections : 1;
  float *first = hidden_vector(call, TILEMLP_HIDDEN_VECTORS);
  if (!of_units) first += TILEMLP_SCALES_VECTORS * units;

  tilemlp_scales scales = {.count = of_units ? tile->units : tile->rows,
                           .value = first + start,
                           .value_cast = first + pitch + start,
                           .largest = hidden_vector(call, 0) - TILEMLP_FP8_GRAIN};
  for (int i = 0; i < (of_units ? context->projections : 1); i++) {
    const tilemlp_view *bias = context->project[i]->bias;
    scales.project[i] = first + ((2 + i) * pitch) + (spread * start);
    scales.project_norms[i] = scales.project[i] + (2 * pitch);
    scales.pre_grad[i] = scales.project[i] + (4 * pitch);
    scales.pre_grad_cast[i] = scales.project[i] + (6 * pitch);
    if (of_units && bias) scales.biases[i] = tilemlp_resolve(call, tile, bias).data;
  }
  if (tilemlp_find_copy(call->layout, context->backproject->terms[0][0], TILEMLP_AXIS_HIDDEN)) {
    const int tie = of_units ? tied_down(context) : -1;
    scales.backproject = tie < 0 ? first + (10 * pitch) + start : scales.project[tie];
    scales.backproject_norms = tie < 0 ? scales.backproject + pitch : scales.project_norms[tie];
  }
  return scales;
}

typedef struct vectors {
  float *scales, *norms;
} vectors;

/* The terms of a sum share their scales: the weights in dX, and X and dY in a tied gradient. */
static vectors vectors_of(const tilemlp_call *call, const tilemlp_tile *tile,
                          const tilemlp_view *view, tilemlp_axis axis) {
  const tilemlp_context *context = call->plan->context;
  if (axis == TILEMLP_AXIS_HIDDEN) {
    const bool own = view->source == TILEMLP_SOURCE_DY && tied_down(context) < 0;
    return (vectors){hidden_vector(call, view->source == TILEMLP_SOURCE_WEIGHT ? 0 : 1 + own),
                     NULL};
  }
  const tilemlp_scales scales = scales_along(call, tile, axis);
  if (view->source == TILEMLP_SOURCE_VALUE_GRAD) return (vectors){NULL, NULL};
  if (view->source == TILEMLP_SOURCE_VALUE) return (vectors){scales.value, NULL};
  if (view->source == TILEMLP_SOURCE_PRE_GRAD) {
    return (vectors){scales.pre_grad[axis == TILEMLP_AXIS_TOKENS ? 0 : view->index], NULL};
  }
  const int index = view->source == TILEMLP_SOURCE_X ? 0 : projection_of(context, view);
  if (index < 0) return (vectors){scales.backproject, scales.backproject_norms};
  return (vectors){scales.project[index], scales.project_norms[index]};
}

static tilemlp_matrix part_of(const tilemlp_call *call, const tilemlp_tile *tile,
                              const tilemlp_copy *copy) {
  const tilemlp_layer *layer = call->plan->context->layer;
  const tilemlp_view *view = copy->view;
  const tilemlp_axis depth = copy->depth;
  const int64_t unit = view->source == TILEMLP_SOURCE_WEIGHT ? tile->unit : 0;
  const int64_t row = tilemlp_axis_start(copy->rows, tile->buffer_row, unit);
  const int64_t col = tilemlp_axis_start(depth, tile->buffer_row, unit);
  return (tilemlp_matrix){.data = call->body + copy->offset + (row * copy->stride) +
                                  (col * TILEMLP_FP8_BAND),
                          .rows = tilemlp_extent(layer, copy->rows, tile->rows, tile->units),
                          .cols = tilemlp_extent(layer, depth, tile->rows, tile->units),
                          .stride = copy->stride,
                          .scales = vectors_of(call, tile, view, copy->rows).scales};
}

tilemlp_matrix tilemlp_resolve_copy(const tilemlp_call *call, const tilemlp_tile *tile,
                                    const tilemlp_view *view, tilemlp_axis depth) {
  const tilemlp_copy *copy = tilemlp_find_copy(call->layout, view, depth);
  return copy ? part_of(call, tile, copy) : (tilemlp_matrix){0};
}

const float *tilemlp_resolve_fold(const tilemlp_call *call, const tilemlp_tile *tile,
                                  const tilemlp_view *view, tilemlp_axis depth) {
  return vectors_of(call, tile, view, depth).scales;
}

static tilemlp_matrix kept_sums(const tilemlp_call *call, const tilemlp_tile *tile,
                                const tilemlp_view *pre) {
  const tilemlp_plan *plan = call->plan;
  const tilemlp_layer *layer = plan->context->layer;
  if (tile->row >= plan->kept_rows) return (tilemlp_matrix){0};
  const int64_t stride = tilemlp_extent(layer, pre->cols, 0, plan->context->intermediate);
  const int64_t row =
      (pre->index * tilemlp_round_up(plan->kept_rows, TILEMLP_FP8_GRAIN)) + tile->row;
  const int64_t col = tilemlp_axis_start(pre->cols, 0, tile->unit);
  return (tilemlp_matrix){.data = (uint16_t *)call->args->saved + (row * stride) +
                                  (col * TILEMLP_FP8_GRAIN),
                          .rows = tile->rows,
                          .cols = tilemlp_extent(layer, pre->cols, 0, tile->units),
                          .stride = stride};
}

tilemlp_pointwise tilemlp_resolve_fp8_pointwise(const tilemlp_call *call,
                                                const tilemlp_tile *tile) {
  const tilemlp_context *context = call->plan->context;
  tilemlp_pointwise pointwise = {.rows = tile->rows,
                                 .units = tile->units,
                                 .token_scales = scales_along(call, tile, TILEMLP_AXIS_TOKENS),
                                 .unit_scales = scales_along(call, tile, TILEMLP_AXIS_UNITS)};
  for (int i = 0; i < context->projections; i++) {
    pointwise.pre[i] = kept_sums(call, tile, context->project[i]->out);
  }
  for (int i = 0; i < call->layout->copy_count; i++) {
    const tilemlp_copy *copy = &call->layout->copies[i];
    const tilemlp_view *view = copy->view;
    const bool turned = copy->depth == TILEMLP_AXIS_TOKENS;
    if (view->source == TILEMLP_SOURCE_VALUE) {
      *(turned ? &pointwise.turned_value : &pointwise.value) = part_of(call, tile, copy);
    } else if (view->source == TILEMLP_SOURCE_PRE_GRAD && (turned || call->plan->options.dx)) {
      (turned ? pointwise.turned_pre_grad : pointwise.pre_grad)[view->index] =
          part_of(call, tile, copy);
    }
  }
  for (int half = 0; half < 2; half++) {
    const tilemlp_view *host = tilemlp_value_grad_host(context, half);
    const tilemlp_copy *found = tilemlp_find_copy(call->layout, host, host->cols);
    if (!found) break;
    tilemlp_matrix *copy = &pointwise.value_grad_halves[half];
    *copy = part_of(call, tile, found);

    /* A grain of units is two of pairs. */
    if (half == 1 && host->cols == TILEMLP_AXIS_PAIRS) {
      copy->data = (char *)copy->data + ((ptrdiff_t)TILEMLP_FP8_GRAIN * TILEMLP_FP8_BAND);
    }
  }
  return pointwise;
}

static bool is_input(const tilemlp_view *view, tilemlp_axis axis) {
  if (axis == TILEMLP_AXIS_UNITS) return view->source == TILEMLP_SOURCE_WEIGHT;
  return view->source == TILEMLP_SOURCE_X || view->source == TILEMLP_SOURCE_DY;
}

/* Copies that share their scales are the terms of one cast. */
static const char *cast_copies(const tilemlp_call *call, const tilemlp_tile *tile,
                               tilemlp_axis axis, bool folded) {
  const tilemlp_layout *layout = call->layout;
  tilemlp_cast casts[TILEMLP_MAX_PROJECTIONS + 1];
  tilemlp_cast *end = casts;
  for (const tilemlp_copy *copy = layout->copies; copy < layout->copies + layout->copy_count;
       copy++) {
    if (!is_input(copy->view, axis) || folded == (copy->depth == TILEMLP_AXIS_HIDDEN)) continue;
    const vectors own = vectors_of(call, tile, copy->view, copy->rows);
    tilemlp_cast *cast = casts;
    while (cast < end && cast->scales != own.scales) cast++;
    if (cast == end) *end++ = (tilemlp_cast){.scales = own.scales, .norms = own.norms};
    const int term = cast->terms++;
    cast->from[term] = tilemlp_transpose_if(copy->view->rows != copy->rows,
                                            tilemlp_resolve(call, tile, copy->view));
    cast->to[term] = part_of(call, tile, copy);
    if (folded) cast->fold[term] = tilemlp_resolve_fold(call, tile, copy->partner, copy->depth);
  }
  for (const tilemlp_cast *cast = casts; cast < end; cast++) {
    TILEMLP_STEP(call->target->cast(&call->queue, cast));
  }
  return NULL;
}

const char *tilemlp_cast_inputs(const tilemlp_call *call, const tilemlp_tile *tile,
                                tilemlp_axis axis) {
  const tilemlp_target *target = call->target;
  const tilemlp_scales scales = scales_along(call, tile, axis);
  TILEMLP_STEP(cast_copies(call, tile, axis, false));
  TILEMLP_STEP(axis == TILEMLP_AXIS_UNITS ? target->scale_units(&call->queue, &scales)
                                          : target->scale_tokens(&call->queue, &scales));
  return cast_copies(call, tile, axis, true);
}
