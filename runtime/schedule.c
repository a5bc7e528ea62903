/* The planner: lists the schedules that a policy allows, and picks one by bytes and predicted time.
 *
 * Forward and backward share the workspace but not their tiles. Forward has no sums to keep open,
 * so it takes whole rows of units, as many as pay. Backward may also cut the units into blocks,
 * which keeps its tiles tall in a small budget. */
#include "tilemlp_internal.h"

#include <inttypes.h>
#include <stdlib.h>

enum {
  MAX_PLANNED_ROWS = 32768, /* taller tiles gain nothing, and scratch must stop growing */
  MAX_ROWS = 1 << 30,       /* libraries and TMA count a tile's rows in 32 bits */
  MAX_CARRY_STEPS = 512,    /* a carry loses 1/512 of a last place per step, at worst */
  MIN_BLOCK = 8,
  MAX_SIZES = 192 /* per axis; the ladders below are shorter */
};

static const double AUTO_SLOWDOWN = 1.02;

/* More memory has to buy at least this much. */
static const double WORTHWHILE = 0.999;

typedef struct candidate {
  int64_t bytes;
  double seconds;
  bool forward; /* then only schedule.rows counts */
  int order;    /* breaks ties the same way under any qsort */
  tilemlp_schedule schedule;
} candidate;

typedef struct sizes {
  int64_t values[MAX_SIZES];
  int count;
} sizes;

static int64_t quantum(const tilemlp_plan *plan) {
  const tilemlp_machine *machine = tilemlp_plan_machine(plan);
  return tilemlp_max(64, tilemlp_max(machine->item_rows, machine->item_cols));
}

/* Powers of two up to the quantum, then its multiples in steps of about 3%. */
static sizes list_rows(const tilemlp_plan *plan) {
  const tilemlp_tile_policy tile = plan->options.tile;
  const int64_t tokens = plan->options.tokens;
  if (tile.kind == TILEMLP_TILE_ROWS || tile.kind == TILEMLP_TILE_COUNT) {
    const int64_t value = tilemlp_min(tile.value, tokens);
    const int64_t rows = tile.kind == TILEMLP_TILE_ROWS ? value : tilemlp_ceil_div(tokens, value);
    const int64_t most = tilemlp_min(tokens, MAX_ROWS);
    return (sizes){{tilemlp_min(tilemlp_round_up(rows, tilemlp_grain(plan->context->layer)), most)},
                   1};
  }
  const int64_t step = quantum(plan);
  const int64_t most = tilemlp_min(tokens, MAX_PLANNED_ROWS);
  sizes list = {{most}, 1};
  for (int64_t rows = tilemlp_grain(plan->context->layer); rows < most;) {
    list.values[list.count++] = rows;
    rows = rows < step ? tilemlp_min(2 * rows, step) : rows + (step * (1 + (rows / step / 40)));
  }
  return list;
}

/* Nearly even splits down to the quantum, then halves. */
static sizes list_blocks(const tilemlp_plan *plan) {
  const int64_t units = plan->context->intermediate;
  const tilemlp_tile_kind kind = plan->options.tile.kind;
  if (plan->options.block) return (sizes){{tilemlp_min(plan->options.block, units)}, 1};
  sizes list = {{units}, 1};
  if (kind == TILEMLP_TILE_ROWS || kind == TILEMLP_TILE_COUNT) return list;

  const int64_t step = quantum(plan);
  for (int64_t parts = 2; list.values[list.count - 1] > step; parts += 1 + (parts / 8)) {
    const int64_t block = tilemlp_round_up(tilemlp_ceil_div(units, parts), step);
    if (block < list.values[list.count - 1]) list.values[list.count++] = block;
  }
  for (int64_t block = step / 2;
       block >= tilemlp_max(MIN_BLOCK, tilemlp_grain(plan->context->layer)); block /= 2) {
    if (block < units) list.values[list.count++] = tilemlp_buffer_stride(block);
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
  /* It would cast every tile's tokens again for each block. */
  if (schedule->blocks_outer && context->layer->fp8) return false;
  bool open = false;
  for (int i = 0; i < context->layer->step_count; i++) {
    const tilemlp_step *step = &context->layer->steps[i];
    if (step->stage != TILEMLP_STAGE_GRADIENT || !layout->sums[i].bytes) continue;
    open = true;
    if (schedule->sum_bytes == 1 && tilemlp_contributions(plan, schedule, step) > MAX_CARRY_STEPS) {
      return false;
    }
    /* With blocks outermost, all of dx is open. That pays only while the weights are larger. */
    if (schedule->blocks_outer && step->out->source == TILEMLP_SOURCE_DX &&
        tokens > (context->pre_per_unit + 1) * context->intermediate) {
      return false;
    }
  }
  return open || schedule->sum_bytes == 1;
}

enum { VARIANTS = 4 }; /* two loop orders by two kinds of sum */

/* These append to `list`, and return its new length. */
static int add_forward(const tilemlp_plan *plan, int64_t rows, candidate *list, int count) {
  list[count] = (candidate){.bytes = tilemlp_forward_layout(plan, rows).total_bytes,
                            .seconds = tilemlp_forward_cost(plan, rows),
                            .forward = true,
                            .order = count,
                            .schedule = {.rows = rows}};
  return count + 1;
}

static int add_backward(const tilemlp_plan *plan, int64_t rows, int64_t block, candidate *list,
                        int count) {
  const double seconds = tilemlp_backward_cost(plan, rows, block);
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

static void adopt(tilemlp_plan *plan, int64_t forward_rows, tilemlp_schedule schedule) {
  plan->forward_rows = forward_rows;
  plan->forward_layout = tilemlp_forward_layout(plan, forward_rows);
  plan->schedule = schedule;
  plan->layout = tilemlp_backward_layout(plan, &schedule);
  plan->workspace_bytes = tilemlp_max(plan->forward_layout.total_bytes, plan->layout.total_bytes);
}

tilemlp_status tilemlp_choose_tiles(tilemlp_plan *plan) {
  if (plan->options.tokens == 0) {
    plan->forward_rows = 1;
    plan->schedule = (tilemlp_schedule){.rows = 1, .block = plan->context->intermediate};
    return tilemlp_ok();
  }
  const sizes rows = list_rows(plan);
  const sizes blocks = list_blocks(plan);
  candidate *list = malloc(sizeof *list * (size_t)(rows.count * (1 + (blocks.count * VARIANTS))));
  if (!list) return tilemlp_fail(TILEMLP_OUT_OF_MEMORY, "no host memory for planning");
  int count = 0;
  for (int r = 0; r < rows.count; r++) {
    count = add_forward(plan, rows.values[r], list, count);
    for (int b = 0; b < blocks.count; b++) {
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
  if (best.forward && best.backward) {
    adopt(plan, best.forward->schedule.rows, best.backward->schedule);
  }
  free(list);

  if (plan->workspace_bytes <= budget) return tilemlp_ok();
  return tilemlp_fail(TILEMLP_TOO_SMALL,
                      "the budget of %" PRId64 " bytes is too small for one tile: %s needs %" PRId64
                      " bytes for %" PRId64 " tokens, and is much faster with some more",
                      budget, plan->context->layer->name, plan->workspace_bytes,
                      plan->options.tokens);
}
