/* Batches of varying length under one plan, and gradients summed over many of them. */
#include "support/compare.h"
#include "support/device.h"
#include "support/numbers.h"
#include "support/report.h"
#include "support/suites.h"
#include "support/trial.h"

#include <string.h>

/* The trial's tensors have the problem's tokens, so their guards see any row beyond those. */
static void run_under_longer_plan(const problem *p, scenario s) {
  FOR_EACH_PATH(path) {
    s.options.path = path;
    trial t = trial_open(p, s);
    t.args.has_tokens = true;
    t.args.tokens = p->tokens;
    trial_forward(&t);
    trial_backward(&t);
    trial_check(&t);
    trial_close(&t);
  }
}

static void a_plan_serves_fewer_tokens(void **state) {
  (void)state;
  const problem *p = usual_problem();
  scenario s = usual_scenario(p, TILEMLP_TILE_ROWS, 128);
  s.options.tokens = 1000;
  s.options.block = half_the_units();
  s.options.keep = TILEMLP_KEEP_ALL;
  run_under_longer_plan(p, s);

  /* One short tile, where the plan has several and keeps their sums open. */
  s.options.tile.value = 400;
  s.options.keep = TILEMLP_KEEP_NONE;
  add_all(&s);
  run_under_longer_plan(p, s);
}

static void a_plan_serves_no_tokens(void **state) {
  (void)state;
  problem p = solved_problem(0, 2);
  scenario s = usual_scenario(&p, TILEMLP_TILE_ROWS, 32);
  s.options.tokens = 100;
  run_under_longer_plan(&p, s);
  problem_free(&p);
}

static void more_tokens_than_planned_are_refused(void **state) {
  (void)state;
  const problem *p = usual_problem();
  trial t = trial_open(p, usual_scenario(p, TILEMLP_TILE_AUTO, 0));
  t.args.tokens = 5;
  expect_refusal(tilemlp_forward(t.plan, &t.args), TILEMLP_BAD_ARGUMENT, "has_tokens");
  t.args.has_tokens = true;
  t.args.tokens = p->tokens + 1;
  expect_refusal(tilemlp_backward(t.plan, &t.args), TILEMLP_BAD_ARGUMENT, "serves 0 to 301");
  t.args.tokens = -1;
  expect_refusal(tilemlp_forward(t.plan, &t.args), TILEMLP_BAD_ARGUMENT, "tokens is -1");
  for (int slot = 0; slot < SLOTS; ++slot) {
    if (t.outputs[slot].data) buffer_expect(&t.outputs[slot], NULL, result_name(slot));
  }
  trial_close(&t);
}

/* What lies beyond the stated size is never read. */
static void structs_may_end_where_they_used_to(void **state) {
  (void)state;
  if (tested_layer()->experts) skip_because("the routing lies beyond that");
  if (has_adapters(tested_layer()) || tested_layer()->nf4) skip_because("scales lie beyond that");
  const problem *p = usual_problem();
  scenario s = usual_scenario(p, TILEMLP_TILE_COUNT, 2);
  const size_t last_set = offsetof(tilemlp_plan_options, partial) + sizeof s.options.partial;
  memset((char *)&s.options + last_set, 1, sizeof s.options - last_set);
  s.options.size = (last_set + 7) / 8 * 8; /* with its padding, which may hold anything */
  trial t = trial_open(p, s);
  t.args.size = offsetof(tilemlp_args, stream) + sizeof t.args.stream;
  memset((char *)&t.args + t.args.size, 1, sizeof t.args - t.args.size);
  trial_forward(&t);
  trial_backward(&t);
  trial_check(&t);
  trial_close(&t);
}

enum { MICRO_BATCHES = 128 };

static void give_carries(trial *t, buffer *carries) {
  for (int slot = 0; slot < PARAM_SLOTS; ++slot) {
    if (!has_result(t->problem, slot)) continue;
    carries[slot] = buffer_new(slot_count(t->problem, slot), 0);
    t->args.carries[slot] = carries[slot].data;
  }
}

/* Of the gradient in `slot`, against `times` the gradient of one call. */
static double error_after(const trial *t, int slot, const float *once, int times) {
  const int64_t count = slot_count(t->problem, slot);
  double *expected = allocate(count, sizeof *expected);
  for (int64_t i = 0; i < count; ++i) expected[i] = (double)once[i] * times;
  void *actual = buffer_read(&t->outputs[slot], result_name(slot));
  const double error = measure(actual, output_dtype(t, slot), expected, count).error;
  free(actual);
  free(expected);
  return error;
}

/* The reference is the same call's fp32 gradient, so the errors are those of the sums alone. */
static void expect_exact_sums(const problem *p, scenario s) {
  scenario exact = s;
  want_all(&exact, p, TILEMLP_FP32);
  trial reference = trial_step(p, exact);

  s.options.lasting_carry = true;
  trial t = trial_open(p, s);
  buffer carries[PARAM_SLOTS] = {0};
  give_carries(&t, carries);
  double first[PARAM_SLOTS] = {0};
  for (int call = 1; call <= MICRO_BATCHES; ++call) {
    trial_backward(&t);
    for (int slot = 0; slot < PARAM_SLOTS; ++slot) {
      t.args.add_grads[slot] = has_result(p, slot);
      if (!has_result(p, slot) || (call > 1 && call < MICRO_BATCHES)) continue;
      float *once = buffer_read(&reference.outputs[slot], "the reference");
      const double error = error_after(&t, slot, once, call);
      free(once);
      if (call == 1) first[slot] = error;
      if (!(error <= 1.2 * first[slot])) {
        complain("%s is off by %g, after %g at first", result_name(slot), error, first[slot]);
      }
    }
  }
  for (int slot = 0; slot < PARAM_SLOTS; ++slot) {
    if (has_result(p, slot)) free(buffer_read(&carries[slot], "a carry"));
    buffer_free(&carries[slot]);
  }
  trial_close(&t);
  trial_close(&reference);
}

static const variant *small_narrow_layer(void) {
  if (tested_layer()->dtype == TILEMLP_FP32) skip_because("fp32 gradients have no carry");
  if (tested_layer()->nf4 && !has_adapters(tested_layer())) skip_because("nothing is trained");
  if (!is_small_layer()) skip_because("the layer is too large for so many calls");
  return tested_layer();
}

static void a_lasting_carry_keeps_micro_batches_exact(void **state) {
  (void)state;
  problem p = problem_draw(small_narrow_layer(), 24, 0, 3);
  FOR_EACH_PATH(path) {
    for (int64_t tiles = 1; tiles <= 2; ++tiles) {
      scenario s = usual_scenario(&p, TILEMLP_TILE_COUNT, tiles);
      s.options.path = path;
      s.options.block = tiles > 1 ? half_the_units() : 0;
      want(&s, &p, SLOT_X, TILEMLP_NONE);
      expect_exact_sums(&p, s);
    }
  }
  problem_free(&p);
}

static void a_carry_must_be_given_just_where_it_is_planned(void **state) {
  (void)state;
  small_narrow_layer();
  const problem *p = usual_problem();
  scenario s = usual_scenario(p, TILEMLP_TILE_COUNT, 2);
  buffer carries[PARAM_SLOTS] = {0};
  trial plain = trial_open(p, s);
  give_carries(&plain, carries);
  expect_refusal(tilemlp_backward(plain.plan, &plain.args), TILEMLP_BAD_ARGUMENT, "lasting_carry");

  s.options.lasting_carry = true;
  trial lasting = trial_open(p, s);
  expect_refusal(tilemlp_backward(lasting.plan, &lasting.args), TILEMLP_BAD_ARGUMENT, "carry of");
  for (int slot = 0; slot < PARAM_SLOTS; ++slot) buffer_free(&carries[slot]);
  trial_close(&plain);
  trial_close(&lasting);
}

int test_batches(void) {
  const struct CMUnitTest tests[] = {
      TEST(a_plan_serves_fewer_tokens),
      TEST(a_plan_serves_no_tokens),
      TEST(more_tokens_than_planned_are_refused),
      TEST(structs_may_end_where_they_used_to),
      TEST(a_lasting_carry_keeps_micro_batches_exact),
      TEST(a_carry_must_be_given_just_where_it_is_planned),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
