#include "ranks/core/layer.h"

#include "tilemlp_layer.h"

tilemlp_layer_facts tilemlp_layer_facts_of(const tilemlp_context *context) {
  const tilemlp_layer *layer = tilemlp_layer_of(context);
  tilemlp_layer_facts facts = {.units = layer->intermediate,
                               .unit_alignment = layer->alignment,
                               .needs_forward_weights = layer->keep_binds_weights,
                               .tile = layer->tile,
                               .keep = layer->keep};
  facts.routed = layer->routes > 0;
  if (facts.routed) facts.why_not_split = "the experts' routing is not gathered with the tokens";
  for (int i = 0; i < layer->parameters_count; i++) {
    const tilemlp_parameter *parameter = &layer->parameters[i];
    const bool units_in_cols = parameter->cols.axis == TILEMLP_ALL_UNITS;
    const int bits = layer->weight_bits[parameter->index];
    const tilemlp_dtype own_type = bits == 32 ? TILEMLP_FP32 : TILEMLP_NONE;
    if (bits == 4) facts.why_not_split = "it would cut through the blocks of NF4";
    if (parameter->index >= TILEMLP_GATE_A) {
      facts.why_not_split = "each rank would have only a part of the adapters' gradients";
    }
    facts.params[parameter->index] = (tilemlp_param_facts){
        .dtype = bits ? own_type : layer->dtype,
        .has_units = units_in_cols || parameter->rows.axis == TILEMLP_ALL_UNITS,
        .units_in_cols = units_in_cols,
        .stacked = parameter->stacked,
        .projects = parameter->expands,
        .outputs = parameter->contracts};
  }
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    facts.params[i].owner = layer->owner_of ? layer->owner_of((tilemlp_param)i) : (tilemlp_param)i;
  }
  return facts;
}

tilemlp_status tilemlp_layer_continue(const tilemlp_plan *plan, const tilemlp_args *args,
                                      bool backward) {
  return tilemlp_run_pass(plan, args, backward, false);
}
