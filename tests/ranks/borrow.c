/* A trainer that keeps its own buffers. The golden and property tests check its results. */
#include "ranks/suites.h"

#include "ranks/trial.h"
#include "support/device.h"

#include <stdlib.h>
#include <string.h>

void nothing_is_allocated_for_parameters(void) {
  for (backend which = BORROWING; which <= EMITTING; which++) {
    set_scene("%s", backend_name(which));
    model *m = chain_of(TIED, 2);
    tensor *frozen = m->blocks[1].params[TILEMLP_UP];
    frozen->frozen = true;
    add_operation(m, (operation){HEAD, .table = add_table(m, 5, 0), .weight = 1});
    const int64_t before = everyone.allocations;
    require_ok("start", model_start(m, config_for(which)));

    /* The second step sees the weights that the trainer has changed in its own buffer. */
    for (int step = 0; step < 2; step++)
      train(m, tokens_for(UNEVEN), in_tiles(TILEMLP_TILE_AUTO, 0));
    EXPECT(everyone.allocations - before == 1); /* the ranks' reports */
    const tilemlp_ranks_info info = describe_ranks(m);
    EXPECT(info.shard_bytes + info.gathered_bytes + info.exchange_bytes == 0);

    uint32_t untouched = 0;
    device_download(&untouched, frozen->lent_grad, sizeof untouched);
    EXPECT(untouched == UINT32_MAX);
    model_destroy(m);
  }
}

/* The parameters that have been emitted so far, as digits. */
static void expect_emitted(const model *m, const char *expected) {
  char actual[16] = "";
  for (int i = 0; i < m->emitted.count && i < 15; i++)
    actual[i] = (char)('0' + m->emitted.order[i]);
  if (strcmp(actual, expected) != 0)
    complain("rank %d: emitted %s, not %s", everyone.rank, actual, expected);
}

/* Parameter 0 is a table that nothing uses. The first MLP has 1 to 3, and the second 4 to 6. */
void emit_follows_the_last_use(void) {
  model *m = chain_of(PLAIN, 2);
  const tensor *unused = add_table(m, 2, 0);
  require_ok("start", model_start(m, config_for(EMITTING)));
  static const int32_t mlps[] = {0, 1, 0};
  static const char *const after_backward[] = {"456123", "456", ""};
  for (int last = 0; last < 2; last++) {
    tilemlp_batch_options options = in_tiles(TILEMLP_TILE_AUTO, 0);
    options.tokens = is_culprit() ? 0 : 8;
    options.accumulate = !last;
    trial run = begin_with(m, options);
    for (int i = 0; i < 3; i++) tilemlp_run_mlp(run.batch, mlps[i], TILEMLP_FORWARD, &run.args);
    for (int i = 2; i >= 0; i--) {
      tilemlp_run_mlp(run.batch, mlps[i], TILEMLP_BACKWARD, &run.args);
      expect_emitted(m, last ? after_backward[i] : "");
    }
    require_ok("finish", end(&run));
    expect_emitted(m, last ? "4561230" : "");
  }
  double *zeros = fetch(unused->lent_grad, TILEMLP_FP32, 2 * m->hidden);
  for (int64_t i = 0; i < 2 * m->hidden; i++) EXPECT(zeros[i] == 0);
  free(zeros);
  model_destroy(m);
}

/* With no communicator of ours, each rank's runtime takes itself for the only one. */
void emit_on_one_rank_without_borrowing(void) {
  model *m = chain_of(PLAIN, 1);
  tilemlp_ranks_config config = config_for(EMITTING);
  config.data = (tilemlp_communicator){0};
  config.borrow = false;
  require_ok("start", model_start(m, config));
  backward(forward(m, tokens_for(UNEVEN), in_tiles(TILEMLP_TILE_AUTO, 0)), false);
  expect_emitted(m, "012");
  EXPECT(everyone.recorded_count == 3);
  EXPECT(gradient_error(m) < 1e-5);
  model_destroy(m);
}
