/* What the ranks need of a layer beyond tilemlp.h. Only layer.c looks inside the layer runtime. */
#ifndef TILEMLP_RANKS_LAYER_H
#define TILEMLP_RANKS_LAYER_H

#include "tilemlp.h"

/* A unit is one index of the intermediate dimension. All but `owner` describe the stored tensor,
 * and are false under a name that has no tensor of its own. */
typedef struct tilemlp_param_facts {
  tilemlp_param owner; /* the parameter that it is tied to, or itself */
  tilemlp_dtype dtype; /* of its elements; TILEMLP_NONE for NF4's codes */
  bool has_units;      /* false for the down bias */
  bool units_in_cols;  /* units index its columns, as in a bias; otherwise its rows */
  bool stacked;        /* that axis runs through the units twice: gate's, then up's */
  bool projects;       /* a weight that x is multiplied by */
  bool outputs;        /* a weight that the activation is multiplied by */
} tilemlp_param_facts;

/* What the spec decides, whatever slice of the units a context was made for. */
typedef struct tilemlp_layer_facts {
  int64_t units;
  int64_t unit_alignment;     /* a slice is a multiple of this many units */
  bool needs_forward_weights; /* backward must see the very values that forward projected with */
  bool routed;                /* it has experts */
  const char *why_not_split;  /* over a tensor axis; NULL if it can be */
  tilemlp_tile_policy tile;
  int64_t keep; /* bytes, TILEMLP_KEEP_NONE or TILEMLP_KEEP_ALL */
  tilemlp_param_facts params[TILEMLP_MAX_PARAMS];
} tilemlp_layer_facts;

tilemlp_layer_facts tilemlp_layer_facts_of(const tilemlp_context *context);

/* Forward or backward on other tokens. The call before had the same plan, pass, weights, workspace
 * and stream, it succeeded, and neither the weights nor the workspace have been written since. So
 * what it prepared from the weights can be used again. */
tilemlp_status tilemlp_layer_continue(const tilemlp_plan *plan, const tilemlp_args *args,
                                      bool backward);

#endif
