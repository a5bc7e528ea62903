/* The planner: lists the schedules that a policy allows, and picks one by bytes and predicted time.
 *
 * Forward and backward share the workspace but not their tiles. Forward has no sums to keep open,
 * so it takes whole rows of units, as many as pay. Backward may also cut the units into blocks,
 * which keeps its tiles tall in a small budget. */
#include "plan.h"

#include <float.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum {
  MAX_PLANNED_ROWS = 32768, /* taller tiles gain little, and scratch must stop growing */
  MAX_ROWS = 1 << 30,       /* libraries and TMA count a tile's rows in 32 bits */
  MAX_CARRY_STEPS = 512,    /* a carry loses 1/512 of a last place per step, at worst */
  VARIANTS = 4,             /* two loop orders by two kinds of sum */
  MAX_SIZES = 256           /* per axis; the ladders below are shorter */
};

enum { FORWARD, BACKWARD }; /* a pass is true if it is backward */

static const double AUTO_SLOWDOWN = 1.02;
static const double WORTHWHILE = 0.999; /* more memory has to buy at least this much */
static const double NEAR = 1.003; /* so a few such steps behind the fastest may still be chosen */

typedef struct candidate {
  int64_t bytes;
  double seconds;
  int pass;
  tilemlp_schedule schedule;
} candidate;

typedef struct sizes {
  int64_t values[MAX_SIZES];
  int count;
} sizes;

typedef struct search {
  const tilemlp_plan *plan;
  sizes rows, blocks;
  tilemlp_cost *costs;            /* by pass, block and rows; 0 until one is needed */
  candidate *list, *end, best[2]; /* the list is in order of bytes */
  int64_t budget, smallest[2];    /* by pass, as are `best` and `fastest` */
  double byte_share, fastest[2];
  double enough, spare; /* the time allowed, and its lead on the fastest; 0 until that is known */
} search;

static int64_t quantum(const tilemlp_plan *plan) {
  const tilemlp_machine *machine = machine_of(plan);
  return larger(64, larger(machine->item_rows, machine->item_cols));
}

/* Powers of two up to the quantum, then its multiples in steps of 2 or 3%. Taller tiles pay for
 * slow launches, and with routes, where each passes over y or dx. There a gradient's only sum is a
 * carry, of few steps. */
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
  const bool keeps_all = plan->kept_rows == tokens; /* which is to ask for speed */
  const bool has_slow_launches = machine_of(plan)->launch_seconds > 10e-6;
  const int64_t taller = routed ? 3 + (5 * keeps_all) : 1 + (keeps_all && has_slow_launches);
  const int64_t even_steps = routed ? 40 : 64;
  const int64_t step = quantum(plan);
  const int64_t most = smaller(tokens, MAX_PLANNED_ROWS * taller);
  const int64_t least = routed && plan->carried ? ceil_div(tokens, MAX_CARRY_STEPS) : 0;
  sizes list = {{0}, 0};
  for (int64_t rows = plan->context->layer->alignment; rows < most;) {
    if (rows >= least) list.values[list.count++] = rows;
    rows = rows < step ? smaller(2 * rows, step) : rows + (step * (1 + (rows / step / even_steps)));
  }
  list.values[list.count++] = most;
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

/* Whether a schedule is accurate, bounded in scratch, and no twin. If not, no shorter tile is. */
static bool is_worth_pricing(const tilemlp_plan *plan, const tilemlp_schedule *schedule,
                             const tilemlp_layout *layout) {
  const tilemlp_context *context = plan->context;
  const int64_t tokens = plan->options.tokens;
  if (context->layer->routes) { /* all of dx is open in any case, so blocks go outermost */
    return schedule->sum_bytes == 1 &&
           schedule->blocks_outer == (schedule->block < context->intermediate);
  }
  const bool has_choice = schedule->block < context->intermediate && !context->layer->tiles_outer;
  if (schedule->blocks_outer && !has_choice) return false;
  bool open = schedule->rows == tokens; /* shorter tiles may yet have a sum to keep */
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

/* Walks up in bytes, keeping the fastest of each pass, until the two together take no more than
 * `enough` seconds. Returns the bytes that they share. */
static int64_t sweep(search *s, double enough) {
  candidate *best = s->best;
  best[FORWARD] = best[BACKWARD] = (candidate){.seconds = DBL_MAX};
  int64_t bytes = 0;
  for (const candidate *next = s->list; next < s->end; next++) {
    if (next->bytes > bytes && best[FORWARD].seconds <= enough - best[BACKWARD].seconds) break;
    if (next->seconds >= WORTHWHILE * best[next->pass].seconds) continue;
    best[next->pass] = *next;
    bytes = next->bytes;
  }
  return bytes;
}

/* Where a candidate belongs in the list, or NULL if another is as small and as fast. */
static candidate *place_for(const search *s, const candidate *next) {
  candidate *at = s->list;
  for (; at < s->end && at->bytes <= next->bytes; at++) {
    if (at->pass == next->pass && at->seconds <= next->seconds) return NULL;
  }
  return at;
}

/* Once some bytes are sure to be enough, they become the budget. */
static void add_candidate(search *s, const candidate *next) {
  candidate *at = place_for(s, next);
  if (!at) return;
  memmove(at + 1, at, sizeof *at * (size_t)(s->end++ - at));
  *at = *next;
  if (next->seconds < s->fastest[next->pass]) s->fastest[next->pass] = next->seconds;
  if (s->enough > 0) s->budget = sweep(s, WORTHWHILE * s->enough);
}

/* Whether what takes at least so much may be chosen, or else named in a refusal. */
static bool may_matter(const search *s, candidate least) {
  least.seconds *= 1 + (s->byte_share * (double)least.bytes);
  return (least.bytes <= s->budget || least.bytes < s->smallest[least.pass]) &&
         (least.seconds - s->spare) / NEAR <= s->fastest[least.pass] && place_for(s, &least);
}

/* Lists one schedule if it fits, and raises `least` to its working time, which shorter tiles
 * exceed. Returns whether those are worth trying. */
static bool try_schedule(search *s, candidate *least, int64_t rows, tilemlp_cost *cost) {
  candidate next = *least;
  next.schedule.rows = rows;
  const tilemlp_plan *plan = s->plan;
  const tilemlp_layout layout = tilemlp_lay_out(plan, &next.schedule, next.pass);
  if (!is_worth_pricing(plan, &next.schedule, &layout)) return false;
  next.bytes = layout.total_bytes;
  s->smallest[next.pass] = smaller(s->smallest[next.pass], next.bytes);
  if (next.bytes > s->budget && cost->working == 0) return true;
  const uint32_t results = results_of(plan, next.pass, plan->fused);
  if (cost->working == 0) *cost = tilemlp_pass_cost(plan, results, rows, next.schedule.block);
  least->seconds = cost->working;
  if (next.pass == BACKWARD) least->seconds += tilemlp_sums_cost(plan, &next.schedule, &layout);
  next.seconds = (least->seconds + cost->idle) * (1 + (s->byte_share * (double)next.bytes));
  if (next.bytes <= s->budget) add_candidate(s, &next);
  return true;
}

/* Bisects the rows from `low` to `high`, of which none takes less time than `least`, nor fewer
 * bytes than the first. NOLINTNEXTLINE(misc-no-recursion) */
static void try_rows(search *s, candidate least, int low, int high, tilemlp_cost *costs) {
  if (low > high || !may_matter(s, least)) return;
  least.schedule.rows = s->rows.values[low];
  least.bytes = tilemlp_lay_out(s->plan, &least.schedule, least.pass).total_bytes;
  while (low <= high && may_matter(s, least)) {
    const int middle = (low + high) / 2;
    const candidate above = least;
    const bool goes_on = try_schedule(s, &least, s->rows.values[middle], &costs[middle]);
    try_rows(s, above, middle + 1, high, costs);
    high = goes_on ? middle - 1 : -1;
  }
}

/* The tallest tile is tried on its own: one tile for all tokens may take fewer bytes than two. */
static void try_all(search *s) {
  tilemlp_cost *costs = s->costs;
  const int last = s->rows.count - 1;
  for (int pass = FORWARD; pass <= BACKWARD; pass++) {
    const bool cuts = pass == BACKWARD || s->plan->context->layer->forward_blocks;
    for (int b = 0; b < (cuts ? s->blocks.count : 1); b++, costs += s->rows.count) {
      const int64_t block = cuts ? s->blocks.values[b] : s->plan->context->intermediate;
      for (int i = 0; i < (pass == BACKWARD ? VARIANTS : 1); i++) {
        candidate least = {.pass = pass, .schedule = {0, block, i & 1, i & 2 ? 4 : 1}};
        if (!try_schedule(s, &least, s->rows.values[last], &costs[last])) continue;
        try_rows(s, least, 0, last - 1, costs);
      }
    }
  }
}

/* Finds the fastest step in the budget. Unless that was `given`, it then looks for less scratch. */
static int64_t choose(search *s, bool given) {
  try_all(s);
  const int64_t bytes = sweep(s, 0);
  if (given) return bytes;
  const double fastest = s->best[FORWARD].seconds + s->best[BACKWARD].seconds;
  s->enough = AUTO_SLOWDOWN * fastest;
  s->spare = s->enough - fastest;
  s->budget = sweep(s, WORTHWHILE * s->enough);
  try_all(s);
  return sweep(s, s->enough);
}

tilemlp_status tilemlp_choose_tiles(tilemlp_plan *plan) {
  plan->forward = plan->backward =
      (tilemlp_schedule){.rows = 1, .block = plan->context->intermediate};
  if (plan->options.tokens == 0) return TILEMLP_SUCCESS;
  const bool budgeted = plan->options.tile.kind == TILEMLP_TILE_BUDGET;
  const int64_t budget = budgeted ? plan->options.tile.value : INT64_MAX;
  search s = {.plan = plan, .rows = list_rows(plan), .blocks = list_blocks(plan), .budget = budget};
  s.smallest[FORWARD] = s.smallest[BACKWARD] = INT64_MAX;
  s.fastest[FORWARD] = s.fastest[BACKWARD] = DBL_MAX;
  if (budget == INT64_MAX) s.byte_share = machine_of(plan)->byte_share;
  const size_t pairs = (size_t)s.rows.count * (size_t)s.blocks.count;
  s.costs = calloc(2 * pairs, sizeof *s.costs);
  s.list = s.end = malloc((1 + VARIANTS) * pairs * sizeof *s.list);
  const bool has_memory = s.costs && s.list;
  if (has_memory) plan->workspace_bytes = choose(&s, budgeted);
  free(s.costs);
  free(s.list);
  if (!has_memory) return tilemlp_fail(TILEMLP_OUT_OF_MEMORY, "no host memory for planning");
  const int64_t needed = larger(s.smallest[FORWARD], s.smallest[BACKWARD]);
  if (needed > budget) {
    return tilemlp_fail(TILEMLP_TOO_SMALL,
                        "the budget of %" PRId64 " bytes is too small for one tile: %s needs "
                        "%" PRId64 " bytes for %" PRId64
                        " tokens, and is much faster with some more",
                        budget, plan->context->layer->name, needed, plan->options.tokens);
  }
  plan->forward = s.best[FORWARD].schedule;
  plan->backward = s.best[BACKWARD].schedule;
  plan->forward_layout = tilemlp_lay_out(plan, &plan->forward, false);
  plan->backward_layout = tilemlp_lay_out(plan, &plan->backward, true);
  return TILEMLP_SUCCESS;
}
