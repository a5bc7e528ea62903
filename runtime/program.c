/* Questions about a bundle's table of steps. */
#include "tilemlp_internal.h"

int64_t tilemlp_axis_start(tilemlp_axis axis, int64_t row, int64_t unit) {
  if (axis == TILEMLP_AXIS_TOKENS) return row;
  if (axis == TILEMLP_AXIS_UNITS) return unit;
  return axis == TILEMLP_AXIS_PAIRS ? 2 * unit : 0;
}

int64_t tilemlp_extent(const tilemlp_layer *layer, tilemlp_axis axis, int64_t rows, int64_t units) {
  switch (axis) {
  case TILEMLP_AXIS_TOKENS:
    return rows;
  case TILEMLP_AXIS_HIDDEN:
    return layer->hidden;
  case TILEMLP_AXIS_UNITS:
    return units;
  case TILEMLP_AXIS_PAIRS:
    return 2 * units;
  default:
    return 1;
  }
}

tilemlp_shape tilemlp_param_shape(const tilemlp_layer *layer, const tilemlp_view *view,
                                  int64_t intermediate) {
  const int64_t units = view->packing == TILEMLP_WHOLE ? intermediate : 2 * intermediate;
  return (tilemlp_shape){tilemlp_extent(layer, view->rows, 0, units),
                         tilemlp_extent(layer, view->cols, 0, units)};
}

int tilemlp_term_count(const tilemlp_step *step) {
  int count = 0;
  while (count < TILEMLP_MAX_TERMS && step->terms[count][0]) count++;
  return count;
}

static bool counts_units(tilemlp_axis axis) {
  return axis == TILEMLP_AXIS_UNITS || axis == TILEMLP_AXIS_PAIRS;
}

bool tilemlp_has_units(const tilemlp_view *view) {
  return counts_units(view->rows) || counts_units(view->cols);
}

tilemlp_axis tilemlp_summed_axis(const tilemlp_view *factor, tilemlp_axis kept) {
  return factor->rows == kept ? factor->cols : factor->rows;
}

tilemlp_param tilemlp_owner(const tilemlp_layer *layer, tilemlp_param param) {
  for (int i = 0; i < layer->tie_count; i++) {
    if (layer->ties[i].name == param) return layer->ties[i].owner;
  }
  return param;
}

tilemlp_dtype tilemlp_wanted(const tilemlp_plan *plan, const tilemlp_step *step) {
  if (step->out->source == TILEMLP_SOURCE_DX) return plan->options.dx;
  if (step->out->source == TILEMLP_SOURCE_GRAD) return plan->options.grads[step->out->index];
  return TILEMLP_NONE;
}
