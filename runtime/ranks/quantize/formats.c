#include "ranks/quantize/formats.h"

/* Blocks run along the axis that a product sums over. G, U and dA sum over hidden, and Y and dX
 * over units. A weight that is both up and down takes the orientation of G, U and dA.
 *
 * In FP8, kept G and U are sums of codes, and backward takes their scales from its own weights. So
 * those have to be forward's, just as if G and U were recomputed. */
tilemlp_gather_format tilemlp_choose_format(tilemlp_gather gather, const tilemlp_layer_facts *layer,
                                            int param, int64_t cols, bool no_dx) {
  const tilemlp_param_facts *facts = &layer->params[param];
  if (!facts->projects && !facts->outputs) return (tilemlp_gather_format){0};
  if (gather == TILEMLP_GATHER_FP8) return (tilemlp_gather_format){.scaling = TILEMLP_PER_TENSOR};

  const bool along_rows = facts->projects != facts->units_in_cols;
  return (tilemlp_gather_format){
      .scaling = along_rows ? TILEMLP_ALONG_ROWS : TILEMLP_ALONG_COLS,
      .cols = cols,
      .may_transpose =
          !facts->projects || (!facts->outputs && !no_dx && !layer->needs_forward_weights),
      .projects = facts->projects,
      .spec_recomputes = facts->projects && layer->keep != TILEMLP_KEEP_ALL};
}

void tilemlp_share_format(tilemlp_gather_format *first, const tilemlp_gather_format *other) {
  first->may_transpose &= other->may_transpose && other->scaling == first->scaling;
  first->projects |= other->projects;
  first->spec_recomputes |= other->spec_recomputes;
}

/* Any `keep` but all may leave some rank rows to recompute, and all ranks have to choose alike. */
tilemlp_scaling tilemlp_scaling_in(const tilemlp_gather_format *format, tilemlp_pass pass,
                                   int64_t keep) {
  const bool recomputes = keep == TILEMLP_KEEP_SPEC ? format->spec_recomputes
                                                    : format->projects && keep != TILEMLP_KEEP_ALL;
  if (pass != TILEMLP_BACKWARD || !format->may_transpose || recomputes) return format->scaling;
  return format->scaling == TILEMLP_ALONG_ROWS ? TILEMLP_ALONG_COLS : TILEMLP_ALONG_ROWS;
}
