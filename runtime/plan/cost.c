/* Predicts a schedule's time from the sizes and the machine: the waves of each launch, plus the
 * bytes that it moves. It only has to rank schedules. */
#include "plan.h"

/* On a power-limited card an idle multiprocessor lets the busy ones clock higher, so a partly
 * filled wave costs less than a full one. */
static const double IDLE_COST = 0.7;

/* Fused tiles this tall hide the weights' open sums. Shorter ones pay up to twice as much. */
static const int64_t HIDING_ROWS = 2048;

/* All the items of a launch that take equally long. */
typedef struct product {
  double items, seconds;
} product;

/* Products that start together. Workers take their items longest first, each as it comes free. */
typedef struct launch {
  product products[TILEMLP_MAX_PRODUCTS];
  int count;
  double bytes, launches;
} launch;

static void add_work(launch *into, const tilemlp_machine *machine, const tilemlp_work *work,
                     const tilemlp_lengths *lengths, bool pairs) {
  const int64_t m = length_of(work->m, lengths);
  const int64_t n = length_of(work->n, lengths);
  const int64_t k = length_of(work->k, lengths);
  const double elements = ((double)(m + n) * (double)k) + ((double)m * (double)n);
  into->bytes += elements * (double)work->element_bytes;
  into->launches = work->overlaps ? 1.5 : 1;
  if (k == 0) return;
  const int64_t across = ceil_div(n, machine->item_cols);

  /* Items may be narrower to fit, but only a little. */
  const int64_t cols = larger(ceil_div(n, across), machine->item_cols * 7 / 8);
  const double operations = 2 * (double)(machine->item_rows * cols) * (double)k;
  const double seconds =
      machine->item_seconds + (operations * (double)machine->workers / machine->flops);
  product *at = into->products;
  product *end = at + into->count;
  while (at < end && at->seconds > seconds) at++;
  if (at == end || at->seconds < seconds) {
    for (into->count++; end > at; end--) *end = end[-1];
    *at = (product){0, seconds};
  }
  const int64_t down = ceil_div(m, machine->item_rows);

  /* The fused kernels take their items in pairs, one above or beside the other. */
  const int64_t odd = pairs && down % 2 ? across % 2 * smaller(down, across) : 0;
  at->items += (double)((down * across) + odd);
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
      const double most = left / first->workers;
      const double ahead = team_count == 1 ? most : ((*busy - first->free_at) / each) - 1;
      const double rounds = (double)larger(1, (int64_t)(ahead < most ? ahead : most));
      left -= rounds * first->workers;
      first->free_at += rounds * each;
      if (first->free_at > end) end = first->free_at;
    }
  }
  return end;
}

/* Adds `times` tiles, each taken to have the same share of kept tokens. */
static void add_tiles(tilemlp_cost *cost, const tilemlp_plan *plan, uint32_t results, int64_t rows,
                      int64_t units, double times) {
  if (rows == 0 || units == 0) return;
  const tilemlp_layer *layer = plan->context->layer;
  const tilemlp_machine *machine = machine_of(plan);
  const tilemlp_work *work = plan->fused ? layer->fused_work : layer->library_work;
  const int count = plan->fused ? layer->fused_work_count : layer->library_work_count;
  const int64_t tokens = plan->options.tokens;
  const tilemlp_lengths lengths = lengths_of(rows, tokens, units, plan->context->intermediate);
  const double kept = (double)plan->kept_rows / (double)plan->all_rows;
  const double anew = units < plan->context->intermediate ? 1 : (double)rows / (double)tokens;
  const double shares[] = {1, kept, 1 - kept, anew}; /* by tilemlp_rows */

  launch together = {0};
  for (int i = 0; i < count; i++) {
    if (!(work[i].needs & results) || shares[work[i].rows] == 0) continue;
    add_work(&together, machine, &work[i], &lengths, plan->fused);
    int next = i + 1;
    while (next < count && !(work[next].needs & results)) next++;
    if (next < count && work[next].launch == work[i].launch) continue;
    double busy = 0;
    const double end = makespan(&together, (double)machine->workers, &busy);
    const double fixed = together.launches * machine->launch_seconds;
    const double launches = times * shares[work[i].rows];
    cost->working += launches * (fixed + busy + (together.bytes / machine->bytes_per_second));
    cost->idle += launches * IDLE_COST * (end - busy);
    together = (launch){0};
  }
}

tilemlp_cost tilemlp_pass_cost(const tilemlp_plan *plan, uint32_t results, int64_t rows,
                               int64_t block) {
  const int64_t units = plan->context->intermediate;
  const int64_t tiles = plan->all_rows / rows;
  const int64_t blocks = units / block;
  tilemlp_cost cost = {0, 0};
  add_tiles(&cost, plan, results, rows, block, (double)tiles * (double)blocks);
  add_tiles(&cost, plan, results, rows, units % block, (double)tiles);
  add_tiles(&cost, plan, results, plan->all_rows % rows, block, (double)blocks);
  add_tiles(&cost, plan, results, plan->all_rows % rows, units % block, 1);
  return cost;
}

/* Summing a gradient in several launches costs more than writing it once in each. */
double tilemlp_sums_cost(const tilemlp_plan *plan, const tilemlp_schedule *schedule,
                         const tilemlp_layout *layout) {
  const tilemlp_context *context = plan->context;
  const tilemlp_machine *machine = machine_of(plan);
  const int64_t tokens = plan->options.tokens;
  const tilemlp_lengths all =
      lengths_of(tokens, tokens, context->intermediate, context->intermediate);
  double seconds = 0;
  for (int i = 0; i < context->layer->gradients_count; i++) {
    const tilemlp_gradient *gradient = &context->layer->gradients[i];
    if (!(plan->gradients & TILEMLP_FOR(gradient->result))) continue;
    const double elements =
        (double)length_of(gradient->rows, &all) * (double)length_of(gradient->cols, &all);
    const double passes = (double)(tilemlp_contributions(plan, schedule, gradient) - 1);
    const int scratch_bytes = layout->sums[i].bytes;
    const double exposure = (double)HIDING_ROWS / (double)larger(schedule->rows, HIDING_ROWS / 2);
    double bytes_each = scratch_bytes == 1 ? machine->carry_bytes : 6;
    if (plan->fused && gradient->result != TILEMLP_DX && exposure > 1) bytes_each *= exposure;

    /* An accumulator is also read out at the end, by a pass that nothing hides. */
    const double rounding = scratch_bytes == 4 ? 8 / context->device.library.bytes_per_second : 0;
    seconds += elements * ((passes * bytes_each / machine->bytes_per_second) + rounding);
  }
  return seconds;
}
