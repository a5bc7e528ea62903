#include "ranks/tensor/tiles.h"

#include "ranks/integers.h"
#include "ranks/status.h"
#include "ranks/tensor/exchange.h"

#include <inttypes.h>

/* Tall enough for full speed, and short enough that most collectives have a tile to hide behind. */
enum { AUTO_TILE_TOKENS = 4096 };

/* For one of the tiles. All of its sums are fp32. */
static tilemlp_plan_options tile_options(const tilemlp_exchange *exchange, const tilemlp_kind *kind,
                                         const tilemlp_batch_options *batch, tilemlp_tiles tiles) {
  const tilemlp_ranks_config *config = &exchange->transport->config;
  tilemlp_plan_options options = tilemlp_options_for(kind, config, batch);
  options.tokens = tilemlp_tile_tokens(exchange, tiles.rows);
  options.partial = true;
  options.lasting_carry = false;
  if (options.dx) options.dx = TILEMLP_FP32;
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    const bool is_here = kind->facts.params[i].has_units || config->tensor.rank == 0;
    options.grads[i] = options.grads[i] && is_here ? TILEMLP_FP32 : TILEMLP_NONE;
  }
  if (options.keep > 0) options.keep = tilemlp_max(options.keep / tilemlp_max(tiles.count, 1), 1);

  tilemlp_tile_policy *tile = &options.tile;
  if (tile->kind == TILEMLP_TILE_BUDGET && tile->value > 0) {
    tile->value = tilemlp_max(tile->value - tilemlp_exchange_bytes(exchange, tiles.rows), 0);
  } else if (tile->kind != TILEMLP_TILE_AUTO && tile->value > 0) {
    tile->value = tile->kind == TILEMLP_TILE_ROWS ? tilemlp_max(options.tokens, 1) : 1;
  }
  return options;
}

static tilemlp_status try_rows(const tilemlp_exchange *exchange, tilemlp_kind *kind,
                               const tilemlp_batch_options *batch, int64_t rows) {
  return tilemlp_update_plan(kind, &kind->proposed,
                             tile_options(exchange, kind, batch, (tilemlp_tiles){1, rows}));
}

/* The tallest tile whose rows take at most half of what the budget leaves, and whose plan fits. */
static tilemlp_status fit_budget(const tilemlp_exchange *exchange, tilemlp_kind *kind,
                                 const tilemlp_batch_options *batch, int64_t budget,
                                 int64_t *rows) {
  const int64_t fixed = tilemlp_exchange_bytes(exchange, 0);
  const int64_t allowance = fixed + ((budget - fixed) / 2);
  for (; *rows > 1; *rows /= 2) {
    if (tilemlp_exchange_bytes(exchange, *rows) > allowance) continue;
    const tilemlp_status status = try_rows(exchange, kind, batch, *rows);
    if (status.code != TILEMLP_TOO_SMALL) return status;
  }
  const tilemlp_status status = try_rows(exchange, kind, batch, 1);
  if (status.code != TILEMLP_TOO_SMALL) return status;

  tilemlp_plan_options smallest = tile_options(exchange, kind, batch, (tilemlp_tiles){1, 1});
  smallest.tile = (tilemlp_tile_policy){TILEMLP_TILE_ROWS, 1};
  TILEMLP_TRY(tilemlp_update_plan(kind, &kind->proposed, smallest));
  return tilemlp_error(TILEMLP_TOO_SMALL,
                       "the budget of %" PRId64 " bytes is too small for one tile: %" PRId64
                       " bytes are enough for %s",
                       budget,
                       tilemlp_exchange_bytes(exchange, 1) + kind->proposed->info.workspace_bytes,
                       kind->info.name);
}

/* The demand is made even if the options are wrong: without a meeting this rank goes on, and has to
 * run as many tiles as the others. */
bool tilemlp_propose_tiles(tilemlp_exchange *exchange, const tilemlp_batch_options *options,
                           tilemlp_demand *demand) {
  bool has_budget = false; /* which affords a rank with a thinner slice more rows */
  for (int32_t i = 0; i < exchange->kinds->count; i++) {
    tilemlp_kind *kind = &exchange->kinds->list[i];
    const tilemlp_tile_policy tile =
        tilemlp_options_for(kind, &exchange->transport->config, options).tile;
    int64_t rows = tilemlp_ceil_div(AUTO_TILE_TOKENS, tilemlp_tile_tokens(exchange, 1));
    has_budget |= tile.kind == TILEMLP_TILE_BUDGET;

    /* Without a budget, the plan is only to have the options checked. */
    tilemlp_note(exchange->transport, tile.kind == TILEMLP_TILE_BUDGET
                                          ? fit_budget(exchange, kind, options, tile.value, &rows)
                                          : try_rows(exchange, kind, options, 0));
    if (tile.kind == TILEMLP_TILE_COUNT) {
      demand->least_tiles = tilemlp_max(demand->least_tiles, tile.value);
    } else {
      if (tile.kind == TILEMLP_TILE_ROWS && tile.value > 0) rows = tile.value;
      demand->most_rows = tilemlp_min(demand->most_rows, rows);
    }
  }
  return has_budget;
}

/* All tiles are equally tall, so one plan serves them all. */
static tilemlp_tiles meet_demand(tilemlp_demand demand) {
  if (demand.tokens == 0) return (tilemlp_tiles){0};
  const int64_t count =
      tilemlp_max(tilemlp_min(demand.least_tiles, demand.tokens),
                  tilemlp_ceil_div(demand.tokens, tilemlp_min(demand.most_rows, demand.tokens)));
  const int64_t rows = tilemlp_ceil_div(demand.tokens, count);
  return (tilemlp_tiles){tilemlp_ceil_div(demand.tokens, rows), rows};
}

tilemlp_tiles tilemlp_adopt_tiles(tilemlp_exchange *exchange, const tilemlp_batch_options *options,
                                  tilemlp_demand demand) {
  const tilemlp_tiles tiles = meet_demand(demand);
  tilemlp_reserve_exchange(exchange, tiles.rows);
  for (int32_t i = 0; i < exchange->kinds->count; i++) {
    tilemlp_kind *kind = &exchange->kinds->list[i];
    tilemlp_note(
        exchange->transport,
        tilemlp_update_plan(kind, &kind->agreed, tile_options(exchange, kind, options, tiles)));
  }
  return tiles;
}
