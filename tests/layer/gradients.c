/* Which gradients are wanted, in what type, and what their buffers held before. */
#include "support/numbers.h"
#include "support/report.h"
#include "support/suites.h"
#include "support/trial.h"

#include <math.h>
#include <string.h>

static void adds_to_what_the_buffers_hold(void **state) {
  (void)state;
  const problem *p = usual_problem();
  for (int64_t count = 1; count <= 4; count *= 2) {
    scenario s = usual_scenario(p, TILEMLP_TILE_COUNT, count);
    s.options.block = count == 4 ? half_the_units() : 0;
    add_all(&s);
    run_on_each_path(p, s);
  }
}

static void fp32_gradients(void **state) {
  (void)state;
  const problem *p = usual_problem();
  scenario s = usual_scenario(p, TILEMLP_TILE_COUNT, 3);
  want_all(&s, p, TILEMLP_FP32);
  FOR_EACH_PATH(path) {
    s.options.path = path;
    assert_int_equal(run_trial(p, s).info.sum_bytes, 0); /* the caller's buffer is the sum */
  }
  add_all(&s);
  s.options.block = half_the_units();
  run_on_each_path(p, s);
}

static void each_gradient_alone(void **state) {
  (void)state;
  const problem *p = usual_problem();
  for (int slot = 0; slot <= SLOT_X; ++slot) {
    if (!has_result(p, slot)) continue;
    scenario s = usual_scenario(p, TILEMLP_TILE_COUNT, 2);
    want_all(&s, p, TILEMLP_NONE);
    want(&s, p, slot, p->layer->dtype);
    run_on_each_path(p, s);
  }
}

static void all_but_dx(void **state) {
  (void)state;
  const problem *p = usual_problem();
  scenario s = usual_scenario(p, TILEMLP_TILE_AUTO, 0);
  want(&s, p, SLOT_X, TILEMLP_NONE);
  run_on_each_path(p, s);
}

static void no_gradient_at_all(void **state) {
  (void)state;
  const problem *p = usual_problem();
  scenario s = usual_scenario(p, TILEMLP_TILE_AUTO, 0);
  want_all(&s, p, TILEMLP_NONE);
  run_on_each_path(p, s);
}

/* The owner of a tied name, or -1. */
static int tied_to(const variant *layer, int slot) {
  if (slot == TILEMLP_GATE_BIAS && layer->tie_gate && layer->bias) return TILEMLP_UP_BIAS;
  if (slot == TILEMLP_GATE && layer->tie_gate) return TILEMLP_UP;
  return slot == TILEMLP_DOWN && layer->tie_down ? TILEMLP_UP : -1;
}

static void a_tie_under_both_names_has_one_gradient(void **state) {
  (void)state;
  const problem *p = usual_problem();
  if (!p->layer->tie_gate && !p->layer->tie_down) skip_because("the layer has no tie");
  trial t = trial_open(p, usual_scenario(p, TILEMLP_TILE_COUNT, 2));
  for (int slot = 0; slot < PARAM_SLOTS; ++slot) {
    const int owner = tied_to(p->layer, slot);
    if (owner < 0) continue;
    t.args.weights[slot] = t.args.weights[owner];
    t.args.grads[slot] = t.args.grads[owner];
  }
  trial_forward(&t);
  trial_backward(&t);
  trial_check(&t);
  trial_close(&t);
}

/* Every unit's gate is the row's value. The results fit fp16, so all of them must be finite.
 * One mild row keeps the gradients of a saturating activation from underflowing altogether. */
static problem steep_problem(const variant *layer) {
  static const double gates[] = {11, -11, 40, -40, 256, -256, 1};
  enum { ROWS = sizeof gates / sizeof *gates };
  problem p = problem_draw(layer, ROWS, 0, 6);
  for (int slot = TILEMLP_GATE_BIAS; slot <= SLOT_X; ++slot) {
    memset(p.inputs[slot], 0, (size_t)(slot_count(&p, slot) * element_bytes(layer->dtype)));
  }
  for (int64_t row = 0; row < ROWS; ++row) {
    store_element(p.inputs[SLOT_X], layer->dtype, row * layer->hidden, 8 * gates[row]);
  }
  for (int64_t unit = 0; unit < p.intermediate; ++unit) {
    const place up = weight_place(&p, UP, unit, 0), gate = weight_place(&p, GATE, unit, 0);
    store_element(p.inputs[up.slot], layer->dtype, up.index, random_value(7, unit) / 2048);
    store_element(p.inputs[gate.slot], layer->dtype, gate.index, 1.0 / 8);
  }
  for (int64_t i = 0; i < slot_count(&p, SLOT_Y); ++i) {
    const double steepness = fmax(fabs(gates[i / layer->hidden]), 16);
    store_element(p.inputs[SLOT_Y], layer->dtype, i, random_value(8, i) / steepness);
  }
  problem_solve(&p);
  return p;
}

static void steep_gates_do_not_overflow(void **state) {
  (void)state;
  if (tested_layer()->experts || has_adapters(tested_layer()) || tested_layer()->nf4) {
    skip_because("the activation is the dense layer's");
  }
  problem p = steep_problem(tested_layer());
  run_on_each_path(&p, usual_scenario(&p, TILEMLP_TILE_COUNT, 2));
  problem_free(&p);
}

int test_gradients(void) {
  const struct CMUnitTest tests[] = {
      TEST(adds_to_what_the_buffers_hold),
      TEST(fp32_gradients),
      TEST(each_gradient_alone),
      TEST(all_but_dx),
      TEST(no_gradient_at_all),
      TEST(a_tie_under_both_names_has_one_gradient),
      TEST(steep_gates_do_not_overflow),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
