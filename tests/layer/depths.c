/* Deep sums with a ragged end. A library that splits such a sum has dropped its last terms. */
#include "support/device.h"
#include "support/numbers.h"
#include "support/report.h"
#include "support/suites.h"
#include "support/trial.h"

/* The last tokens are a small problem's. The others have a dy of zero, and add nothing to a
 * gradient, so the small problem's reference holds, and each of its tokens weighs a lot. */
enum { LAST_TOKENS = 64 };

static void run_with_tokens(const problem *p, int64_t tokens, tilemlp_dtype gradients) {
  scenario s = usual_scenario(p, TILEMLP_TILE_COUNT, 1);
  want_all(&s, p, gradients);
  s.options.dx = TILEMLP_NONE;
  s.options.tokens = tokens;
  s.options.path = TILEMLP_PATH_LIBRARY;
  trial t = trial_open(p, s);

  const int64_t row_bytes = p->layer->hidden * element_bytes(p->layer->dtype);
  const int64_t start = (tokens - LAST_TOKENS) * row_bytes;
  char *x = device_allocate_zeros(tokens * row_bytes);
  char *dy = device_allocate_zeros(tokens * row_bytes);
  device_upload(x + start, p->inputs[SLOT_X], LAST_TOKENS * row_bytes);
  device_upload(dy + start, p->inputs[SLOT_Y], LAST_TOKENS * row_bytes);
  t.args.x = x;
  t.args.dy = dy;
  tilemlp_adapter_args adapter = p->adapter;
  adapter.first_token -= tokens - LAST_TOKENS;
  if (t.args.adapter) t.args.adapter = &adapter;
  trial_backward(&t);

  buffer_free(&t.outputs[SLOT_Y]); /* there was no forward */
  buffer_free(&t.workspace);       /* too large to read back each time */
  trial_check(&t);
  trial_close(&t);
  device_free(x);
  device_free(dy);
}

/* The GPU's sweep is the wider, since that is where the fault was. */
static void sums_over_tokens_keep_their_tails(void **state) {
  (void)state;
  if (tested_layer()->fp8) skip_because("an FP8 layer has no library path");
  if (tested_layer()->experts) skip_because("each expert's products are the dense layer's");
  if (!device_is_gpu() && !is_small_layer()) skip_because("on the CPU it is left to small layers");
  const int64_t units = tested_layer()->intermediate;
  const int64_t depths[] = {1024, 3072, 4096, 8192, 16384};
  const int64_t tails[] = {1, 8, 33, 63};
  const int64_t widths[] = {8, units < 1024 ? units : 1024};
  const int points = device_is_gpu() ? 5 * 4 : 1;
  for (int width = 0; width < 2; ++width) {
    problem p = problem_draw(tested_layer(), LAST_TOKENS, widths[width], 41);
    problem_solve(&p);
    for (int i = 0; i < points; ++i) {
      run_with_tokens(&p, depths[i / 4] + tails[i % 4], p.layer->dtype);
      if (i % 4 == 0) run_with_tokens(&p, depths[i / 4] + tails[0], TILEMLP_FP32);
    }
    problem_free(&p);
  }
}

static void sums_over_units_keep_their_tails(void **state) {
  (void)state;
  const int64_t widths[] = {961, 968, 1023};
  if (tested_layer()->intermediate < 1024) skip_because("deep sums over units need 1,024 of them");
  for (int i = 0; i < 3; ++i) {
    problem p = problem_draw(tested_layer(), 8, widths[i], 43);
    problem_solve(&p);
    scenario s = usual_scenario(&p, TILEMLP_TILE_COUNT, 1);
    s.options.path = TILEMLP_PATH_LIBRARY;
    run_trial(&p, s);
    problem_free(&p);
  }
}

int test_depths(void) {
  const struct CMUnitTest tests[] = {
      TEST(sums_over_tokens_keep_their_tails),
      TEST(sums_over_units_keep_their_tails),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
