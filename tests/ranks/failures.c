/* Whatever goes wrong on one rank, every rank hears of it, and the weights stay as they were. */
#include "ranks/suites.h"

#include "ranks/trial.h"
#include "support/device.h"

#include <stdio.h>
#include <stdlib.h>

static void expect_difference(model *m, tilemlp_ranks_config config, const char *cause) {
  require_ok("start", model_start(m, config));
  tilemlp_batch_options options = in_tiles(TILEMLP_TILE_AUTO, 0);
  options.tokens = is_culprit() ? 9 : 8;
  expect_blame(try_to_agree(m, options), TILEMLP_PEER_ERROR, cause);
  expect_same_weights(m);
  model_destroy(m);
}

void ranks_that_differ(void) {
  expect_difference(chain_of(is_culprit() ? PAIRED : PLAIN, 1), config_for(FSDP), "specs");
  expect_difference(chain_of(PLAIN, 1), config_for(is_culprit() ? DDP : FSDP), "config");
  expect_difference(chain_of(PLAIN, 1), config_for(TENSOR_REPLICATED), "tokens are replicated");

  model *m = chain_of(PLAIN, 2);
  if (is_culprit()) m->blocks[1].params[TILEMLP_UP] = m->blocks[0].params[TILEMLP_UP];
  expect_difference(m, config_for(FSDP), "ties");

  m = chain_of(PLAIN, 1);
  m->tensors[0].frozen = is_culprit();
  expect_difference(m, config_for(DDP), "frozen");
}

static tilemlp_status add_tied_twin(const model *m, tilemlp_gather format) {
  tilemlp_mlp_options options = TILEMLP_INIT(tilemlp_mlp_options);
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    if (m->blocks[0].params[i]) options.weights[i] = m->blocks[0].params[i]->values;
  }
  const layer *spec = &layers[m->blocks[0].layer];
  const tilemlp_bundle bundle = {spec->config, spec->create, 0};
  int32_t number = 0;
  return tilemlp_ranks_add_mlp_as(m->ranks, bundle, format, &options, &number);
}

void gathers_that_differ(void) {
  for (int format = TILEMLP_GATHER_DTYPE; format <= TILEMLP_GATHER_MXFP8; format++) {
    model *m = chain_of(PLAIN, 1);
    m->gather = (format + is_culprit()) % 3;
    expect_difference(m, config_for(FSDP), "gather formats");
  }
  model *m = chain_of(PLAIN, 1);
  m->gather = TILEMLP_GATHER_MXFP8;
  require_ok("start", model_start(m, config_for(FSDP)));
  expect_status(add_tied_twin(m, TILEMLP_GATHER_FP8), TILEMLP_BAD_ARGUMENT, "different formats");
  expect_status(add_tied_twin(m, TILEMLP_GATHER_DTYPE), TILEMLP_BAD_ARGUMENT, "different formats");
  expect_status(add_tied_twin(m, m->gather + 1), TILEMLP_BAD_ARGUMENT, "format is unknown");
  tilemlp_batch_options options = in_tiles(TILEMLP_TILE_AUTO, 0);
  expect_status(try_to_agree(m, options), TILEMLP_BAD_ARGUMENT, "different formats");

  /* One rank would turn gate and up in backward, and the others would not. */
  options.keep = is_culprit() ? TILEMLP_KEEP_ALL : TILEMLP_KEEP_NONE;
  expect_blame(try_to_agree(m, options), TILEMLP_PEER_ERROR, "options of a micro-batch");
  options.keep = is_culprit() ? 4000 : TILEMLP_KEEP_NONE;
  train(m, tokens_for(UNEVEN), options);
  model_destroy(m);

  m = chain_of(PLAIN, 1);
  m->gather = TILEMLP_GATHER_FP8;
  m->tensors[0].in_block = false; /* so that it is added as a trainer's own first */
  expect_status(model_start(m, config_for(FSDP)), TILEMLP_BAD_ARGUMENT, "add the MLP first");
  model_destroy(m);
}

static void spoil_a_step(model *m, tilemlp_pass when, tilemlp_code code, const char *cause) {
  trial run = begin(m);
  for (int which = TILEMLP_FORWARD; which <= TILEMLP_BACKWARD; which += TILEMLP_BACKWARD) {
    tilemlp_args args = run.args;
    if (is_culprit() && which == (int)when && code == TILEMLP_TOO_SMALL) args.workspace_bytes = 1;
    if (is_culprit() && which == (int)when && code == TILEMLP_BAD_ARGUMENT) args.x = NULL;
    const tilemlp_status status = tilemlp_run_mlp(run.batch, 0, which, &args);
    EXPECT(status.code == (is_culprit() && which >= (int)when ? code : TILEMLP_OK));
  }
  expect_blame(end(&run), code, cause);
}

void one_bad_rank(void) {
  for (int which = 0; which < everyone.backends; which++) {
    if (everyone.slow && which != FSDP && which != TENSOR) continue;
    set_scene("%s", backend_name(which));
    model *m = chain_of(PLAIN, 1);
    require_ok("start", model_start(m, config_for(which)));

    tilemlp_batch_options options = in_tiles(TILEMLP_TILE_BUDGET, is_culprit() ? 100 : 1 << 30);
    options.tokens = 8;
    expect_blame(try_to_agree(m, options), TILEMLP_TOO_SMALL, "budget of 100 bytes is too small");
    options = in_tiles(TILEMLP_TILE_ROWS, is_culprit() ? 0 : 4);
    expect_blame(try_to_agree(m, options), TILEMLP_BAD_ARGUMENT, "rows must be positive");
    options = in_tiles(TILEMLP_TILE_AUTO, 0);
    options.tokens = is_culprit() ? -1 : 8;
    expect_blame(try_to_agree(m, options), TILEMLP_BAD_ARGUMENT, "tokens is -1");

    spoil_a_step(m, TILEMLP_FORWARD, TILEMLP_BAD_ARGUMENT, "block: x is null");
    if (!everyone.slow) spoil_a_step(m, TILEMLP_BACKWARD, TILEMLP_TOO_SMALL, "workspace has 1");
    expect_same_weights(m);

    /* Nothing of the failed steps is left in the next. */
    m->emitted.count = 0;
    train(m, tokens_for(UNEVEN), in_tiles(TILEMLP_TILE_COUNT, 1));
    model_destroy(m);
  }
}

/* The others do not hear of it until finish, so it has to run as many tiles as they do. */
void one_bad_rank_without_agreement(void) {
  model *m = chain_of(PLAIN, 1);
  require_ok("start", model_start(m, config_for(TENSOR)));
  for (int bad_keep = 0; bad_keep < 2; bad_keep++) {
    tilemlp_batch_options options = in_tiles(TILEMLP_TILE_ROWS, 4);
    options.tokens = options.most_tokens = 8;
    if (is_culprit() && bad_keep) options.keep = -5;
    if (is_culprit() && !bad_keep) options.tokens++;
    trial run = begin_with(m, options);
    tilemlp_run_mlp(run.batch, 0, TILEMLP_FORWARD, &run.args);
    expect_blame(end(&run), TILEMLP_BAD_ARGUMENT, bad_keep ? "keep" : "tokens is 9");
  }
  train(m, tokens_for(UNEVEN), in_tiles(TILEMLP_TILE_COUNT, 1));
  model_destroy(m);
}

void calls_out_of_order(void) {
  model *m = chain_of(PLAIN, 2);
  const tensor *table = add_table(m, 2, 0);
  require_ok("start", model_start(m, config_for(DDP)));

  trial run = begin(m);
  tilemlp_run_mlp(run.batch, is_culprit(), TILEMLP_FORWARD, &run.args);
  expect_blame(end(&run), TILEMLP_PEER_ERROR, "calls");

  run = begin(m);
  const void *weights = NULL;
  tilemlp_acquire(run.batch, table->number, TILEMLP_FORWARD, &weights, NULL);
  if (!is_culprit()) tilemlp_release(run.batch, table->number, TILEMLP_FORWARD);
  expect_blame(end(&run), TILEMLP_BAD_USAGE, "table was never released");

  /* The failure of one micro-batch also fails the other that is in flight. */
  run = begin(m);
  trial other = begin(m);
  tilemlp_run_mlp(run.batch, 0, TILEMLP_BACKWARD, &run.args);
  expect_status(end(&run), TILEMLP_BAD_USAGE, "no forward of this micro-batch");
  expect_status(end(&other), TILEMLP_BAD_USAGE, "a step that has failed");

  train(m, tokens_for(UNEVEN), in_tiles(TILEMLP_TILE_AUTO, 0));
  model_destroy(m);
}

static void expect_refusal(const model *m, tilemlp_parameter_options options, const char *cause) {
  const int32_t before = describe_ranks(m).parameters;
  int32_t number = -1;
  expect_status(tilemlp_ranks_add_parameter(m->ranks, &options, &number), TILEMLP_BAD_ARGUMENT,
                cause);
  EXPECT(number == -1 && describe_ranks(m).parameters == before);
}

void overlaps_are_refused(void) {
  model *m = chain_of(PLAIN, 1);
  const tensor *table = add_table(m, 6, 0);
  require_ok("start", model_start(m, config_for(TENSOR)));
  tilemlp_parameter_options same = TILEMLP_INIT(tilemlp_parameter_options);
  same.name = "other";
  same.values = table->values;
  same.shape = table->shape;
  same.dtype = TILEMLP_FP32;
  if (is_culprit()) {
    tilemlp_parameter_options options = same;
    options.values = (const float *)table->values + m->hidden;
    options.shape.rows = 5;
    expect_refusal(m, options, "other overlaps table, but is not a tie: they start at different");
    options = same;
    options.shape = (tilemlp_shape){m->hidden, 6};
    expect_refusal(m, options, "shapes differ");
    options = same;
    options.dtype = TILEMLP_BF16;
    expect_refusal(m, options, "types differ");
    options = same;
    options.frozen = true;
    expect_refusal(m, options, "only one of them is frozen");
    options = same;
    options.values = m->tensors[0].values;
    options.shape = m->tensors[0].shape;
    expect_refusal(m, options, "the tensor axis splits them differently");
  }
  expect_blame(try_to_agree(m, in_tiles(TILEMLP_TILE_AUTO, 0)), TILEMLP_BAD_ARGUMENT, "overlaps");
  model_destroy(m);

  m = chain_of(PLAIN, 1);
  m->blocks[0].params[TILEMLP_GATE] = m->blocks[0].params[TILEMLP_UP];
  expect_status(model_start(m, config_for(DDP)), TILEMLP_BAD_ARGUMENT,
                "the spec does not tie them");
  EXPECT(describe_ranks(m).parameters == 0);
  model_destroy(m);
}

/* A kernel's first launch would wait for that collective with no timeout, so the runtime looks
 * first. */
void a_first_call_behind_a_stuck_collective(void) {
  for (backend which = FSDP; which <= TENSOR; which += TENSOR - FSDP) {
    set_scene("%s", backend_name(which));
    model *m = chain_of(PLAIN, 1);
    require_ok("start", model_start(m, config_for(which)));
    trial run = begin(m);
    everyone.peer_is_dead = everyone.dry = true;
    expect_status(tilemlp_run_mlp(run.batch, 0, TILEMLP_FORWARD, &run.args), TILEMLP_DEVICE_ERROR,
                  "a peer is dead");
    expect_status(end(&run), TILEMLP_DEVICE_ERROR, "a peer is dead");
    everyone.peer_is_dead = everyone.dry = false;
    model_destroy(m);
  }
}

void a_rank_never_arrives(void) {
  model *m = chain_of(PLAIN, 1);
  tilemlp_ranks_config config = config_for(FSDP);
  config.timeout_seconds = 1;
  require_ok("start", model_start(m, config));
  meet_everyone();
  for (int attempt = 0; attempt < 2 && !is_culprit(); attempt++) {
    expect_status(try_to_agree(m, in_tiles(TILEMLP_TILE_AUTO, 0)), TILEMLP_TIMEOUT, "after 1 s");
    EXPECT(describe_ranks(m).broken && everyone.recorded_count == 1);
  }
  disconnect_world();
  expect_same_weights(m);
  model_destroy(m);
}

void a_rank_dies(void) {
  model *m = chain_of(PLAIN, 2);
  tilemlp_ranks_config config = config_for(FSDP);
  config.timeout_seconds = 2;
  require_ok("start", model_start(m, config));
  micro_batch *batch = forward(m, tokens_for(EVEN), in_tiles(TILEMLP_TILE_AUTO, 0));
  if (is_culprit()) {
    puts("the last rank dies here");
    _Exit(EXIT_FAILURE);
  }
  backward(batch, false);
  _Exit(EXIT_SUCCESS); /* which would be wrong: a step cannot finish without that rank */
}
