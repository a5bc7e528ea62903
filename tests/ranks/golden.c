/* Every backend against the one-process result. */
#include "ranks/suites.h"

/* A tied embedding and head around one block that is used twice. */
static model *language_model(layer_id which) {
  model *m = model_create(which);
  tensor *embedding = add_table(m, 7, 0);
  embedding->names = 2;
  block *mlp = add_block(m, which, 0);
  add_operation(m, (operation){EMBED, .table = embedding});
  add_operation(m, (operation){MLP, .mlp = mlp});
  if (!everyone.slow) add_operation(m, (operation){MLP, .mlp = add_block(m, which, 0)});
  add_operation(m, (operation){MLP, .mlp = mlp});
  add_operation(m, (operation){HEAD, .table = embedding, .weight = 1});
  return m;
}

static void one_step(backend which, layer_id layer, int tiles, spread how, bool mean) {
  set_scene("%s, %s, %d tiles, token spread %d", backend_name(which), layers[layer].name, tiles,
            how);
  const bool borrows = which == BORROWING || which == EMITTING;
  model *m = everyone.slow && !borrows ? chain_of(layer, 1) : language_model(layer);
  tilemlp_ranks_config config = config_for(which);
  config.mean = mean;
  require_ok("start", model_start(m, config));
  train(m, tokens_for(how), in_tiles(TILEMLP_TILE_COUNT, tiles));
  model_destroy(m);
}

void backends_match_one_process(void) {
  static const struct {
    layer_id layer;
    int tiles;
    spread how;
  } sample[BACKENDS] = {
      {PAIRED, 2, SOME_EMPTY},  {PLAIN, 4, SOME_EMPTY}, {TIED, 1, UNEVEN},
      {STACKED, 2, SOME_EMPTY}, {TIED, 2, SOME_EMPTY},  {STACKED, 4, SOME_EMPTY},
      {PAIRED, 1, UNEVEN},      {PLAIN, 2, UNEVEN},     {ALTERNATE_ROWS, 2, UNEVEN}};
  for (int which = 0; which < everyone.backends; which++) {
    one_step(which, sample[which].layer, sample[which].tiles, sample[which].how, which % 2 == 0);
    const int stride =
        which == BORROWING || which == EMITTING ? 7 : 1; /* they compute as ddp does */
    for (int i = 0; !everyone.slow && i < NARROW * 3 * SPREADS; i += stride) {
      one_step(which, i % NARROW, 1 << (i / NARROW % 3), i / NARROW / 3, i % 2 == 1);
    }
  }
}

static tilemlp_batch_options accumulating(int tiles) {
  tilemlp_batch_options options = in_tiles(TILEMLP_TILE_COUNT, tiles);
  options.accumulate = true;
  return options;
}

static void two_in_flight(model *m, int tiles) {
  micro_batch *first = forward(m, tokens_for(UNEVEN), accumulating(tiles));
  micro_batch *second = forward(m, tokens_for(SOME_EMPTY), in_tiles(TILEMLP_TILE_COUNT, 1));
  backward(first, false);
  backward(second, false);
  optimize(m);
}

static void three_around_an_evaluation(model *m) {
  tilemlp_batch_options evaluation = in_tiles(TILEMLP_TILE_AUTO, 0);
  evaluation.evaluation = true;
  backward(forward(m, tokens_for(EVEN), accumulating(4)), false);
  backward(forward(m, tokens_for(UNEVEN), evaluation), true);
  backward(forward(m, tokens_for(SOME_EMPTY), accumulating(2)), false);
  train(m, tokens_for(ALL_EMPTY), in_tiles(TILEMLP_TILE_AUTO, 0));
}

void micro_batches_and_optimizer_steps(void) {
  const int sampled = everyone.backends == BACKENDS ? TENSOR_FSDP : FSDP;
  for (int which = 0; which < everyone.backends; which++) {
    if (everyone.slow && everyone.ranks > 2 && which != sampled && which != EMITTING) continue;
    set_scene("%s", backend_name(which));
    model *m = language_model(everyone.slow ? TIED : PAIRED);
    tilemlp_ranks_config config = config_for(which);
    config.mean = true;
    require_ok("start", model_start(m, config));
    two_in_flight(m, everyone.slow ? 1 : 2);
    if (!everyone.slow) three_around_an_evaluation(m);
    if (!everyone.slow) two_in_flight(m, 4);
    train(m, tokens_for(UNEVEN), in_tiles(TILEMLP_TILE_COUNT, 1));
    model_destroy(m);
  }
}
