/* What cannot work with borrowed buffers or with `emit`. Every rank hears why. */
#include "ranks/suites.h"

#include "ranks/trial.h"

static void expect_impossible(tilemlp_ranks_config config, const char *reason) {
  tilemlp_ranks *ranks = NULL;
  expect_status(tilemlp_ranks_create(&config, &ranks), TILEMLP_BAD_ARGUMENT, reason);
  EXPECT(ranks == NULL);
}

void impossible_configs(void) {
  for (backend which = FSDP; which <= TENSOR; which += TENSOR - FSDP) {
    tilemlp_ranks_config config = config_for(which);
    config.emit = config_for(EMITTING).emit;
    expect_impossible(config,
                      which == FSDP ? "emit cannot go with fsdp" : "emit cannot go with a tensor");
    config.borrow = true;
    expect_impossible(config, which == FSDP ? "borrow cannot go with fsdp"
                                            : "borrow cannot go with a tensor");
  }
  tilemlp_ranks_config config = config_for(EMITTING);
  config.mean = true;
  expect_impossible(config, "mean cannot go with emit");
  config = config_for(DDP);
  config.lasting_carry = true;
  expect_impossible(config, "needs grads_in_weights_type");

  model *m = chain_of(PLAIN, 1);
  require_ok("start", model_start(m, config_for(is_culprit() ? EMITTING : BORROWING)));
  expect_blame(try_to_agree(m, in_tiles(TILEMLP_TILE_AUTO, 0)), TILEMLP_PEER_ERROR, "config");
  model_destroy(m);
}

typedef enum mistake {
  TWO_GRADIENTS,
  SHARED_GRADIENT,
  GRADIENTS_OVERLAP,
  GRADIENT_ON_OWN_WEIGHT,
  GRADIENT_ON_OTHER_WEIGHT,
  WEIGHT_ON_GRADIENT,
  WEIGHTS_OVERLAP,
  NO_GRADIENT,
  MISALIGNED,
  NO_CARRY,
  CARRY_ON_GRADIENT,
  NOT_BORROWING,
  MISTAKES
} mistake;

/* The table is added first, then the first MLP's gate and up, and the second MLP last. */
static const char *make_mistake(model *m, tensor *table, mistake which) {
  tensor *gate = m->blocks[0].params[TILEMLP_GATE], *up = m->blocks[0].params[TILEMLP_UP];
  tensor *later = m->blocks[1].params[TILEMLP_UP];
  switch (which) {
  case TWO_GRADIENTS:
    later->lent = up->lent;
    return "block.up overlaps block.up, but is not a tie: they have different gradient buffers";
  case SHARED_GRADIENT:
    later->lent_grad = gate->lent_grad;
    return "the gradient of block.up overlaps the gradient of block.gate";
  case GRADIENTS_OVERLAP:
    up->lent_grad = (char *)up->lent_grad - 2;
    return "the gradient of block.up overlaps the gradient of block.gate";
  case GRADIENT_ON_OWN_WEIGHT:
    table->lent_grad = table->lent;
    return "the gradient of table overlaps table";
  case GRADIENT_ON_OTHER_WEIGHT:
    later->lent_grad = gate->lent;
    return "the gradient of block.up overlaps block.gate";
  case WEIGHT_ON_GRADIENT:
    later->lent = gate->lent_grad;
    return "block.up overlaps the gradient of block.gate";
  case WEIGHTS_OVERLAP:
    table->lent = (char *)gate->lent + 16;
    return "block.gate overlaps table, but is not a tie: they start at different addresses";
  case NO_GRADIENT:
    later->lent_grad = NULL;
    return "block.up has no gradient buffer";
  case MISALIGNED:
    table->lent_grad = (char *)table->lent_grad + 1;
    return "the gradient of table is not aligned";
  case NO_CARRY:
    up->lent_carry = NULL;
    return "block.up has no carry";
  case CARRY_ON_GRADIENT:
    later->lent_carry = gate->lent_grad;
    return "the carry of block.up overlaps the gradient of block.gate";
  default:
    table->lent_grad = table->grad;
    return "table is given a gradient buffer, but config.borrow is not set";
  }
}

void bad_borrowed_buffers(void) {
  for (mistake which = 0; which < MISTAKES; which++) {
    set_scene("mistake %d", (int)which);
    model *m = chain_of(NARROW, 2);
    tensor *table = add_table(m, 3, 0);
    tilemlp_ranks_config config = config_for(which == NOT_BORROWING ? DDP : BORROWING);
    config.grads_in_weights_type = config.lasting_carry = true;
    model_open(m, config);

    tensor right[MAX_TENSORS];
    for (int i = 0; i < m->tensor_count; i++) right[i] = m->tensors[i];
    const char *cause = make_mistake(m, table, which);
    for (int i = 0; i < m->tensor_count && !is_culprit(); i++) m->tensors[i] = right[i];
    expect_status(model_add(m), is_culprit() ? TILEMLP_BAD_ARGUMENT : TILEMLP_OK,
                  is_culprit() ? cause : "");
    tilemlp_batch_options options = in_tiles(TILEMLP_TILE_AUTO, 0);
    if (which == NO_GRADIENT) options.most_tokens = 8; /* which does not put the error off */
    expect_blame(try_to_agree(m, options), TILEMLP_BAD_ARGUMENT, cause);
    if (which != WEIGHTS_OVERLAP || !is_culprit()) expect_same_weights(m);
    model_destroy(m);
  }
}

void an_emit_that_fails(void) {
  model *m = chain_of(PLAIN, 2);
  require_ok("start", model_start(m, config_for(EMITTING)));
  if (is_culprit()) m->emitted.complaint = "the bucket is full";
  trial run = begin(m);
  for (int i = 0; i < 4; i++) {
    tilemlp_run_mlp(run.batch, i < 2 ? i : 3 - i, i < 2 ? TILEMLP_FORWARD : TILEMLP_BACKWARD,
                    &run.args);
  }
  expect_blame(end(&run), TILEMLP_OUT_OF_MEMORY, "emit failed for block.gate: the bucket is full");
  EXPECT(m->emitted.count == 6); /* so no rank is left alone in a collective */
  expect_same_weights(m);

  m->emitted = (emitter){.ranks = m->ranks};
  train(m, tokens_for(UNEVEN), in_tiles(TILEMLP_TILE_AUTO, 0));
  model_destroy(m);
}
