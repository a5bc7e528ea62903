#include "schedule.h"

#include "cost.h"
#include "extent.h"
#include "layout.h"
#include "status.h"

#include <inttypes.h>
#include <stdlib.h>

enum {
  MAX_PLANNED_ROWS = 32768, /* taller tiles gain nothing, and scratch must stop growing */
  MAX_ROWS = 1 << 30,       /* libraries and TMA count a tile's rows in 32 bits */
  MAX_CARRY_STEPS = 512,    /* a carry loses 1/512 of a last place per step, at worst */
  MAX_SIZES = 192           /* per axis; the ladders below are shorter */
};

static const double AUTO_SLOWDOWN = 1.02;

/* More memory has to buy at least this much. */
static const double WORTHWHILE = 0.999;

typedef struct candidate {
  int64_t bytes;
  double seconds;
  bool forward;
  int order; /* breaks ties the same way under any qsort */
  tilemlp_schedule schedule;
} candidate;

typedef struct sizes {
  int64_t values[MAX_SIZES];
  int count;
} sizes;

static int64_t quantum(const tilemlp_plan *plan) {
  const tilemlp_machine *machine = machine_of(plan);
  return larger(64, larger(machine->item_rows, machine->item_cols));
}

/* Powers of two up to the quantum, then its multiples in steps of about 3%. */
static sizes list_rows(const tilemlp_plan *plan) {
  const tilemlp_tile_policy tile = plan->options.tile;
  const int64_t tokens = plan->all_rows;
  if (tile.kind == TILEMLP_TILE_ROWS || tile.kind == TILEMLP_TILE_COUNT) {
    const int64_t value = smaller(tile.value, tokens);
    const int64_t rows = tile.kind == TILEMLP_TILE_ROWS ? value : ceil_div(tokens, value);
    const int64_t most = smaller(tokens, MAX_ROWS);
    return (sizes){{smaller(round_up(rows, plan->context->layer->alignment), most)}, 1};
  }
  const int64_t step = quantum(plan);
  const int64_t most = smaller(tokens, MAX_PLANNED_ROWS);
  sizes list = {{most}, 1};
  for (int64_t rows = plan->context->layer->alignment; rows < most;) {
    list.values[list.count++] = rows;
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

enum { VARIANTS = 4 }; /* two loop orders by two kinds of sum */

/* These append to `list`, and return its new length. */
static int add_forward(const tilemlp_plan *plan, int64_t rows, int64_t block, candidate *list,
                       int count) {
  const tilemlp_schedule schedule = {.rows = rows, .block = block};
  const uint32_t results = forward_results(plan->fused);
  list[count] = (candidate){.bytes = tilemlp_forward_layout(plan, &schedule).total_bytes,
                            .seconds = tilemlp_pass_cost(plan, results, rows, schedule.block),
                            .forward = true,
                            .order = count,
                            .schedule = schedule};
  return count + 1;
}

static int add_backward(const tilemlp_plan *plan, int64_t rows, int64_t block, candidate *list,
                        int count) {
  const double seconds = tilemlp_pass_cost(plan, plan->gradients, rows, block);
  for (int i = 0; i < VARIANTS; i++) {
    const tilemlp_schedule schedule = {rows, block, .blocks_outer = (i & 1) != 0,
                                       .sum_bytes = i & 2 ? 4 : 1};
    const tilemlp_layout layout = tilemlp_backward_layout(plan, &schedule);
    if (!is_worth_pricing(plan, &schedule, &layout)) continue;
    list[count] = (candidate){.bytes = layout.total_bytes,
                              .seconds = seconds + tilemlp_sums_cost(plan, &schedule, &layout),
                              .order = count,
                              .schedule = schedule};
    count++;
  }
  return count;
}

static int by_bytes(const void *left, const void *right) {
  const candidate *a = left;
  const candidate *b = right;
  if (a->bytes != b->bytes) return a->bytes < b->bytes ? -1 : 1;
  return a->order - b->order;
}

typedef struct choice {
  const candidate *forward, *backward;
} choice;

/* Walks up in bytes, keeping the fastest of each pass, until the budget ends or the two together
 * take no more than `enough` seconds. The smallest pair is taken even if it is over the budget. */
static choice sweep(const candidate *list, int count, int64_t budget, double enough) {
  choice best = {NULL, NULL};
  for (const candidate *next = list; next < list + count; next++) {
    if (best.forward && best.backward &&
        (next->bytes > budget || best.forward->seconds + best.backward->seconds <= enough)) {
      break;
    }
    const candidate **held = next->forward ? &best.forward : &best.backward;
    if (!*held || next->seconds < WORTHWHILE * (*held)->seconds) *held = next;
  }
  return best;
}

static void adopt(tilemlp_plan *plan, choice best) {
  plan->forward = best.forward->schedule;
  plan->backward = best.backward->schedule;
  plan->forward_layout = tilemlp_forward_layout(plan, &plan->forward);
  plan->backward_layout = tilemlp_backward_layout(plan, &plan->backward);
  plan->workspace_bytes = larger(best.forward->bytes, best.backward->bytes);
}

tilemlp_status tilemlp_choose_tiles(tilemlp_plan *plan) {
  if (plan->options.tokens == 0) {
    plan->forward = plan->backward =
        (tilemlp_schedule){.rows = 1, .block = plan->context->intermediate};
    return TILEMLP_SUCCESS;
  }
  const sizes rows = list_rows(plan);
  const sizes blocks = list_blocks(plan);
  candidate *list = malloc(sizeof *list * (size_t)(rows.count * blocks.count * (1 + VARIANTS)));
  if (!list) return tilemlp_fail(TILEMLP_OUT_OF_MEMORY, "no host memory for planning");
  int count = 0;
  for (int r = 0; r < rows.count; r++) {
    const bool cuts = plan->context->layer->forward_blocks;
    if (!cuts) count = add_forward(plan, rows.values[r], plan->context->intermediate, list, count);
    for (int b = 0; b < blocks.count; b++) {
      if (cuts) count = add_forward(plan, rows.values[r], blocks.values[b], list, count);
      count = add_backward(plan, rows.values[r], blocks.values[b], list, count);
    }
  }
  qsort(list, (size_t)count, sizeof *list, by_bytes);

  const bool budgeted = plan->options.tile.kind == TILEMLP_TILE_BUDGET;
  const int64_t budget = budgeted ? plan->options.tile.value : INT64_MAX;
  choice best = sweep(list, count, budget, 0);
  if (!budgeted && best.forward && best.backward) {
    const double fastest = best.forward->seconds + best.backward->seconds;
    best = sweep(list, count, budget, AUTO_SLOWDOWN * fastest);
  }
  if (best.forward && best.backward) adopt(plan, best);
  free(list);

  if (plan->workspace_bytes <= budget) return TILEMLP_SUCCESS;
  return tilemlp_fail(TILEMLP_TOO_SMALL,
                      "the budget of %" PRId64 " bytes is too small for one tile: %s needs %" PRId64
                      " bytes for %" PRId64 " tokens, and is much faster with some more",
                      budget, plan->context->layer->name, plan->workspace_bytes,
                      plan->options.tokens);
}
