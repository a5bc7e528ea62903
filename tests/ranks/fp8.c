/* A layer with FP8 products. Its rounding depends on slices and tiles, so the one process is no
 * reference here: each test compares two steps on the ranks that have to give the same numbers. */
#include "ranks/suites.h"

#include "support/device.h"
#include "support/numbers.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { TOKENS = 72, Y = TILEMLP_MAX_PARAMS, DX, RESULTS };

/* This rank's shard of each gradient, then its rows. */
typedef struct results {
  double *values[RESULTS];
  int64_t counts[RESULTS];
} results;

static tilemlp_shard shard_of(const model *m, int param) {
  tilemlp_shard shard = TILEMLP_INIT(tilemlp_shard);
  for (int32_t number = 0; shard.values != m->blocks[0].params[param]->values; number++) {
    require_ok("shard", tilemlp_ranks_shard(m->ranks, number, &shard));
  }
  return shard;
}

static char *own_rows(pass *run, uint64_t seed) {
  const model *m = run->m;
  const int64_t count = TOKENS * m->hidden;
  const int64_t first = m->config.replicated_tokens ? 0 : everyone.rank * count;
  double *values = allocate(count, sizeof *values);
  for (int64_t i = 0; i < count; i++) values[i] = random_value(seed, first + i);
  char *rows = pass_buffer(run, count * element_bytes(m->dtype));
  store(rows, m->dtype, values, count);
  free(values);
  return rows;
}

/* A layer's three weights on this rank, and copies of them. */
static tilemlp_shard watched[TILEMLP_DOWN + 1];
static double *originals[TILEMLP_DOWN + 1];

static void spoil_weights(void) {
  for (const tilemlp_shard *one = watched; one <= watched + TILEMLP_DOWN; one++) {
    if (one->count) device_fill(one->weights, 0xff, one->count * element_bytes(one->dtype));
  }
}

static void restore_weights(void) {
  for (int i = 0; i <= TILEMLP_DOWN; i++) {
    store(watched[i].weights, watched[i].dtype, originals[i], watched[i].count);
  }
}

/* One step over the same rows each time. Every pass finds the workspace full of NaN. */
static results step(model *m, int64_t keep, int micro_batches, int64_t tiles) {
  pass run = {.m = m};
  const int64_t bytes = TOKENS * m->hidden * element_bytes(m->dtype);
  const char *x = own_rows(&run, 1), *dy = own_rows(&run, 2);
  char *y = pass_buffer(&run, bytes), *dx = pass_buffer(&run, bytes);
  for (int micro = 0; micro < micro_batches; micro++) {
    tilemlp_batch_options options = in_tiles(TILEMLP_TILE_COUNT, tiles);
    options.tokens = TOKENS / micro_batches;
    options.keep = keep;
    options.accumulate = micro + 1 < micro_batches;
    run.info = TILEMLP_INIT(tilemlp_batch_info);
    require_ok("agree", tilemlp_ranks_agree(m->ranks, &options, &run.batch));
    require_ok("describe", tilemlp_batch_describe(run.batch, &run.info));
    EXPECT(run.info.tiles == tiles);

    const int64_t offset = micro * bytes / micro_batches;
    tilemlp_args args = TILEMLP_INIT(tilemlp_args);
    args.x = x + offset, args.dy = dy + offset, args.y = y + offset, args.dx = dx + offset;
    args.saved = pass_buffer(&run, args.saved_bytes = run.info.saved_bytes);
    for (int which = TILEMLP_FORWARD; which <= TILEMLP_BACKWARD; which += 2) {
      args.workspace = pass_buffer(&run, args.workspace_bytes = run.info.workspace_bytes);
      require_ok("run_mlp", tilemlp_run_mlp(run.batch, m->blocks[0].number, which, &args));
      if (everyone.before_reduction) restore_weights();
    }
    require_ok("finish", tilemlp_ranks_finish(run.batch));
  }

  results out = {0};
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    if (!m->blocks[0].params[i]) continue;
    const tilemlp_shard shard = shard_of(m, i);
    out.values[i] = fetch(shard.grad, shard.grad_dtype, out.counts[i] = shard.count);
  }
  out.values[Y] = fetch(y, m->dtype, out.counts[Y] = TOKENS * m->hidden);
  out.values[DX] = fetch(dx, m->dtype, out.counts[DX] = TOKENS * m->hidden);
  for (int i = 0; i < run.buffer_count; i++) device_free(run.buffers[i]);
  return out;
}

static void expect_equal(const results *actual, const results *expected, int which) {
  int64_t different = 0, zeros = 0;
  for (int64_t i = 0; i < expected->counts[which]; i++) {
    different += actual->values[which][i] != expected->values[which][i];
    zeros += expected->values[which][i] == 0;
  }
  EXPECT(2 * zeros <= expected->counts[which]);
  if (different == 0) return;
  const char *rows = which == Y ? "y" : "dx";
  complain("rank %d: %s differs in %lld of %lld elements", everyone.rank,
           which < Y ? tilemlp_param_name(which) : rows, (long long)different,
           (long long)expected->counts[which]);
}

static void free_results(const results *both) {
  for (int i = 0; i < 2 * RESULTS; i++) free(both[i / RESULTS].values[i % RESULTS]);
}

/* ---- Gathered as MXFP8 ---- */

/* With rows of uneven norms, column-wise blocks round a weight unlike row-wise ones. */
static void spread_rows(const model *m, tensor *one) {
  for (int64_t i = 0; i < one->shape.rows * one->shape.cols; i++) {
    const double factor = exp(2 * random_value(7, i / one->shape.cols));
    store_element(one->values, m->dtype, i, factor * load_element(one->values, m->dtype, i));
  }
}

void kept_sums_meet_the_weights_of_forward(void) {
  for (backend which = FSDP; which <= FSDP_HOARDING; which++) {
    set_scene("%s", backend_name(which));
    model *m = chain_of(CODED, 1);
    m->gather = TILEMLP_GATHER_MXFP8;
    spread_rows(m, m->blocks[0].params[TILEMLP_GATE]);
    spread_rows(m, m->blocks[0].params[TILEMLP_UP]);
    require_ok("start", model_start(m, config_for(which)));
    results both[2];
    both[0] = step(m, TILEMLP_KEEP_ALL, 1, 1);
    both[1] = step(m, TILEMLP_KEEP_NONE, 1, 1);
    expect_equal(&both[0], &both[1], Y);
    expect_equal(&both[0], &both[1], TILEMLP_DOWN);
    free_results(both);
    model_destroy(m);
  }
}

/* ---- On a tensor axis ---- */

/* The weights turn to NaN once a pass's first tile is done, which later tiles must not notice. A
 * micro-batch of one tile casts the weights afresh, so three of them are the reference. */
static void expect_one_cast_per_pass(backend which, int64_t keep) {
  set_scene("%s, keeping %lld", backend_name(which), (long long)keep);
  model *m = chain_of(CODED, 1);
  require_ok("start", model_start(m, config_for(which)));
  for (int i = 0; i <= TILEMLP_DOWN; i++) {
    if (!m->blocks[0].params[i]) continue;
    watched[i] = shard_of(m, i);
    originals[i] = fetch(watched[i].weights, m->dtype, watched[i].count);
  }
  results both[2];
  everyone.before_reduction = spoil_weights;
  both[0] = step(m, keep, 1, 3);
  everyone.before_reduction = NULL;
  for (int i = 0; i <= TILEMLP_DOWN; i++) free(originals[i]);

  both[1] = step(m, keep, 3, 1);
  for (int i = 0; i < RESULTS; i++) expect_equal(&both[0], &both[1], i);
  free_results(both);
  model_destroy(m);
}

void exchange_tiles_share_the_casts_of_weights(void) {
  /* No rank can have fewer than 16 units. */
  if (everyone.ranks * 16 > layers[CODED].config(0).shapes[TILEMLP_UP].rows) {
    if (everyone.rank == 0) puts("note: skipped the casts: too many ranks for the layer's units");
    return;
  }
  expect_one_cast_per_pass(TENSOR, TILEMLP_KEEP_NONE);
  expect_one_cast_per_pass(TENSOR_REPLICATED, TILEMLP_KEEP_ALL);
}
