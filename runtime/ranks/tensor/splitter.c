/* Where an MLP's units and weights are cut, and the table through which the core uses this folder.
 */
#include "ranks/core/mlps.h"
#include "ranks/integers.h"
#include "ranks/status.h"
#include "ranks/tensor/exchange.h"
#include "ranks/tensor/pipeline.h"
#include "ranks/tensor/tiles.h"

#include <inttypes.h>

/* Where a rank's units begin. Cuts fall on multiples of 8, which the fused path needs, or of 16 in
 * FP8, or on whole kernel tiles where that leaves the slices nearly even. */
static int64_t first_unit(const tilemlp_layer_facts *layer, int32_t rank, int32_t ranks) {
  const int64_t units = layer->units;
  int64_t alignment = 128;
  if (units / ranks < 8 * alignment) alignment = units / ranks < 8 ? 1 : 8;
  alignment = tilemlp_max(alignment, layer->unit_alignment);
  return tilemlp_min(units, tilemlp_ceil_div(units, alignment) * rank / ranks * alignment);
}

static tilemlp_status count_units(const tilemlp_communicator *axis,
                                  const tilemlp_layer_facts *layer, int64_t *units) {
  if (layer->units / layer->unit_alignment < axis->ranks) {
    return tilemlp_error(TILEMLP_UNSUPPORTED,
                         "%" PRId64 " intermediate units cannot be split over %" PRId32 " ranks%s",
                         layer->units, axis->ranks,
                         layer->unit_alignment > 1 ? ": in FP8 each needs 16" : "");
  }
  *units =
      first_unit(layer, axis->rank + 1, axis->ranks) - first_unit(layer, axis->rank, axis->ranks);
  return tilemlp_ok();
}

/* Whatever the layout, a weight is a number of stretches that each run once through all units. */
static tilemlp_slice slice_param(const tilemlp_communicator *axis, const tilemlp_kind *kind,
                                 int param, tilemlp_shape whole) {
  const tilemlp_param_facts *facts = &kind->facts.params[param];
  const int64_t count = whole.rows * whole.cols;

  /* The down bias has no units. It lives on the first rank alone, and so is added once. */
  if (!facts->has_units) return (tilemlp_slice){0, count, 0, axis->rank == 0, true};

  const int64_t runs = (facts->units_in_cols ? whole.rows : 1) * (facts->stacked ? 2 : 1);
  const int64_t per_unit = count / runs / kind->facts.units;
  return (tilemlp_slice){first_unit(&kind->facts, axis->rank, axis->ranks) * per_unit,
                         kind->info.intermediate * per_unit, kind->facts.units * per_unit, runs,
                         true};
}

static int64_t held_bytes(const tilemlp_exchange *exchange) { return exchange->bytes; }

const tilemlp_splitter tilemlp_tensor_splitter = {.count_units = count_units,
                                                  .slice = slice_param,
                                                  .create = tilemlp_create_exchange,
                                                  .destroy = tilemlp_destroy_exchange,
                                                  .held_bytes = held_bytes,
                                                  .propose = tilemlp_propose_tiles,
                                                  .adopt = tilemlp_adopt_tiles,
                                                  .run = tilemlp_run_pipeline};
