/* Contexts, pointers and sequences of calls, as trainers have them. */
#include "support/bundle.h"
#include "support/device.h"
#include "support/numbers.h"
#include "support/report.h"
#include "support/suites.h"
#include "support/trial.h"

#include <string.h>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

/* Otherwise every other test could pass on the library alone. */
static void has_the_fused_path_where_it_should(void **state) {
  (void)state;
  const variant *layer = tested_layer();
  if (!why_not_fused()) return;
  if (device_is_hopper() && layer->dtype != TILEMLP_FP32 && layer->hidden % 8 == 0 &&
      layer->intermediate % 8 == 0) {
    fail_msg("no fused path on Hopper: %s", why_not_fused());
  }
  skip_because("the fused path: %s", why_not_fused());
}

static void describes_itself(void **state) {
  (void)state;
  const problem *p = usual_problem();
  const tilemlp_config config = bundle_config(0);
  tilemlp_context_info info = TILEMLP_INIT(tilemlp_context_info);
  require_ok(tilemlp_context_describe(shared_context(), &info));
  assert_string_equal(info.name, p->layer->name);
  assert_string_equal(info.target, device_is_gpu() ? "cuda" : "cpu");
  assert_int_equal(info.hidden, p->layer->hidden);
  assert_int_equal(info.intermediate, p->intermediate);
  assert_int_equal(info.dtype, p->layer->dtype);
  assert_memory_equal(info.shapes, p->shapes, PARAM_SLOTS * sizeof *p->shapes);
  assert_memory_equal(config.shapes, p->shapes, PARAM_SLOTS * sizeof *p->shapes);
}

static void two_forwards_then_both_backwards_on_one_workspace(void **state) {
  (void)state;
  const problem *longer = usual_problem();
  problem shorter = solved_problem(77, 9);
  const int64_t keeps[] = {TILEMLP_KEEP_NONE, TILEMLP_KEEP_ALL};
  FOR_EACH_PATH(path) {
    for (int i = 0; i < 2; ++i) {
      scenario s = usual_scenario(longer, TILEMLP_TILE_ROWS, 160);
      s.options.path = path;
      s.options.keep = keeps[i];
      trial first = trial_open(longer, s);
      s.options.tokens = shorter.tokens;
      trial second = trial_open(&shorter, s);
      second.args.workspace = first.args.workspace;
      second.args.workspace_bytes = first.args.workspace_bytes;

      /* Not through trial_forward, so that each call finds what the last one left. */
      require_ok(tilemlp_forward(first.plan, &first.args));
      require_ok(tilemlp_forward(second.plan, &second.args));
      require_ok(tilemlp_backward(first.plan, &first.args));
      require_ok(tilemlp_backward(second.plan, &second.args));
      trial_check(&first);
      trial_check(&second);
      trial_close(&second);
      trial_close(&first);
    }
  }
  problem_free(&shorter);
}

static void step(trial *t) {
  trial_forward(t);
  trial_backward(t);
}

static void repeats_bit_for_bit(void **state) {
  (void)state;
  const problem *p = usual_problem();
  scenario s = usual_scenario(p, TILEMLP_TILE_COUNT, 2);
  s.options.block = half_the_units();
  want(&s, p, TILEMLP_DOWN, TILEMLP_FP32); /* where no rounding hides a change of order */
  FOR_EACH_PATH(path) {
    s.options.path = path;
    s.fresh_context = false;
    trial first = trial_open(p, s);
    s.fresh_context = true;
    trial other = trial_open(p, s);
    step(&first);
    for (int round = 0; round < 2; ++round) {
      trial_reset(&other);
      step(&other);
      expect_same_results(&other, &first);
    }
    trial_close(&first);
    trial_close(&other);
  }
}

/* Linking a trainer with -ffast-math sets these two bits as it starts. */
static void flush_to_zero_changes_nothing(void **state) {
  (void)state;
#ifdef __x86_64__
  if (tested_layer()->dtype == TILEMLP_FP16) skip_because("fp16 holds no subnormal float");
  if (!is_small_layer()) skip_because("subnormal numbers are slow, and left to the small layers");
  problem p = problem_draw(tested_layer(), 3, 0, 12);
  scale_input(&p, SLOT_Y, 0, slot_count(&p, SLOT_Y), p.layer->fp8 ? 1e-35 : 1e-38);
  scenario s = fp32_scenario(&p);
  trial plain = trial_step(&p, s);

  const unsigned usual = _mm_getcsr(), flushing = 0x8040;
  _mm_setcsr(usual | flushing);
  s.fresh_context = true;
  trial flushed = trial_step(&p, s);
  const unsigned afterwards = _mm_getcsr();
  _mm_setcsr(usual);
  assert_int_equal(afterwards & flushing, flushing);
  expect_same_results(&flushed, &plain);
  trial_close(&flushed);
  trial_close(&plain);
  problem_free(&p);
#else
  skip_because("the test sets flush-to-zero only on x86-64");
#endif
}

static void unaligned_pointers(void **state) {
  (void)state;
  const problem *p = usual_problem();
  scenario workspace_only = usual_scenario(p, TILEMLP_TILE_COUNT, 2);
  workspace_only.scratch_offset = 1;
  run_on_each_path(p, workspace_only);
  if (p->layer->fp8) return; /* it refuses the others */

  scenario all = usual_scenario(p, TILEMLP_TILE_COUNT, 2);
  for (int slot = 0; slot < SLOTS; ++slot) all.shift_in[slot] = all.shift_out[slot] = true;
  all.scratch_offset = element_bytes(p->layer->dtype);
  all.options.keep = TILEMLP_KEEP_ALL;
  run_trial(p, all);

  /* On a GPU one pass is then fused and the other is not, with `saved` between them. */
  const int slots[] = {SLOT_Y, SLOT_X};
  for (int i = 0; i < 2; ++i) {
    scenario one = usual_scenario(p, TILEMLP_TILE_AUTO, 0);
    one.options.keep = TILEMLP_KEEP_ALL;
    one.shift_out[slots[i]] = true;
    run_trial(p, one);
  }
}

static void x_may_be_dy(void **state) {
  (void)state;
  if (tested_layer()->experts && is_clamped(tested_layer())) skip_because("a row lies on a kink");
  problem p = problem_draw(tested_layer(), 3, 0, 10);
  const size_t bytes = (size_t)(slot_count(&p, SLOT_X) * element_bytes(p.layer->dtype));
  memcpy(p.inputs[SLOT_Y], p.inputs[SLOT_X], bytes);
  problem_solve(&p);
  assert_memory_equal(p.inputs[SLOT_Y], p.inputs[SLOT_X], bytes); /* no row lay on a kink */
  trial t = trial_open(&p, usual_scenario(&p, TILEMLP_TILE_AUTO, 0));
  t.args.dy = t.args.x;
  step(&t);
  trial_check(&t);
  trial_close(&t);
  problem_free(&p);
}

/* As on a tensor-parallel rank. Only one of those adds the down bias. */
static void run_slice(int64_t units, tilemlp_path path, bool with_down_bias) {
  problem p = problem_draw(tested_layer(), 150, units, 11);
  if (!with_down_bias) {
    memset(p.inputs[TILEMLP_DOWN_BIAS], 0,
           (size_t)(slot_count(&p, TILEMLP_DOWN_BIAS) * element_bytes(p.layer->dtype)));
  }
  problem_solve(&p);
  scenario s = usual_scenario(&p, TILEMLP_TILE_COUNT, 2);
  s.options.path = path;
  s.options.partial = true;
  s.options.dx = TILEMLP_FP32;
  trial t = trial_open(&p, s);
  if (!with_down_bias) t.args.weights[TILEMLP_DOWN_BIAS] = NULL;
  step(&t);
  trial_check(&t);
  trial_close(&t);
  problem_free(&p);
}

static void partial_results_of_a_slice(void **state) {
  (void)state;
  const int64_t half = half_the_units();
  FOR_EACH_PATH(path) {
    run_slice(half, path, true);
    run_slice(half, path, false);
  }
  if (!tested_layer()->fp8) run_slice(half + 3, TILEMLP_PATH_AUTO, true);
}

static void few_multiprocessors(void **state) {
  (void)state;
  const problem *p = usual_problem();
  const int32_t limits[] = {2, 5, 1000};
  for (int i = 0; i < 3; ++i) {
    scenario s = usual_scenario(p, TILEMLP_TILE_COUNT, 1 + i % 2);
    s.multiprocessors = limits[i];
    run_on_each_path(p, s);
  }
  scenario lone = usual_scenario(p, TILEMLP_TILE_AUTO, 0);
  lone.multiprocessors = 1; /* too few for a cluster, which FP8 cannot do without */
  if (!p->layer->fp8 || !device_is_gpu()) run_trial(p, lone);
}

static void tf32_products(void **state) {
  (void)state;
  if (!device_is_gpu() || tested_layer()->dtype != TILEMLP_FP32) {
    skip_because("TF32 is for fp32 layers on a GPU");
  }
  scenario s = usual_scenario(usual_problem(), TILEMLP_TILE_COUNT, 2);
  s.tf32 = true;
  run_trial(usual_problem(), s);
}

static void replays_from_a_cuda_graph(void **state) {
  (void)state;
  if (!device_is_gpu()) skip_because("CUDA graphs need a GPU");
  const problem *p = usual_problem();
  scenario s = usual_scenario(p, TILEMLP_TILE_COUNT, 2);
  add_all(&s);
  s.fresh_context = true;
  FOR_EACH_PATH(path) {
    if (p->layer->experts && path == TILEMLP_PATH_LIBRARY) continue; /* it refuses */
    s.options.path = path;
    trial t = trial_open(p, s);
    device_begin_capture();
    const tilemlp_status forward = tilemlp_forward(t.plan, &t.args);
    const tilemlp_status backward = tilemlp_backward(t.plan, &t.args);
    void *graph = device_end_capture();
    require_ok(forward);
    require_ok(backward);
    assert_non_null(graph);
    buffer_expect(&t.outputs[SLOT_Y], NULL, "y, before the graph was launched,");

    tilemlp_plan_destroy(t.plan); /* queued work does not need it */
    t.plan = NULL;
    for (int replay = 0; replay < 2; ++replay) {
      trial_reset(&t);
      device_replay(graph);
      trial_check(&t);
    }
    device_free_graph(graph);
    trial_close(&t);
  }
}

int test_calls(void) {
  const struct CMUnitTest tests[] = {
      TEST(has_the_fused_path_where_it_should),
      TEST(describes_itself),
      TEST(two_forwards_then_both_backwards_on_one_workspace),
      TEST(repeats_bit_for_bit),
      TEST(flush_to_zero_changes_nothing),
      TEST(unaligned_pointers),
      TEST(x_may_be_dy),
      TEST(partial_results_of_a_slice),
      TEST(few_multiprocessors),
      TEST(tf32_products),
      TEST(replays_from_a_cuda_graph),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
