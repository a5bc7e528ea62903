/* Predicts a schedule's time from the sizes and the machine: the waves of each launch, plus the
 * bytes that it moves. It only has to rank schedules. */
#include "tilemlp_internal.h"

/* On a power-limited card an idle multiprocessor lets the busy ones clock higher, so a partly
 * filled wave costs less than a full one. */
static const double IDLE_COST = 0.7;

/* Products that start together, and share the workers item by item. */
typedef struct launch {
  double busy;     /* seconds, if the items could be spread evenly */
  double waves;    /* the longest that one product's whole waves take */
  double shortest; /* the shortest item */
  double bytes;
  int products;
} launch;

static void add_product(launch *into, const tilemlp_plan *plan, int64_t m, int64_t n, int64_t k) {
  const tilemlp_machine *machine = tilemlp_plan_machine(plan);
  const int64_t across = tilemlp_ceil_div(n, machine->item_cols);
  const int64_t items = tilemlp_ceil_div(m, machine->item_rows) * across;
  const double workers = (double)machine->workers;

  /* A product narrower than one item still pays for the item. */
  const double cols = (double)tilemlp_max(n, machine->item_cols) / (double)across;
  const double item = 2 * (double)machine->item_rows * cols * (double)k * workers / machine->flops;
  const double waves = item * (double)tilemlp_ceil_div(items, machine->workers);
  into->busy += item * (double)items / workers;
  if (waves > into->waves) into->waves = waves;
  if (into->products++ == 0 || item < into->shortest) into->shortest = item;

  const double elements = ((double)(m + n) * (double)k) + ((double)m * (double)n);
  into->bytes += elements * (double)tilemlp_dtype_bytes(plan->context->layer->dtype);
}

/* The time of what was added, which is then forgotten. */
static double finish(launch *from, const tilemlp_plan *plan) {
  const tilemlp_machine *machine = tilemlp_plan_machine(plan);
  if (from->products == 0) return 0;
  const double mixed = from->products > 1 ? from->busy + (from->shortest / 2) : 0;
  const double span = from->waves > mixed ? from->waves : mixed;
  const double seconds = machine->launch_seconds + from->busy + (IDLE_COST * (span - from->busy)) +
                         (from->bytes / machine->bytes_per_second);
  *from = (launch){0};
  return seconds;
}

static double product_cost(const tilemlp_plan *plan, int64_t m, int64_t n, int64_t k) {
  launch alone = {0};
  add_product(&alone, plan, m, n, k);
  return finish(&alone, plan);
}

/* A library's pointwise pass over `buffers` buffers. */
static double pointwise_cost(const tilemlp_plan *plan, int64_t rows, int64_t units, int buffers) {
  const tilemlp_machine *machine = tilemlp_plan_machine(plan);
  const int64_t bytes = buffers * rows * tilemlp_value_row_bytes(plan->context, units);
  return machine->launch_seconds + ((double)bytes / machine->bytes_per_second);
}

static double forward_tile_cost(const tilemlp_plan *plan, int64_t rows) {
  const tilemlp_context *context = plan->context;
  const int64_t hidden = context->layer->hidden;
  const int64_t units = context->intermediate;
  if (rows == 0) return 0;
  return product_cost(plan, rows, context->pre_per_unit * units, hidden) +
         (plan->fused ? 0 : pointwise_cost(plan, rows, units, context->pre_per_unit + 1)) +
         product_cost(plan, rows, hidden, units);
}

/* From X and dY to A, dG and dU, for the share of the tokens that is recomputed and the rest. */
static double hidden_cost(const tilemlp_plan *plan, int64_t rows, int64_t units) {
  const int64_t hidden = plan->context->layer->hidden;
  const int pre = plan->context->pre_per_unit;
  const double kept = (double)plan->kept_rows / (double)plan->options.tokens;
  if (!plan->needs_value && !plan->needs_pre_grad) return 0;

  const double backproject = product_cost(plan, rows, units, hidden);
  if (plan->fused) {
    /* One kernel, whose items are half as wide and pass over hidden once per product. */
    const double fused = product_cost(plan, rows, 2 * units, hidden * (pre + 1) / 2);
    return (kept * backproject) + ((1 - kept) * fused);
  }
  return ((1 - kept) * product_cost(plan, rows, pre * units, hidden)) + backproject +
         pointwise_cost(plan, rows, units, 2 * (pre + 1));
}

static double backward_tile_cost(const tilemlp_plan *plan, int64_t rows, int64_t units) {
  const tilemlp_layer *layer = plan->context->layer;
  if (rows == 0 || units == 0) return 0;
  double seconds = hidden_cost(plan, rows, units);
  launch together = {0};
  for (const tilemlp_step *step = layer->steps; step < layer->steps + layer->step_count; step++) {
    if (step->stage != TILEMLP_STAGE_GRADIENT || !tilemlp_wanted(plan, step)) continue;
    const tilemlp_view *left = step->terms[0][0];
    const tilemlp_axis summed = left->rows == step->out->rows ? left->cols : left->rows;
    add_product(&together, plan, tilemlp_extent(layer, step->out->rows, rows, units),
                tilemlp_extent(layer, step->out->cols, rows, units),
                tilemlp_extent(layer, summed, rows, units) * tilemlp_term_count(step));
    if (!plan->fused) seconds += finish(&together, plan);
  }
  return seconds + finish(&together, plan);
}

/* What summing a gradient in several steps moves, beyond writing it once per step. */
static double sum_bytes(const tilemlp_plan *plan, const tilemlp_schedule *schedule,
                        const tilemlp_step *step, int scratch_bytes) {
  const tilemlp_context *context = plan->context;
  const int64_t tokens = plan->options.tokens;
  const double elements =
      (double)tilemlp_extent(context->layer, step->out->rows, tokens, context->intermediate) *
      (double)tilemlp_extent(context->layer, step->out->cols, tokens, context->intermediate);
  const double steps = (double)tilemlp_contributions(plan, schedule, step);
  if (scratch_bytes == 1) return elements * (steps - 1) * tilemlp_plan_machine(plan)->carry_bytes;

  /* An accumulator is also read out at the end, by a pass that nothing hides. */
  return elements * (((steps - 1) * 6) + (scratch_bytes ? 24 : 0));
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

double tilemlp_backward_cost(const tilemlp_plan *plan, const tilemlp_schedule *schedule,
                             const tilemlp_layout *layout) {
  const tilemlp_layer *layer = plan->context->layer;
  const int64_t units = plan->context->intermediate;
  const int64_t whole_blocks = units / schedule->block;
  double bytes = 0;
  for (int i = 0; i < layer->step_count; i++) {
    if (!tilemlp_wanted(plan, &layer->steps[i])) continue;
    bytes += sum_bytes(plan, schedule, &layer->steps[i], layout->sums[i].bytes);
  }
  return ((double)whole_blocks * block_cost(plan, schedule->rows, schedule->block)) +
         block_cost(plan, schedule->rows, units % schedule->block) +
         (bytes / tilemlp_plan_machine(plan)->bytes_per_second);
}
