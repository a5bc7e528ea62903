/* What a caller can choose, under each backend. */
#include "ranks/suites.h"

#include "ranks/trial.h"
#include "support/device.h"

#include <string.h>

static bool is_sampled(int which) { return !everyone.slow || which == FSDP || which == TENSOR; }

static void train_narrow(backend which, bool narrow_sums) {
  set_scene("%s, sums in %s", backend_name(which), narrow_sums ? "bf16" : "fp32");
  model *m = chain_of(NARROW, 1);
  tilemlp_ranks_config config = config_for(which);
  config.grads_in_weights_type = config.partial_sums_in_weights_type = narrow_sums;
  config.mean = true;
  require_ok("start", model_start(m, config));

  /* Rounding a gradient once per tile would show with this many. */
  static int64_t tokens[MAX_RANKS];
  const bool many = which == TENSOR && narrow_sums && everyone.ranks == 2 && !everyone.slow;
  for (int rank = 0; rank < MAX_RANKS; rank++) tokens[rank] = many ? 1024 : 40 + rank;
  tilemlp_batch_options options = in_tiles(TILEMLP_TILE_COUNT, many ? 1024 : 3);
  options.accumulate = true;
  micro_batch *batch = forward(m, tokens, options);
  EXPECT((batch->own.info.path == TILEMLP_PATH_FUSED) == device_is_hopper());
  backward(batch, false);
  train(m, tokens_for(UNEVEN), in_tiles(TILEMLP_TILE_AUTO, 0));

  for (int i = 0; i < everyone.recorded_count; i++) {
    const tilemlp_collective *sent = &everyone.recorded[i];
    if (sent->kind == TILEMLP_ALL_GATHER) continue;
    EXPECT(sent->dtype == (narrow_sums ? TILEMLP_BF16 : TILEMLP_FP32));
  }
  model_destroy(m);
}

void narrow_types(void) {
  for (int which = 0; which < everyone.backends; which++) {
    if (is_sampled(which)) train_narrow(which, true);
    if (!everyone.slow) train_narrow(which, false);
  }
}

/* The workspace and exchange that tiles of `rows` take. */
static int64_t scratch_for(backend which, const int64_t *tokens, int64_t rows) {
  model *m = chain_of(STACKED, 1);
  require_ok("start", model_start(m, config_for(which)));
  tilemlp_batch_options options = in_tiles(TILEMLP_TILE_ROWS, rows);
  options.tokens = tokens[0];
  tilemlp_batch *batch = NULL;
  tilemlp_batch_info info = TILEMLP_INIT(tilemlp_batch_info);
  require_ok("agree", tilemlp_ranks_agree(m->ranks, &options, &batch));
  require_ok("describe", tilemlp_batch_describe(batch, &info));
  require_ok("finish", tilemlp_ranks_finish(batch));
  const int64_t bytes = info.workspace_bytes + describe_ranks(m).exchange_bytes;
  model_destroy(m);
  return bytes;
}

void budgets_and_keep(void) {
  static const int64_t keeps[] = {4000, TILEMLP_KEEP_ALL, TILEMLP_KEEP_NONE};
  static int64_t tokens[MAX_RANKS];
  for (int rank = 0; rank < MAX_RANKS; rank++) tokens[rank] = 48;
  for (int which = 0; which < everyone.backends; which++) {
    if (!is_sampled(which)) continue;
    const int64_t tight = scratch_for(which, tokens, 24);
    for (int i = 0; i < (everyone.slow ? 1 : 3); i++) {
      set_scene("%s, keeping %lld", backend_name(which), (long long)keeps[i]);
      model *m = chain_of(STACKED, everyone.slow ? 1 : 2);
      require_ok("start", model_start(m, config_for(which)));
      const int64_t budget = everyone.rank == 1 ? tight : 100 * tight;
      tilemlp_batch_options options = in_tiles(TILEMLP_TILE_BUDGET, budget);
      options.keep = keeps[i];
      micro_batch *batch = forward(m, tokens, options);
      const tilemlp_batch_info info = batch->own.info;
      EXPECT(info.workspace_bytes + describe_ranks(m).exchange_bytes <= budget);
      EXPECT(keeps[i] < 0 ? info.saved_bytes == 0 : info.saved_bytes > 0);
      EXPECT(keeps[i] < 0 || info.saved_bytes <= keeps[i]);
      if (which == TENSOR) EXPECT(least_of_all(info.tiles) > 1);
      backward(batch, false);
      optimize(m);
      model_destroy(m);
    }
  }
}

static int reductions(void) {
  int count = 0;
  for (int i = 0; i < everyone.recorded_count; i++) {
    count += everyone.recorded[i].kind != TILEMLP_ALL_GATHER;
  }
  return count;
}

void frozen_weights_and_two_specs(void) {
  for (int which = 0; which < everyone.backends; which++) {
    if (!is_sampled(which)) continue;
    set_scene("%s", backend_name(which));
    model *m = chain_of(PLAIN, 1);
    m->blocks[0].no_dx = true;
    m->blocks[0].params[TILEMLP_UP]->frozen = true;
    add_operation(m, (operation){MLP, .mlp = add_block(m, ALTERNATE_ROWS, 0)});
    m->blocks[1].params[TILEMLP_GATE_UP]->frozen = m->blocks[1].params[TILEMLP_DOWN]->frozen = true;
    require_ok("start", model_start(m, config_for(which)));
    train(m, tokens_for(UNEVEN), in_tiles(TILEMLP_TILE_COUNT, 2));

    /* Two gradients; or in each of two tiles, two y and one dx. */
    if (which < TENSOR_FSDP) EXPECT(reductions() == (which < TENSOR ? 2 : 6));
    model_destroy(m);
  }
}

/* What follows a short struct in the caller's memory must not be read as the later fields. */
#define SHORTEN(value, bytes)                                                                      \
  ((value).size = (bytes), memset((char *)&(value) + (bytes), 0x55, sizeof(value) - (bytes)))

/* The sizes are those of version 0.1.0 on a 64-bit machine. */
void structs_of_the_first_release(void) {
  model *m = chain_of(PLAIN, 1);
  const tensor *table = add_table(m, 2, 0);
  tilemlp_ranks_config config = config_for(FSDP);
  SHORTEN(config, 144);
  require_ok("create", tilemlp_ranks_create(&config, &m->ranks));

  int32_t number = 0;
  tilemlp_parameter_options own = {
      .values = table->values, .shape = table->shape, .dtype = m->dtype};
  SHORTEN(own, 56);
  require_ok("add_parameter", tilemlp_ranks_add_parameter(m->ranks, &own, &number));
  tilemlp_mlp_options mlp = {0};
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    if (m->blocks[0].params[i]) mlp.weights[i] = m->blocks[0].params[i]->values;
  }
  SHORTEN(mlp, 168);
  require_ok("add_mlp", layers[PLAIN].add(m->ranks, &mlp, &number));

  trial run = begin(m);
  SHORTEN(run.args, 360);
  require_ok("forward", tilemlp_run_mlp(run.batch, number, TILEMLP_FORWARD, &run.args));
  run.args.size -= 8;
  tilemlp_run_mlp(run.batch, number, TILEMLP_BACKWARD, &run.args);
  expect_status(end(&run), TILEMLP_BAD_ARGUMENT, "args->size is");
  model_destroy(m);
}
