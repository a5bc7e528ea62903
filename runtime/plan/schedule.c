#include "schedule.h"

#include "cost.h"
#include "extent.h"
#include "layout.h"

#include <float.h>
#include <inttypes.h>
#include <stdlib.h>

enum {
  MAX_PLANNED_ROWS = 32768, /* taller tiles gain nothing, and scratch must stop growing */
  MAX_ROWS = 1 << 30,       /* libraries and TMA count a tile's rows in 32 bits */
  MAX_CARRY_STEPS = 512,    /* a carry loses 1/512 of a last place per step, at worst */
  MAX_SIZES = 192           /* per axis; the ladders below are shorter */
};

enum { FORWARD, BACKWARD };
enum { VARIANTS = 4 }; /* two loop orders by two kinds of sum */

static const double AUTO_SLOWDOWN = 1.02;

/* More memory has to buy at least this much. */
static const double WORTHWHILE = 0.999;

typedef struct candidate {
  int64_t bytes;
  double seconds;
  int pass;
  int order; /* breaks ties the same way under any qsort */
  tilemlp_schedule schedule;
} candidate;

typedef struct search {
  candidate *list;
  int count;
  int64_t budget;
  double fastest[2]; /* by pass */
} search;

typedef struct sizes {
  int64_t values[MAX_SIZES];
  int count;
} sizes;

static int64_t quantum(const tilemlp_plan *plan) {
  const tilemlp_machine *machine = machine_of(plan);
  return larger(64, larger(machine->item_rows, machine->item_cols));
}

/* Powers of two up to the quantum, then its multiples in steps of about 3%. With routes, each tile
 * passes over y or dx, so taller ones pay; and a gradient's only sum is a carry, of few steps. */
static sizes list_rows(const tilemlp_plan *plan) {
  const tilemlp_tile_policy tile = plan->options.tile;
  const int64_t tokens = plan->all_rows;
  if (tile.kind == TILEMLP_TILE_ROWS || tile.kind == TILEMLP_TILE_COUNT) {
    const int64_t value = smaller(tile.value, tokens);
    const int64_t rows = tile.kind == TILEMLP_TILE_ROWS ? value : ceil_div(tokens, value);
    const int64_t most = smaller(tokens, MAX_ROWS);
    return (sizes){{smaller(round_up(rows, plan->context->layer->alignment), most)}, 1};
  }
  const bool routed = plan->context->layer->routes > 0;
  const int64_t taller = plan->kept_rows == tokens ? 8 : 3; /* to keep all is to ask for speed */
  const int64_t step = quantum(plan);
  const int64_t most = smaller(tokens, (int64_t)MAX_PLANNED_ROWS * (routed ? taller : 1));
  const int64_t least = routed && plan->carried ? ceil_div(tokens, MAX_CARRY_STEPS) : 0;
  sizes list = {{most}, 1};
  for (int64_t rows = plan->context->layer->alignment; rows < most;) {
    if (rows >= least) list.values[list.count++] = rows;
    rows = rows < step ? smaller(2 * rows, step) : rows + (step * (1 + (rows / step / 40)));
  }
  return list;
}

/* Nearly even splits down to the quantum, then halves. */
static sizes list_blocks(const tilemlp_plan *plan) {
  const int64_t units = plan->context->intermediate;
  const tilemlp_tile_kind kind = plan->options.tile.kind;
  if (plan->options.block) return (sizes){{smaller(plan->options.block, units)}, 1};
  sizes list = {{units}, 1};
  if (kind == TILEMLP_TILE_ROWS || kind == TILEMLP_TILE_COUNT) return list;

  const int64_t step = quantum(plan);
  for (int64_t parts = 2; list.values[list.count - 1] > step; parts += 1 + (parts / 8)) {
    const int64_t block = round_up(ceil_div(units, parts), step);
    if (block < list.values[list.count - 1]) list.values[list.count++] = block;
  }
  for (int64_t block = step / 2;
       block >= larger(TILEMLP_VECTOR_ELEMENTS, plan->context->layer->alignment); block /= 2) {
    if (block < units) list.values[list.count++] = round_up(block, TILEMLP_VECTOR_ELEMENTS);
  }
  return list;
}

/* Whether a schedule is accurate, bounded in scratch, and not another one's twin. */
static bool is_worth_pricing(const tilemlp_plan *plan, const tilemlp_schedule *schedule,
                             const tilemlp_layout *layout) {
  const tilemlp_context *context = plan->context;
  const int64_t tokens = plan->options.tokens;
  if (context->layer->routes) { /* all of dx is open in any case, so blocks go outermost */
    return schedule->sum_bytes == 1 &&
           schedule->blocks_outer == (schedule->block < context->intermediate);
  }
  if (schedule->blocks_outer &&
      (schedule->rows == tokens || schedule->block == context->intermediate)) {
    return false;
  }
  if (schedule->blocks_outer && context->layer->tiles_outer) return false;
  bool open = false;
  for (int i = 0; i < context->layer->gradients_count; i++) {
    const tilemlp_gradient *gradient = &context->layer->gradients[i];
    if (gradient->small || !layout->sums[i].bytes) continue;
    open = true;
    if (schedule->sum_bytes == 1 &&
        tilemlp_contributions(plan, schedule, gradient) > MAX_CARRY_STEPS) {
      return false;
    }
    /* With blocks outermost, all of dx is open. That pays only while the weights are larger. */
    if (schedule->blocks_outer && gradient->result == TILEMLP_DX &&
        tokens > context->layer->weights_per_unit * context->intermediate) {
      return false;
    }
  }
  return open || schedule->sum_bytes == 1;
}

/* Lists the variants of one tile and block that fit. Returns their least working time. */
static double add_candidates(const tilemlp_plan *plan, search *found, candidate next) {
  const bool backward = next.pass == BACKWARD;
  const uint32_t results = backward ? plan->gradients : forward_results(plan->fused);
  const tilemlp_schedule *schedule = &next.schedule;
  if (tilemlp_place_buffers(plan, schedule, results, NULL, NULL) > found->budget) return DBL_MAX;
  const double byte_share = found->budget == INT64_MAX ? machine_of(plan)->byte_share : 0;
  tilemlp_cost cost = {0, 0};
  double least = DBL_MAX;
  for (int i = 0; i < (backward ? VARIANTS : 1); i++, next.order++) {
    next.schedule.blocks_outer = (i & 1) != 0;
    next.schedule.sum_bytes = i & 2 ? 4 : 1;
    const tilemlp_layout layout =
        backward ? tilemlp_backward_layout(plan, schedule) : tilemlp_forward_layout(plan, schedule);
    next.bytes = layout.total_bytes;
    if (next.bytes > found->budget || !is_worth_pricing(plan, schedule, &layout)) continue;
    if (cost.working == 0) cost = tilemlp_pass_cost(plan, results, schedule->rows, schedule->block);
    next.seconds = cost.working + cost.idle;
    if (backward) next.seconds += tilemlp_sums_cost(plan, schedule, &layout);
    if (next.seconds < least) least = next.seconds;
    next.seconds *= 1 + (byte_share * (double)next.bytes);
    if (next.seconds < found->fastest[next.pass]) found->fastest[next.pass] = next.seconds;
    found->list[found->count++] = next;
  }
  return least - cost.idle;
}

/* Goes from tall tiles down, until even full waves would slow a step by more than is allowed. */
static void list_pass(const tilemlp_plan *plan, search *found, int pass, double slowdown) {
  const bool cuts = pass == BACKWARD || plan->context->layer->forward_blocks;
  const sizes rows = list_rows(plan);
  const sizes blocks = cuts ? list_blocks(plan) : (sizes){{plan->context->intermediate}, 1};
  for (int b = 0; b < blocks.count; b++) {
    for (int r = rows.count; r > 0; r--) {
      const candidate next = {
          .pass = pass,
          .order = ((r % rows.count * MAX_SIZES) + b + pass) * VARIANTS,
          .schedule = {.rows = rows.values[r % rows.count], .block = blocks.values[b]}};
      const double working = add_candidates(plan, found, next);
      const double step = found->fastest[pass] + found->fastest[BACKWARD];
      const double limit = found->fastest[pass] + ((slowdown - WORTHWHILE) * step);
      if (cuts && working < DBL_MAX && working > limit) break;
    }
  }
}

static int by_bytes(const void *left, const void *right) {
  const candidate *a = left;
  const candidate *b = right;
  if (a->bytes != b->bytes) return a->bytes < b->bytes ? -1 : 1;
  return a->order - b->order;
}

/* Walks up in bytes, keeping the fastest of each pass, until the two together take no more than
 * `enough` seconds. Returns what they take, which is DBL_MAX if a pass has no schedule. */
static double sweep(const search *found, double enough, candidate best[2]) {
  best[FORWARD].seconds = best[BACKWARD].seconds = DBL_MAX;
  double seconds = DBL_MAX;
  for (const candidate *next = found->list; next < found->list + found->count; next++) {
    if (next->seconds < WORTHWHILE * best[next->pass].seconds) best[next->pass] = *next;
    if (best[FORWARD].seconds == DBL_MAX || best[BACKWARD].seconds == DBL_MAX) continue;
    seconds = best[FORWARD].seconds + best[BACKWARD].seconds;
    if (seconds <= enough) break;
  }
  return seconds;
}

static bool choose(tilemlp_plan *plan, candidate *list, int64_t budget, double slowdown) {
  search found = {list, 0, budget, {DBL_MAX, DBL_MAX}};
  list_pass(plan, &found, BACKWARD, slowdown);
  list_pass(plan, &found, FORWARD, slowdown);
  qsort(found.list, (size_t)found.count, sizeof *found.list, by_bytes);
  candidate best[2] = {{0}};
  const double fastest = sweep(&found, 0, best);
  if (fastest == DBL_MAX) return false;
  sweep(&found, slowdown * fastest, best);
  plan->forward = best[FORWARD].schedule;
  plan->backward = best[BACKWARD].schedule;
  plan->forward_layout = tilemlp_forward_layout(plan, &plan->forward);
  plan->backward_layout = tilemlp_backward_layout(plan, &plan->backward);
  plan->workspace_bytes = larger(best[FORWARD].bytes, best[BACKWARD].bytes);
  return true;
}

tilemlp_status tilemlp_choose_tiles(tilemlp_plan *plan) {
  plan->forward = plan->backward =
      (tilemlp_schedule){.rows = 1, .block = plan->context->intermediate};
  if (plan->options.tokens == 0) return TILEMLP_SUCCESS;
  const int most = list_rows(plan).count * list_blocks(plan).count * (1 + VARIANTS);
  candidate *list = malloc(sizeof *list * (size_t)most);
  if (!list) return tilemlp_fail(TILEMLP_OUT_OF_MEMORY, "no host memory for planning");
  const bool budgeted = plan->options.tile.kind == TILEMLP_TILE_BUDGET;
  const int64_t budget = budgeted ? plan->options.tile.value : INT64_MAX;
  const bool fits = choose(plan, list, budget, budgeted ? 1 : AUTO_SLOWDOWN);
  if (!fits) choose(plan, list, INT64_MAX, DBL_MAX);
  free(list);
  if (fits) return TILEMLP_SUCCESS;
  return tilemlp_fail(TILEMLP_TOO_SMALL,
                      "the budget of %" PRId64 " bytes is too small for one tile: %s needs %" PRId64
                      " bytes for %" PRId64 " tokens, and is much faster with some more",
                      budget, plan->context->layer->name, plan->workspace_bytes,
                      plan->options.tokens);
}
