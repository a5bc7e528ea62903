/* Predicts a schedule's time from the sizes and the machine: the waves of each launch, plus the
 * bytes that it moves. It only has to rank schedules. */
#include "tilemlp_internal.h"

/* On a power-limited card an idle multiprocessor lets the busy ones clock higher, so a partly
 * filled wave costs less than a full one. */
static const double IDLE_COST = 0.7;

/* Products that start together. Workers take their items longest first, each as it comes free. */
typedef struct launch {
  struct {
    double items, seconds; /* how many, and how long each */
  } products[TILEMLP_MAX_PRODUCTS];
  int count;
  double bytes;
} launch;

static void add_product(launch *into, const tilemlp_plan *plan, int64_t m, int64_t n, int64_t k) {
  const tilemlp_machine *machine = tilemlp_plan_machine(plan);
  const int64_t across = tilemlp_ceil_div(n, machine->item_cols);

  /* Items may be narrower to fit, but only a little. */
  const int64_t cols = tilemlp_max(tilemlp_ceil_div(n, across), machine->item_cols * 7 / 8);
  const double operations = 2 * (double)(machine->item_rows * cols) * (double)k;
  const double seconds =
      machine->item_seconds + (operations * (double)machine->workers / machine->flops);
  int at = into->count++;
  for (; at > 0 && into->products[at - 1].seconds < seconds; at--) {
    into->products[at] = into->products[at - 1];
  }
  into->products[at].items = (double)(tilemlp_ceil_div(m, machine->item_rows) * across);
  into->products[at].seconds = seconds;

  const double elements = ((double)(m + n) * (double)k) + ((double)m * (double)n);
  const tilemlp_layer *layer = plan->context->layer;
  into->bytes += elements * (double)(layer->fp8 ? 1 : tilemlp_dtype_bytes(layer->dtype));
}

/* Workers that come free at the same time. A product's last items split one such team in two. */
typedef struct team {
  double workers, free_at;
} team;

/* When the last item of a launch ends, and through `busy` when the average worker does. */
static double makespan(const launch *from, double workers, double *busy) {
  team teams[TILEMLP_MAX_PRODUCTS + 1] = {{workers, 0}};
  int team_count = 1;
  double end = 0;
  *busy = 0;
  for (int p = 0; p < from->count; p++) {
    const double each = from->products[p].seconds;
    double left = from->products[p].items;
    *busy += left * each / workers;
    while (left > 0) {
      team *first = teams;
      for (team *other = teams; other < teams + team_count; other++) {
        if (other->free_at < first->free_at) first = other;
      }
      if (left < first->workers) {
        teams[team_count++] = (team){first->workers - left, first->free_at};
        first->workers = left;
      }

      /* A team may take at once the rounds that end well before the average worker does. */
      const double ahead = (*busy - first->free_at) / each - 1;
      const double most = left / first->workers;
      const double rounds = (double)tilemlp_max(1, (int64_t)(ahead < most ? ahead : most));
      left -= rounds * first->workers;
      first->free_at += rounds * each;
      if (first->free_at > end) end = first->free_at;
    }
  }
  return end;
}

/* The time of what was added, which is then forgotten. */
static double finish(launch *from, const tilemlp_plan *plan) {
  const tilemlp_machine *machine = tilemlp_plan_machine(plan);
  if (from->count == 0) return 0;
  double busy = 0;
  const double end = makespan(from, (double)machine->workers, &busy);
  const double moving = from->bytes / machine->bytes_per_second;
  *from = (launch){0};
  return machine->launch_seconds + busy + (IDLE_COST * (end - busy)) + moving;
}

static double product_cost(const tilemlp_plan *plan, int64_t m, int64_t n, int64_t k) {
  launch alone = {0};
  add_product(&alone, plan, m, n, k);
  return finish(&alone, plan);
}

/* The activation's pass over `buffers` buffers, which the fused path does not make. */
static double pointwise_cost(const tilemlp_plan *plan, int64_t rows, int64_t units, int buffers) {
  const tilemlp_machine *machine = tilemlp_plan_machine(plan);
  const int64_t bytes = buffers * rows * tilemlp_value_row_bytes(plan->context, units);
  return plan->fused ? 0 : machine->launch_seconds + ((double)bytes / machine->bytes_per_second);
}

static double forward_tile_cost(const tilemlp_plan *plan, int64_t rows) {
  const tilemlp_context *context = plan->context;
  const int64_t hidden = context->layer->hidden;
  const int64_t units = context->intermediate;
  if (rows == 0) return 0;
  return product_cost(plan, rows, context->pre_per_unit * units, hidden) +
         pointwise_cost(plan, rows, units, context->pre_per_unit + 1) +
         product_cost(plan, rows, hidden, units);
}

/* From X and dY to A, dG and dU, for the share of the tokens that is recomputed and the rest. */
static double hidden_cost(const tilemlp_plan *plan, int64_t rows, int64_t units) {
  const int64_t hidden = plan->context->layer->hidden;
  const int pre = plan->context->pre_per_unit;
  const double kept = (double)plan->kept_rows / (double)plan->options.tokens;
  if (!plan->needs_value && !plan->needs_pre_grad) return 0;
  const double backproject = product_cost(plan, rows, units, hidden);
  double recomputing = 0;
  if (plan->fused) {
    /* G and U start in dA's last wave. */
    launch both = {0};
    add_product(&both, plan, rows, units, hidden);
    add_product(&both, plan, rows, pre * units, hidden);
    recomputing = finish(&both, plan) + (tilemlp_plan_machine(plan)->launch_seconds / 2);
  } else {
    recomputing = backproject + product_cost(plan, rows, pre * units, hidden);
  }
  return (kept * backproject) + ((1 - kept) * recomputing) +
         pointwise_cost(plan, rows, units, 2 * (pre + 1));
}

static double backward_tile_cost(const tilemlp_plan *plan, int64_t rows, int64_t units) {
  const tilemlp_layer *layer = plan->context->layer;
  if (rows == 0 || units == 0) return 0;
  double seconds = hidden_cost(plan, rows, units);
  launch together = {0};
  for (const tilemlp_step *step = layer->steps; step < layer->steps + layer->step_count; step++) {
    if (step->stage != TILEMLP_STAGE_GRADIENT || !tilemlp_wanted(plan, step)) continue;
    const tilemlp_axis summed = tilemlp_summed_axis(step->terms[0][0], step->out->rows);
    add_product(&together, plan, tilemlp_extent(layer, step->out->rows, rows, units),
                tilemlp_extent(layer, step->out->cols, rows, units),
                tilemlp_extent(layer, summed, rows, units) * tilemlp_term_count(step));
    if (!plan->fused) seconds += finish(&together, plan);
  }
  return seconds + finish(&together, plan);
}

/* What summing a gradient in several steps costs, beyond writing it once per step. */
static double sum_cost(const tilemlp_plan *plan, const tilemlp_schedule *schedule,
                       const tilemlp_step *step, int scratch_bytes) {
  const tilemlp_context *context = plan->context;
  const int64_t tokens = plan->options.tokens;
  const double elements =
      (double)tilemlp_extent(context->layer, step->out->rows, tokens, context->intermediate) *
      (double)tilemlp_extent(context->layer, step->out->cols, tokens, context->intermediate);
  const double steps = (double)tilemlp_contributions(plan, schedule, step);
  const tilemlp_machine *machine = tilemlp_plan_machine(plan);
  const double bytes_each = scratch_bytes == 1 ? machine->carry_bytes : 6;

  /* An accumulator is also read out at the end, by a pass that nothing hides. */
  const double settling = scratch_bytes == 4 ? 8 / context->device.library.bytes_per_second : 0;
  return elements * (((steps - 1) * bytes_each / machine->bytes_per_second) + settling);
}

const tilemlp_machine *tilemlp_plan_machine(const tilemlp_plan *plan) {
  return plan->fused ? &plan->context->device.fused : &plan->context->device.library;
}

double tilemlp_forward_cost(const tilemlp_plan *plan, int64_t rows) {
  const int64_t whole_tiles = plan->options.tokens / rows;
  return ((double)whole_tiles * forward_tile_cost(plan, rows)) +
         forward_tile_cost(plan, plan->options.tokens % rows);
}

static double block_cost(const tilemlp_plan *plan, int64_t rows, int64_t units) {
  const int64_t whole_tiles = plan->options.tokens / rows;
  return ((double)whole_tiles * backward_tile_cost(plan, rows, units)) +
         backward_tile_cost(plan, plan->options.tokens % rows, units);
}

double tilemlp_backward_cost(const tilemlp_plan *plan, int64_t rows, int64_t block) {
  const int64_t units = plan->context->intermediate;
  const int64_t whole_blocks = units / block;
  return ((double)whole_blocks * block_cost(plan, rows, block)) +
         block_cost(plan, rows, units % block);
}

double tilemlp_sums_cost(const tilemlp_plan *plan, const tilemlp_schedule *schedule,
                         const tilemlp_layout *layout) {
  const tilemlp_layer *layer = plan->context->layer;
  double seconds = 0;
  for (int i = 0; i < layer->step_count; i++) {
    if (!tilemlp_wanted(plan, &layer->steps[i])) continue;
    seconds += sum_cost(plan, schedule, &layer->steps[i], layout->sums[i].bytes);
  }
  return seconds;
}
