#include "layer.h"

#include "tilemlp_internal.h"

static void read_step(const tilemlp_step *step, tilemlp_param_facts *params) {
  const tilemlp_view *out = step->out;
  const tilemlp_view *factor = step->terms[0][1];
  if (out->source == TILEMLP_SOURCE_GRAD) {
    tilemlp_param_facts *param = &params[out->index];
    param->has_units = tilemlp_has_units(out);
    param->units_in_cols = out->cols == TILEMLP_AXIS_UNITS || out->cols == TILEMLP_AXIS_PAIRS;
    param->stacked = out->packing == TILEMLP_FIRST_HALF || out->packing == TILEMLP_SECOND_HALF;
  }
  if (step->stage == TILEMLP_STAGE_PROJECT) params[factor->index].projects = true;
  if (step->stage == TILEMLP_STAGE_OUTPUT) params[factor->index].outputs = true;
}

tilemlp_layer_facts tilemlp_layer_facts_of(const tilemlp_context *context) {
  const tilemlp_layer *layer = context->layer;
  tilemlp_layer_facts facts = {.units = layer->intermediate,
                               .unit_alignment = tilemlp_grain(layer),
                               .needs_forward_weights = layer->fp8,
                               .tile = layer->tile,
                               .keep = layer->keep};
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    facts.params[i].owner = tilemlp_owner(layer, (tilemlp_param)i);
  }
  for (int i = 0; i < layer->step_count; i++) read_step(&layer->steps[i], facts.params);
  return facts;
}

tilemlp_status tilemlp_layer_continue(const tilemlp_plan *plan, const tilemlp_args *args,
                                      bool backward) {
  return tilemlp_continue_pass(plan, args, backward);
}
