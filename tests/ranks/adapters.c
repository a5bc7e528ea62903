/* QLoRA on several ranks: NF4 weights, fp32 factors, and dropout that follows the token. */
#include "ranks/suites.h"

#include "ranks/trial.h"

/* Elements of the gradients that were reduced, padding included. */
static int64_t elements_reduced(void) {
  int64_t elements = 0;
  for (int i = 0; i < everyone.recorded_count; i++) {
    const tilemlp_collective *sent = &everyone.recorded[i];
    if (sent->kind == TILEMLP_ALL_REDUCE) elements += sent->count;
    if (sent->kind == TILEMLP_REDUCE_SCATTER) elements += sent->count * everyone.ranks;
  }
  return elements;
}

static int count_reductions(void) {
  int count = 0;
  for (int i = 0; i < everyone.recorded_count; i++) {
    count += everyone.recorded[i].kind != TILEMLP_ALL_GATHER;
  }
  return count;
}

void adapters_match_one_process(void) {
  for (backend which = DDP; which <= EMITTING; which++) {
    set_scene("%s", backend_name(which));
    model *m = chain_of(ADAPTED, 2);
    m->blocks[1].params[TILEMLP_UP_A]->frozen = true;
    m->operations[0].replayed = true;
    tilemlp_ranks_config config = config_for(which);
    config.mean = true;
    require_ok("start", model_start(m, config));
    train(m, tokens_for(UNEVEN), in_tiles(TILEMLP_TILE_COUNT, 2));

    /* Eleven factors leave, and all of them are less than one weight. */
    EXPECT(count_reductions() == 11);
    EXPECT(elements_reduced() < 64 * 200);

    tilemlp_batch_options first = in_tiles(TILEMLP_TILE_AUTO, 0);
    first.accumulate = true;
    first.keep = TILEMLP_KEEP_ALL;
    backward(forward(m, tokens_for(SOME_EMPTY), first), false);
    train(m, tokens_for(EVEN), in_tiles(TILEMLP_TILE_COUNT, 1));
    model_destroy(m);
  }
}

void what_adapters_cannot_do_is_refused(void) {
  model *m = chain_of(ADAPTED, 1);
  expect_status(model_start(m, config_for(TENSOR)), TILEMLP_UNSUPPORTED,
                "only a part of the adapters' gradients");
  model_destroy(m);

  m = chain_of(ADAPTED, 1);
  model_open(m, config_for(BORROWING));
  m->blocks[0].params[TILEMLP_UP]->packed = false; /* so that it is given a gradient buffer */
  expect_status(model_add(m), TILEMLP_BAD_ARGUMENT, "NF4 weights are frozen");
  model_destroy(m);
}
