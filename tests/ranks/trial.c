#include "ranks/trial.h"

#include "support/device.h"

#include <stdio.h>
#include <string.h>

bool is_culprit(void) { return everyone.rank == everyone.ranks - 1; }

void expect_status(tilemlp_status status, tilemlp_code code, const char *words) {
  if (status.code == code && strstr(status.message, words)) return;
  complain("rank %d: got %d \"%s\", not %d \"%s\"", everyone.rank, status.code, status.message,
           code, words);
}

void expect_blame(tilemlp_status status, tilemlp_code own_code, const char *cause) {
  char culprit[32];
  snprintf(culprit, sizeof culprit, "rank %d", everyone.ranks - 1);
  expect_status(status, is_culprit() ? own_code : TILEMLP_PEER_ERROR, culprit);
  expect_status(status, status.code, cause);
}

tilemlp_status try_to_agree(const model *m, tilemlp_batch_options options) {
  tilemlp_batch *batch = NULL;
  const tilemlp_status status = tilemlp_ranks_agree(m->ranks, &options, &batch);
  EXPECT((batch != NULL) == (status.code == TILEMLP_OK));
  if (batch) tilemlp_ranks_finish(batch);
  return status;
}

trial begin_with(model *m, tilemlp_batch_options options) {
  trial run = {.args = TILEMLP_INIT(tilemlp_args)};
  tilemlp_batch_info info = TILEMLP_INIT(tilemlp_batch_info);
  require_ok("agree", tilemlp_ranks_agree(m->ranks, &options, &run.batch));
  require_ok("describe", tilemlp_batch_describe(run.batch, &info));
  const int64_t bytes = options.tokens * m->hidden * 4;
  run.args.x = run.args.dy = pass_buffer(&run.memory, bytes);
  run.args.y = run.args.dx = pass_buffer(&run.memory, bytes);
  run.args.workspace = pass_buffer(&run.memory, run.args.workspace_bytes = info.workspace_bytes);
  return run;
}

trial begin(model *m) {
  tilemlp_batch_options options = in_tiles(TILEMLP_TILE_COUNT, everyone.slow ? 1 : 2);
  options.tokens = 8;
  return begin_with(m, options);
}

tilemlp_status end(trial *run) {
  const tilemlp_status status = tilemlp_ranks_finish(run->batch);
  for (int i = 0; i < run->memory.buffer_count; i++) device_free(run->memory.buffers[i]);
  return status;
}
