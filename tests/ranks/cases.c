/* Faults that tiled MLPs have had under sharding. */
#include "ranks/suites.h"

#include "support/device.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static const int64_t *first_and_others(int64_t first, int64_t others) {
  static int64_t tokens[MAX_RANKS];
  for (int rank = 0; rank < MAX_RANKS; rank++) tokens[rank] = rank ? others : first;
  return tokens;
}

void tile_counts_agree(void) {
  for (int which = 0; which < everyone.backends; which++) {
    for (int64_t first = 0; first <= 64 && (!everyone.slow || which == TENSOR); first += 64) {
      set_scene("%s, %d and 320 tokens", backend_name(which), (int)first);
      model *m = chain_of(PLAIN, 1);
      require_ok("start", model_start(m, config_for(which)));
      micro_batch *batch =
          forward(m, first_and_others(first, 320), in_tiles(TILEMLP_TILE_ROWS, 256));
      if (which == TENSOR) EXPECT(batch->own.info.tiles == 2);
      backward(batch, false);
      optimize(m);
      model_destroy(m);
    }
  }
}

/* The collectives of one forward, with each rank vouching for `most_tokens`. None of them runs. */
static int count_dry_forward(int64_t tokens, int64_t most_tokens) {
  model *m = chain_of(PLAIN, 1);
  require_ok("start", model_start(m, config_for(TENSOR)));
  everyone.dry = true;
  tilemlp_batch_options options = in_tiles(TILEMLP_TILE_ROWS, 256);
  options.most_tokens = most_tokens;
  pass run = {.m = m, .tokens = options.tokens = tokens, .info = TILEMLP_INIT(tilemlp_batch_info)};
  require_ok("agree", tilemlp_ranks_agree(m->ranks, &options, &run.batch));
  require_ok("describe", tilemlp_batch_describe(run.batch, &run.info));
  run_forward(&run);
  const int count = everyone.recorded_count;

  EXPECT(tilemlp_ranks_finish(run.batch).code == TILEMLP_PEER_ERROR); /* no reports came */
  everyone.dry = false;
  for (int i = 0; i < run.buffer_count; i++) device_free(run.buffers[i]);
  model_destroy(m);
  return count;
}

void tiles_mismatch_without_agreement(void) {
  const int64_t tokens = everyone.rank ? 320 : 64;
  EXPECT(count_dry_forward(tokens, tokens) == (everyone.rank ? 4 : 2));
  EXPECT(count_dry_forward(tokens, 320) == 4);

  set_scene("the true count in place of agreement");
  model *m = chain_of(PLAIN, 1);
  require_ok("start", model_start(m, config_for(TENSOR)));
  tilemlp_batch_options options = in_tiles(TILEMLP_TILE_ROWS, 256);
  options.most_tokens = 320;
  train(m, first_and_others(64, 320), options);
  model_destroy(m);
}

/* The same budget affords a rank with a thinner slice taller tiles, even if tokens are known. */
void one_budget_over_uneven_slices(void) {
  model *m = chain_of(NARROW, 1);
  tilemlp_ranks_config config = config_for(TENSOR);
  config.grads_in_weights_type = true;
  require_ok("start", model_start(m, config));
  int accepted = 0;
  for (int64_t budget = 1 << 15; budget <= 1 << 30;
       budget += everyone.slow ? 7 * budget : budget / 8) {
    tilemlp_batch_options options = in_tiles(TILEMLP_TILE_BUDGET, budget);
    options.tokens = options.most_tokens = 4096;
    tilemlp_batch *batch = NULL;
    tilemlp_batch_info info = TILEMLP_INIT(tilemlp_batch_info);
    if (tilemlp_ranks_agree(m->ranks, &options, &batch).code != TILEMLP_OK) continue;
    require_ok("describe", tilemlp_batch_describe(batch, &info));
    accepted += tilemlp_ranks_finish(batch).code == TILEMLP_OK;
    EXPECT(least_of_all(info.rows) == most_of_all(info.rows));
  }
  EXPECT(accepted > 0);
  model_destroy(m);
}

/* A letter for each collective: M for a meeting, G, R and S for an all-gather, an all-reduce and a
 * reduce-scatter of `count` fp32 elements, and ? for any other. Spaces are for the reader. */
static void expect_collectives(const char *pattern, int64_t count) {
  static char actual[MAX_RECORDED + 1], expected[MAX_RECORDED + 1];
  for (int i = 0; i < everyone.recorded_count; i++) {
    const tilemlp_collective *sent = &everyone.recorded[i];
    const bool gathers = sent->kind == TILEMLP_ALL_GATHER;
    actual[i] = "GRS?"[sent->count == count * (gathers ? 4 : 1) ? sent->kind : 3];
    if (gathers && sent->count == everyone.recorded[0].count) actual[i] = 'M';
    if (!gathers && sent->dtype != TILEMLP_FP32) actual[i] = '?';
  }
  actual[everyone.recorded_count] = '\0';
  char *next = expected;
  for (; *pattern; pattern++) {
    if (*pattern != ' ') *next++ = *pattern;
  }
  *next = '\0';
  if (strcmp(actual, expected) != 0)
    complain("rank %d: %s, not %s", everyone.rank, actual, expected);
  everyone.recorded_count = 0;
}

static int64_t padded_shard(int64_t count) {
  return (((count + everyone.ranks - 1) / everyone.ranks) + 7) / 8 * 8;
}

static void expect_step(backend which, int blocks, int batches, int tiles, const char *pattern) {
  set_scene("%s, %d layers, %d micro-batches, %d tiles", backend_name(which), blocks, batches,
            tiles);
  model *m = chain_of(PLAIN, blocks);
  require_ok("start", model_start(m, config_for(which)));
  tilemlp_batch_options options = in_tiles(TILEMLP_TILE_COUNT, tiles);
  for (int left = batches - 1; left >= 0; left--) {
    options.accumulate = left > 0;
    micro_batch *batch = forward(m, first_and_others(64, 64), options);
    EXPECT(batch->own.info.tiles == tiles);
    backward(batch, false);
  }
  const int64_t weight = m->tensors[0].shape.rows * m->tensors[0].shape.cols;
  const int64_t of_weights = which == DDP ? weight : padded_shard(weight);
  expect_collectives(pattern, which >= TENSOR ? 64 / tiles * m->hidden : of_weights);
  optimize(m);
  model_destroy(m);
}

void exact_collectives_for_any_tiles(void) {
  static const int counts[] = {64, 4, 1};
  for (int i = 0; i < (everyone.slow ? 1 : 3); i++) {
    expect_step(DDP, 2, 1, counts[i], "M RRR RRR M");
    expect_step(FSDP, 2, 1, counts[i], "M GGG GGG  GGG SSS SSS M");
  }
  if (everyone.slow) return;

  /* A layer's gather comes before the reduction of the layer that runs before it. */
  expect_step(FSDP, 3, 1, 4, "M GGG GGG GGG  GGG SSS GGG SSS SSS M");
  expect_step(DDP, 2, 2, 4, "M M  M RRR RRR M");
  expect_step(FSDP, 1, 2, 4, "M GGG SSS M  M GGG SSS M");
  expect_step(FSDP_HOARDING, 2, 2, 4, "M GGG GGG M  M GGG GGG SSS SSS M");

  /* A tile's rows are on their way before the last tile's result leaves. */
  expect_step(TENSOR, 1, 1, 4, "M G G S G S G S S  GG GG S GG S GG S S M");
  expect_step(TENSOR_REPLICATED, 1, 1, 2, "M R R  R R M");
}

static void expect_poison_after_release(model *m, const tensor *table) {
  const tilemlp_batch_options options = in_tiles(TILEMLP_TILE_AUTO, 0);
  tilemlp_batch *batch = NULL;
  const void *weights = NULL;
  require_ok("agree", tilemlp_ranks_agree(m->ranks, &options, &batch));
  require_ok("acquire", tilemlp_acquire(batch, table->number, TILEMLP_FORWARD, &weights, NULL));
  require_ok("release", tilemlp_release(batch, table->number, TILEMLP_FORWARD));
  require_ok("finish", tilemlp_ranks_finish(batch));
  double *late = fetch(weights, TILEMLP_FP32, 1);
  EXPECT(isnan(*late));
  free(late);
}

void weights_outlive_their_backward(void) {
  const int blocks = everyone.slow ? 4 : 6;
  model *m = chain_of(everyone.slow ? TIED : PAIRED, blocks);
  tensor *table = add_table(m, 3, 0);
  require_ok("start", model_start(m, config_for(FSDP)));
  train(m, tokens_for(UNEVEN), in_tiles(TILEMLP_TILE_COUNT, 3));

  /* Two layers' weights and two layers' gradients, however many there are. */
  const tilemlp_ranks_info info = describe_ranks(m);
  const int64_t layer_bytes = (info.shard_bytes - (padded_shard(3 * m->hidden) * 8)) / blocks;
  EXPECT(info.gathered_bytes == 2 * layer_bytes * everyone.ranks);

  const int64_t allocations = everyone.allocations;
  if (!everyone.slow) train(m, tokens_for(SOME_EMPTY), in_tiles(TILEMLP_TILE_COUNT, 3));
  EXPECT(everyone.allocations == allocations);
  expect_poison_after_release(m, table);
  model_destroy(m);
}

void reused_module_in_a_group(void) {
  for (int which = 0; which < everyone.backends; which++) {
    if (everyone.slow && which != FSDP) continue;
    set_scene("%s", backend_name(which));
    model *m = chain_of(WIDE, 1);
    tensor *norm = add_table(m, 1, 1);
    block *extra = add_block(m, WIDE, 1);
    tensor *head = add_table(m, 128, 1);
    add_operation(m, (operation){SCALE, .table = norm});
    add_operation(m, (operation){MLP, .mlp = extra, .inside = norm});
    add_operation(m, (operation){HEAD, .table = head, .weight = 0.3, .inside = norm});
    add_operation(m, (operation){MLP, .mlp = &m->blocks[0], .inside = head});
    add_operation(m, (operation){HEAD, .table = head, .weight = 1});
    require_ok("start", model_start(m, config_for(which)));
    for (int step = 0; step < (everyone.slow ? 1 : 2); step++) {
      train(m, tokens_for(UNEVEN), in_tiles(TILEMLP_TILE_COUNT, 2));
    }
    model_destroy(m);
  }
}

void a_tie_is_one_parameter(void) {
  for (int which = DDP; which <= FSDP; which++) {
    set_scene("%s", backend_name(which));
    model *m = model_create(PLAIN);
    tensor *table = add_table(m, 5, 0);
    table->names = 2;
    add_operation(m, (operation){EMBED, .table = table});
    add_operation(m, (operation){HEAD, .table = table, .weight = 1});
    const int64_t before = everyone.allocations;
    require_ok("start", model_start(m, config_for(which)));
    EXPECT(everyone.allocations - before == 3); /* the reports, the weights and the gradient */
    EXPECT(describe_ranks(m).parameters == 1);
    for (int step = 0; step < 2; step++) {
      train(m, tokens_for(UNEVEN), in_tiles(TILEMLP_TILE_AUTO, 0));
      expect_collectives(which == DDP ? "M R M" : "M G S M",
                         which == DDP ? 5 * m->hidden : padded_shard(5 * m->hidden));
    }
    model_destroy(m);
  }
}
