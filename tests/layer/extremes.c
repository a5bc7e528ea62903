/* The inputs that break an FP8 recipe: zeros, outliers, jumps, NaN, infinity and long sums. */
#include "support/compare.h"
#include "support/device.h"
#include "support/numbers.h"
#include "support/report.h"
#include "support/suites.h"
#include "support/trial.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { TOKENS = 150, TOKEN = 141, UNIT = 133, FEATURE = 71 };

/* The weights are named by their projection. */
enum { INPUT_X = DOWN + 1, INPUT_DY, INPUTS };
static const char *const input_names[INPUTS] = {"gate", "up", "down", "x", "dy"};

static problem fresh_problem(void) { return problem_draw(fp8_layer(), TOKENS, 0, 31); }

/* In the last, ragged tile. */
static place one_element(const problem *p, int input) {
  if (input <= DOWN) return weight_place(p, (projection)input, UNIT, FEATURE);
  return (place){input == INPUT_X ? SLOT_X : SLOT_Y, TOKEN * p->layer->hidden + FEATURE};
}

static void scale_whole(problem *p, int input, double factor) {
  const int slot = one_element(p, input).slot;
  scale_input(p, slot, 0, slot_count(p, slot), factor);
}

static int64_t count_not_finite(const trial *t, int slot, int64_t first, int64_t count) {
  float *values = buffer_read(&t->outputs[slot], result_name(slot));
  int64_t found = 0;
  for (int64_t i = first; i < first + count; ++i) found += !isfinite(values[i]);
  free(values);
  return found;
}

/* Every result must be finite, and those in `accurate` within the usual limit of float64. */
static void judge(const trial *t, const char *what, int input, const bool *accurate) {
  const problem *p = t->problem;
  const bool verbose = getenv("TEST_VERBOSE");
  if (verbose) printf("note: %s %s, errors:", what, input_names[input]);
  for (int slot = SLOTS - 1; slot >= 0; --slot) {
    if (!has_slot(p, slot)) continue;
    float *actual = buffer_read(&t->outputs[slot], result_name(slot));
    const double *expected = p->expected[slot];
    const double error = measure(actual, TILEMLP_FP32, expected, slot_count(p, slot)).error;
    if (verbose) printf(" %s %.3f", result_name(slot), error);
    if (!isfinite(error) || (accurate[slot] && error > FP8_LIMIT)) {
      complain("%s %s: %s has error %.3g", what, input_names[input], result_name(slot), error);
    }
    free(actual);
  }
  if (verbose) putchar('\n');
}

/* The reference is exactly zero wherever the zeros reach, and then so must the result be. */
static void an_input_of_zeros(void **state) {
  (void)state;
  for (int input = 0; input < INPUTS; ++input) {
    problem p = fresh_problem();
    scale_whole(&p, input, 0);
    problem_solve(&p);
    run_trial(&p, fp32_scenario(&p));
    problem_free(&p);
  }
}

static void one_huge_outlier(void **state) {
  (void)state;
  for (int input = 0; input < INPUTS; ++input) {
    problem p = fresh_problem();
    const place at = one_element(&p, input);
    const double usual = input <= DOWN ? 1 / sqrt((double)p.layer->hidden) : 1;
    store_element(p.inputs[at.slot], p.layer->dtype, at.index, 1e4 * usual);
    problem_solve(&p);
    trial t = trial_step(&p, fp32_scenario(&p));
    judge(&t, "outlier in", input, (bool[SLOTS]){[SLOT_Y] = true});
    trial_close(&t);
    problem_free(&p);
  }
}

/* The second step finds the first's workspace, and must give what a new context does. */
static void jump(int input, double factor) {
  problem p = fresh_problem();
  scenario s = fp32_scenario(&p);
  trial t = trial_step(&p, s);
  scale_whole(&p, input, factor);
  problem_solve(&p);
  for (int slot = 0; slot < SLOTS; ++slot) {
    if (has_slot(&p, slot))
      device_upload(t.inputs[slot].data, p.inputs[slot], t.inputs[slot].bytes);
  }
  require_ok(tilemlp_forward(t.plan, &t.args));
  require_ok(tilemlp_backward(t.plan, &t.args));
  s.fresh_context = true;
  trial first = trial_step(&p, s);
  expect_same_results(&t, &first);

  /* A thousand times steeper, every activation has a kink at zero, and a clamped one a step. */
  bool accurate[SLOTS];
  for (int slot = 0; slot < SLOTS; ++slot) {
    accurate[slot] = factor < 1 || input == INPUT_DY || (slot == SLOT_Y && !is_clamped(p.layer));
  }
  judge(&t, factor < 1 ? "1/1000 of" : "1000 times", input, accurate);
  trial_close(&first);
  trial_close(&t);
  problem_free(&p);
}

static void a_thousandfold_jump_between_steps(void **state) {
  (void)state;
  jump(INPUT_X, 1000);
  jump(INPUT_X, 0.001);
  jump(INPUT_DY, 1000);
  jump(INPUT_DY, 0.001);
  jump(UP, 1000);
}

/* A loss scaler looks at the weights' gradients, of this layer and of those that y and dx reach. */
static void expect_spread(const trial *t, int input) {
  const problem *p = t->problem;
  const int64_t hidden = p->layer->hidden;
  for (int slot = SLOT_X; slot <= (input == INPUT_DY ? SLOT_X : SLOT_Y); ++slot) {
    const int64_t in_row = count_not_finite(t, slot, TOKEN * hidden, hidden);
    const bool flat = slot == SLOT_X && input == INPUT_X && is_clamped(p->layer); /* at NaN too */
    if (in_row == 0 && !flat) complain("%s hides it", result_name(slot));
    if (input >= INPUT_X && count_not_finite(t, slot, 0, TOKENS * hidden) != in_row) {
      complain("it reaches other tokens of %s", result_name(slot));
    }
  }
  const int up = weight_place(p, input == UP ? GATE : UP, 0, 0).slot;
  if (count_not_finite(t, up, 0, slot_count(p, up)) == 0) complain("%s hides it", result_name(up));
}

static void nan_and_infinity_reach_the_results(void **state) {
  (void)state;
  const bool fp16 = fp8_layer()->dtype == TILEMLP_FP16;
  const uint16_t infinity = fp16 ? 0x7c00 : 0x7f80;
  const uint16_t patterns[] = {0x7fff, infinity, infinity | 0x8000};
  problem p = fresh_problem();
  for (int i = 0; i < 3 * INPUTS; ++i) {
    const place at = one_element(&p, i % INPUTS);
    uint16_t *element = (uint16_t *)p.inputs[at.slot] + at.index;
    const uint16_t before = *element;
    *element = patterns[i / INPUTS];
    scenario s = fp32_scenario(&p);
    if (i % 2) s.options.keep = TILEMLP_KEEP_ALL;
    trial t = trial_step(&p, s);
    set_scene("%#x in %s", *element, input_names[i % INPUTS]);
    expect_spread(&t, i % INPUTS);
    trial_close(&t);
    *element = before;
  }
  problem_free(&p);
}

/* Left to themselves, Hopper's FP8 tensor cores would lose a quarter of such a weight gradient. */
static void a_long_sum_of_like_signs(void **state) {
  (void)state;
  const variant *layer = fp8_layer();
  if (layer->hidden > 100) skip_because("a tile of 32,768 tokens is left to the narrowest layer");
  problem p = problem_draw(layer, 32768, 0, 37);
  for (int slot = SLOT_X; slot <= SLOT_Y; ++slot) {
    for (int64_t i = 0; i < slot_count(&p, slot); ++i) {
      store_element(p.inputs[slot], layer->dtype, i, 1 + random_value((uint64_t)slot, i));
    }
  }
  problem_solve(&p);
  scenario s = fp32_scenario(&p);
  s.options.tile.value = 1;
  trial t = trial_step(&p, s);
  bool accurate[SLOTS];
  for (int slot = 0; slot < SLOTS; ++slot) accurate[slot] = true;
  judge(&t, "a mean of 1 in dy and", INPUT_X, accurate);
  trial_close(&t);
  problem_free(&p);
}

int test_extremes(void) {
  const struct CMUnitTest tests[] = {
      TEST(an_input_of_zeros),
      TEST(one_huge_outlier),
      TEST(a_thousandfold_jump_between_steps),
      TEST(nan_and_infinity_reach_the_results),
      TEST(a_long_sum_of_like_signs),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
