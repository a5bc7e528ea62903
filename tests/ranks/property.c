/* Random ties, groups, reuse and orders of use. The model checks the sums, and that weights are
 * whole for as long as they are in use; this file checks how often gradients leave. */
#include "ranks/suites.h"

#include "support/numbers.h"

typedef struct dice {
  uint64_t seed;
  int64_t rolls;
} dice;

static int roll(dice *d, int sides) {
  return (int)((random_bits(d->seed, d->rolls++) >> 16) % (uint64_t)sides);
}

/* Takes over some of the weights of an earlier block of the same spec. */
static void draw_block(model *m, dice *d) {
  static const layer_id choices[] = {STACKED, PAIRED, PAIRED, TIED};
  block *mlp = add_block(m, choices[roll(d, 4)], roll(d, 4));
  const block *earlier = &m->blocks[roll(d, m->block_count)];
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    if (!mlp->params[i]) continue;
    mlp->params[i]->frozen = roll(d, 6) == 0;
    if (earlier->layer == mlp->layer && roll(d, 2)) mlp->params[i] = earlier->params[i];
  }
}

static void draw_operations(model *m, dice *d, int tables) {
  m->operation_count = 0;
  for (int left = 1 + roll(d, 7); left > 0; left--) {
    operation *op = add_operation(m, (operation){.weight = 0.3});
    if (roll(d, 2)) {
      op->mlp = &m->blocks[roll(d, m->block_count)];
    } else {
      op->table = &m->tensors[roll(d, tables)];
      op->kind = roll(d, 2) ? EMBED : HEAD;
      if (op->table->shape.rows == 1) op->kind = SCALE;
    }
    if (roll(d, 3) == 0) op->inside = &m->tensors[roll(d, tables)];
    op->dead = roll(d, 6) == 0;
    op->replayed = roll(d, 4) == 0;
  }
}

static void mark(const model *m, const tensor *one, bool *reached) {
  if (one && !one->frozen) reached[one - m->tensors] = true;
}

/* Adds the trainable tensors that the backward pass reaches. */
static void mark_reached(const model *m, bool *reached) {
  for (const operation *op = m->operations; op < m->operations + m->operation_count; op++) {
    if (op->dead) continue;
    mark(m, op->table, reached);
    mark(m, op->inside, reached);
    for (int i = 0; op->mlp && i < TILEMLP_MAX_PARAMS; i++) mark(m, op->mlp->params[i], reached);
  }
}

static void expect_reductions(const bool *due) {
  int expected = 0, actual = 0;
  for (int i = 0; i < MAX_TENSORS; i++) expected += due[i];
  for (int i = 0; i < everyone.recorded_count; i++) {
    actual += everyone.recorded[i].kind != TILEMLP_ALL_GATHER;
  }
  if (actual != expected)
    complain("rank %d: %d reductions, not %d", everyone.rank, actual, expected);
}

/* Each micro-batch runs its own program. */
static void random_step(model *m, dice *d, backend which, int tables) {
  bool open[MAX_TENSORS] = {0};
  const bool none[MAX_TENSORS] = {0};
  for (int left = roll(d, 2); left >= 0; left--) {
    draw_operations(m, d, tables);
    mark_reached(m, open);
    tilemlp_batch_options options = in_tiles(TILEMLP_TILE_COUNT, 1 + roll(d, 4));
    options.accumulate = left > 0;
    options.keep = roll(d, 2) ? TILEMLP_KEEP_ALL : TILEMLP_KEEP_NONE;
    everyone.recorded_count = 0;
    backward(forward(m, tokens_for(roll(d, ALL_EMPTY)), options), false);

    const bool leaves = which == FSDP || left == 0;
    if (which < TENSOR && !(which == EMITTING && leaves)) expect_reductions(leaves ? open : none);
    for (int i = 0; leaves && i < MAX_TENSORS; i++) open[i] = false;
  }
  optimize(m);
}

static void random_model(int seed, backend which, tilemlp_gather format) {
  set_scene("seed %d, %s, gather format %d", seed, backend_name(which), (int)format);
  dice d = {(uint64_t)seed, 0};
  model *m = model_create(PLAIN);
  m->gather = format;
  const int tables = 1 + roll(&d, 4);
  for (int i = 0; i < tables; i++) {
    const int rows = 1 + roll(&d, 6);
    tensor *table = add_table(m, rows, roll(&d, 4));
    table->names = 1 + roll(&d, 3);
    table->frozen = roll(&d, 6) == 0;
  }
  for (int left = 1 + roll(&d, 4); left > 0; left--) draw_block(m, &d);
  require_ok("start", model_start(m, config_for(which)));
  for (int step = 0; step < (everyone.slow ? 1 : 2); step++) random_step(m, &d, which, tables);
  model_destroy(m);
}

void random_models(void) {
  for (int seed = 1; seed <= (everyone.slow ? 1 : 400 / everyone.ranks); seed++) {
    random_model(seed, seed % 2 ? FSDP : seed / 2 % everyone.backends, TILEMLP_GATHER_DTYPE);
  }
}

void random_models_on_borrowed_buffers(void) {
  for (int seed = 1; seed <= (everyone.slow ? 2 : 120 / everyone.ranks); seed++) {
    random_model(1000 + seed, seed % 2 ? BORROWING : EMITTING, TILEMLP_GATHER_DTYPE);
  }
}

void random_models_gathered_as_fp8(void) {
  for (int seed = 1; seed <= (everyone.slow ? 1 : 160 / everyone.ranks); seed++) {
    random_model(seed, seed % 4 ? FSDP : FSDP_HOARDING,
                 seed % 3 ? TILEMLP_GATHER_MXFP8 : TILEMLP_GATHER_FP8);
  }
}
