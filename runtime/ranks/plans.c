/* A micro-batch's plans. Without a tensor axis no collective depends on tiles, so each rank plans
 * for itself. With one, each says how many rows it can afford, and all take the least. Fewer rows
 * never need more memory, so one exchange settles it. */
#include "internal.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Tall enough for full speed, and short enough that most collectives have a tile to hide behind. */
enum { AUTO_TILE_TOKENS = 4096 };

static tilemlp_tile_policy policy_of(const tilemlp_kind *kind,
                                     const tilemlp_batch_options *options) {
  const bool from_spec = options->tile.kind == TILEMLP_TILE_SPEC && options->tile.value == 0;
  return from_spec ? kind->facts.tile : options->tile;
}

static tilemlp_plan_options whole_options(const tilemlp_ranks *ranks, const tilemlp_kind *kind,
                                          const tilemlp_batch_options *batch) {
  tilemlp_plan_options options = TILEMLP_INIT(tilemlp_plan_options);
  options.tokens = batch->tokens;
  options.tile = policy_of(kind, batch);
  options.keep = batch->keep == TILEMLP_KEEP_SPEC ? kind->facts.keep : batch->keep;
  options.path = batch->path;
  if (batch->evaluation) return options;
  options.dx = kind->no_dx ? TILEMLP_NONE : kind->info.dtype;
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    if (kind->info.shapes[i].rows == 0 || kind->frozen[i]) continue;
    options.grads[i] = tilemlp_grad_dtype(ranks, kind->info.dtype);
  }
  return options;
}

/* For one of `tiles` tiles, to which each rank brings `rows`. All sums are fp32. */
static tilemlp_plan_options tile_options(const tilemlp_ranks *ranks, const tilemlp_kind *kind,
                                         const tilemlp_batch_options *batch, int64_t rows,
                                         int64_t tiles) {
  tilemlp_plan_options options = whole_options(ranks, kind, batch);
  options.tokens = tilemlp_tile_tokens(ranks, rows);
  options.partial = true;
  if (options.dx) options.dx = TILEMLP_FP32;
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    if (options.grads[i]) options.grads[i] = TILEMLP_FP32;
  }
  if (ranks->config.tensor.rank > 0) options.grads[TILEMLP_DOWN_BIAS] = TILEMLP_NONE;
  if (options.keep > 0) options.keep = tilemlp_max(options.keep / tilemlp_max(tiles, 1), 1);

  tilemlp_tile_policy *tile = &options.tile;
  if (tile->kind == TILEMLP_TILE_BUDGET && tile->value > 0) {
    tile->value = tilemlp_max(tile->value - tilemlp_exchange_bytes(ranks, rows), 0);
  } else if (tile->kind != TILEMLP_TILE_AUTO && tile->value > 0) {
    tile->value = tile->kind == TILEMLP_TILE_ROWS ? tilemlp_max(options.tokens, 1) : 1;
  }
  return options;
}

static bool same_options(const tilemlp_plan_options *a, const tilemlp_plan_options *b) {
  return a->tokens == b->tokens && a->tile.kind == b->tile.kind && a->tile.value == b->tile.value &&
         a->keep == b->keep && a->path == b->path && a->dx == b->dx &&
         memcmp(a->grads, b->grads, sizeof a->grads) == 0;
}

void tilemlp_drop_plan(tilemlp_shared_plan *shared) {
  if (!shared || --shared->holders > 0) return;
  tilemlp_plan_destroy(shared->plan);
  free(shared);
}

/* The GPU is idle while a step is planned, and most steps are like the last. */
static tilemlp_status plan(const tilemlp_kind *kind, tilemlp_shared_plan **cache,
                           tilemlp_plan_options options) {
  if (*cache && same_options(&(*cache)->options, &options)) return tilemlp_ok();
  tilemlp_shared_plan *made = malloc(sizeof *made);
  if (!made) return tilemlp_error(TILEMLP_OUT_OF_MEMORY, "no host memory for a plan");
  *made = (tilemlp_shared_plan){NULL, options, TILEMLP_INIT(tilemlp_plan_info), 1};
  tilemlp_status status = tilemlp_plan_create(kind->context, &options, &made->plan);
  if (status.code == TILEMLP_OK) status = tilemlp_plan_describe(made->plan, &made->info);
  tilemlp_drop_plan(status.code == TILEMLP_OK ? *cache : made);
  if (status.code == TILEMLP_OK) *cache = made;
  return status;
}

/* The tallest tile whose rows take at most half of what the budget leaves, and whose plan fits. */
static tilemlp_status fit_budget(const tilemlp_ranks *ranks, tilemlp_kind *kind,
                                 const tilemlp_batch_options *options, int64_t *rows) {
  const int64_t budget = policy_of(kind, options).value;
  const int64_t fixed = tilemlp_exchange_bytes(ranks, 0);
  const int64_t allowance = fixed + ((budget - fixed) / 2);
  for (; *rows > 1; *rows /= 2) {
    if (tilemlp_exchange_bytes(ranks, *rows) > allowance) continue;
    const tilemlp_plan_options tile = tile_options(ranks, kind, options, *rows, 1);
    const tilemlp_status status = plan(kind, &kind->proposed, tile);
    if (status.code != TILEMLP_TOO_SMALL) return status;
  }
  tilemlp_plan_options smallest = tile_options(ranks, kind, options, 1, 1);
  const tilemlp_status status = plan(kind, &kind->proposed, smallest);
  if (status.code != TILEMLP_TOO_SMALL) return status;
  smallest.tile = (tilemlp_tile_policy){TILEMLP_TILE_ROWS, 1};
  TILEMLP_TRY(plan(kind, &kind->proposed, smallest));
  return tilemlp_error(TILEMLP_TOO_SMALL,
                       "the budget of %" PRId64 " bytes is too small for one tile: %" PRId64
                       " bytes are enough for %s",
                       budget,
                       tilemlp_exchange_bytes(ranks, 1) + kind->proposed->info.workspace_bytes,
                       kind->info.name);
}

/* The demand is made even if the options are wrong: without a meeting this rank goes on, and has to
 * run as many tiles as the others. */
static tilemlp_status propose_split(const tilemlp_ranks *ranks, tilemlp_kind *kind,
                                    const tilemlp_batch_options *options, tilemlp_demand *demand) {
  const tilemlp_tile_policy tile = policy_of(kind, options);
  int64_t rows = tilemlp_ceil_div(AUTO_TILE_TOKENS, tilemlp_tile_tokens(ranks, 1));

  /* Without a budget, the plan is only to have the options checked. */
  const tilemlp_status status =
      tile.kind == TILEMLP_TILE_BUDGET
          ? fit_budget(ranks, kind, options, &rows)
          : plan(kind, &kind->proposed, tile_options(ranks, kind, options, 0, 1));
  if (tile.kind == TILEMLP_TILE_COUNT) {
    demand->least_tiles = tilemlp_max(demand->least_tiles, tile.value);
  } else {
    if (tile.kind == TILEMLP_TILE_ROWS && tile.value > 0) rows = tile.value;
    demand->most_rows = tilemlp_min(demand->most_rows, rows);
  }
  return status;
}

static tilemlp_status check_tokens(const tilemlp_batch_options *options) {
  const int64_t most = options->most_tokens ? options->most_tokens : INT64_C(1) << 36;
  if (options->tokens >= 0 && options->tokens <= most) return tilemlp_ok();
  return tilemlp_error(TILEMLP_BAD_ARGUMENT, "tokens is %" PRId64 ", but must be 0 to %s%" PRId64,
                       options->tokens, options->most_tokens ? "most_tokens, " : "", most);
}

void tilemlp_propose_tiles(tilemlp_ranks *ranks, const tilemlp_batch_options *options,
                           tilemlp_demand *demand) {
  if (tilemlp_note(ranks, check_tokens(options)).code == TILEMLP_OK) {
    demand->tokens = options->tokens;
  }
  for (tilemlp_kind *kind = ranks->kinds; kind < ranks->kinds + ranks->kind_count; kind++) {
    tilemlp_note(ranks, tilemlp_is_split(ranks)
                            ? propose_split(ranks, kind, options, demand)
                            : plan(kind, &kind->agreed, whole_options(ranks, kind, options)));
  }
}

bool tilemlp_demands_may_differ(const tilemlp_ranks *ranks, const tilemlp_batch_options *options) {
  for (int32_t i = 0; tilemlp_is_split(ranks) && i < ranks->kind_count; i++) {
    if (policy_of(&ranks->kinds[i], options).kind == TILEMLP_TILE_BUDGET) return true;
  }
  return false;
}

/* Earlier micro-batches may still be using the old one. */
static void reserve_exchange(tilemlp_ranks *ranks, int64_t bytes) {
  if (bytes <= ranks->exchange_bytes) return;
  if (ranks->exchange) tilemlp_drain(ranks, ranks->config.stream);
  if (ranks->broken.code != TILEMLP_OK) return;
  tilemlp_free(ranks, ranks->exchange);
  ranks->exchange = tilemlp_allocate(ranks, bytes, "the tensor axis's tiles");
  ranks->exchange_bytes = ranks->exchange ? bytes : 0;
}

/* All tiles are equally tall, so one plan serves them all. */
static void choose_rows(tilemlp_batch *batch, tilemlp_demand demand) {
  if (demand.tokens == 0) return;
  const int64_t tiles =
      tilemlp_max(tilemlp_min(demand.least_tiles, demand.tokens),
                  tilemlp_ceil_div(demand.tokens, tilemlp_min(demand.most_rows, demand.tokens)));
  batch->rows = tilemlp_ceil_div(demand.tokens, tiles);
  batch->tiles = tilemlp_ceil_div(demand.tokens, batch->rows);
}

void tilemlp_adopt_tiles(tilemlp_batch *batch, tilemlp_demand demand) {
  tilemlp_ranks *ranks = batch->ranks;
  if (tilemlp_is_split(ranks)) {
    choose_rows(batch, demand);
    reserve_exchange(ranks, tilemlp_exchange_bytes(ranks, batch->rows));
  }
  for (int32_t i = 0; i < ranks->kind_count; i++) {
    tilemlp_kind *kind = &ranks->kinds[i];
    if (tilemlp_is_split(ranks)) {
      tilemlp_note(ranks,
                   plan(kind, &kind->agreed,
                        tile_options(ranks, kind, &batch->options, batch->rows, batch->tiles)));
    }
    if (tilemlp_has_failed(ranks)) continue;
    batch->plans[i] = kind->agreed;
    kind->agreed->holders++;
  }
}
