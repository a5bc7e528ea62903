/* What only a routing can bring about. The other suites run on experts too, unevenly routed. */
#include "support/bundle.h"
#include "support/compare.h"
#include "support/device.h"
#include "support/numbers.h"
#include "support/report.h"
#include "support/routing.h"
#include "support/suites.h"
#include "support/trial.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* About so many rows. */
static problem routed_problem(int64_t rows, routing_kind kind) {
  problem p = problem_draw(tested_layer(), (rows - 1) / tested_layer()->top_k + 1, 0, 50);
  draw_routing(&p, kind, 51);
  problem_solve(&p);
  return p;
}

static void empty_experts_and_indices_out_of_range(void **state) {
  (void)state;
  for (routing_kind kind = EVEN_ROUTING; kind < ROUTING_KINDS; ++kind) {
    problem p = routed_problem(300, kind);
    run_on_each_path(&p, usual_scenario(&p, TILEMLP_TILE_COUNT, 1));
    scenario s = usual_scenario(&p, TILEMLP_TILE_COUNT, 3);
    s.options.block = half_the_units();
    if (kind % 2) add_all(&s);
    run_on_each_path(&p, s);
    problem_free(&p);
  }
}

/* Experts end on a tile's edge, a row before it and a row after it, with empty ones between. */
static void experts_that_end_at_the_edge_of_a_tile(void **state) {
  (void)state;
  const variant *layer = tested_layer();
  problem p = problem_draw(layer, 384 / layer->top_k, 0, 52);
  for (int64_t shift = -1; shift <= 1; ++shift) {
    for (int64_t i = 0; i < loop_rows(&p); ++i) {
      const int64_t row = i * 5 % loop_rows(&p) + shift;
      p.routing.indices[i] = row < 256 ? 2 * (row >= 128) : layer->experts;
    }
    problem_solve(&p);
    run_on_each_path(&p, usual_scenario(&p, TILEMLP_TILE_ROWS, 128));
    run_on_each_path(&p, usual_scenario(&p, TILEMLP_TILE_ROWS, 64));
  }
  problem_free(&p);
}

static void one_expert_rounds_no_worse_in_64_tiles(void **state) {
  (void)state;
  if (tested_layer()->dtype == TILEMLP_FP32) skip_because("an fp32 layer has no 16-bit sums");
  problem p = routed_problem(1536, ALL_TO_MIDDLE);
  FOR_EACH_PATH(path) {
    scenario s = usual_scenario(&p, TILEMLP_TILE_COUNT, 1);
    s.options.path = path;
    const trial whole = run_trial(&p, s);
    s.options.tile.value = 64;
    const trial tiled = run_trial(&p, s);
    assert_int_equal(tiled.info.tiles, 64);
    expect_no_worse(&tiled, &whole);
  }
  problem_free(&p);
}

static bool visits(const problem *p, int64_t token, int64_t expert) {
  for (int64_t k = 0; k < p->layer->top_k; ++k) {
    if (p->routing.indices[token * p->layer->top_k + k] == expert) return true;
  }
  return false;
}

/* Results split into a part for each token or expert. Only the NaN token's may differ. */
static void expect_contained(const trial *t, const trial *clean, int64_t token) {
  const problem *p = t->problem;
  for (int slot = 0; slot < SLOTS; ++slot) {
    if (!has_slot(p, slot)) continue;
    const int64_t parts = slot < PARAM_SLOTS ? p->layer->experts : p->tokens;
    const size_t bytes = (size_t)(t->outputs[slot].bytes / parts);
    char *ours = buffer_read(&t->outputs[slot], result_name(slot));
    char *theirs = buffer_read(&clean->outputs[slot], result_name(slot));
    for (int64_t i = 0; i < parts; ++i) {
      const bool reached = slot < PARAM_SLOTS ? visits(p, token, i) : i == token;
      if (reached == (memcmp(ours + i * bytes, theirs + i * bytes, bytes) != 0)) continue;
      complain("part %d of %s %s", (int)i, result_name(slot), reached ? "hides it" : "has changed");
    }
    free(ours);
    free(theirs);
  }
}

/* The token's rows are its expert's first or last, and so lie next to another expert's. */
static void a_nan_stays_with_its_token_and_its_experts(void **state) {
  (void)state;
  const variant *layer = tested_layer();
  problem p = problem_draw(layer, 600 / layer->top_k, 0, 53);
  const int64_t row_bytes = layer->hidden * element_bytes(layer->dtype);
  for (int64_t token = 0; token < p.tokens; token += p.tokens - 1) {
    draw_routing(&p, EVEN_ROUTING, 54);
    for (int k = 0; k < layer->top_k; ++k) p.routing.indices[token * layer->top_k + k] = 1;
    FOR_EACH_PATH(path) {
      scenario s = usual_scenario(&p, TILEMLP_TILE_COUNT, token ? 3 : 1);
      s.options.path = path;
      trial clean = trial_step(&p, s);
      trial t = trial_open(&p, s);
      device_fill(t.inputs[SLOT_X].data + token * row_bytes, POISON, row_bytes);
      device_fill(t.inputs[SLOT_Y].data + token * row_bytes, POISON, row_bytes);
      trial_forward(&t);
      trial_backward(&t);
      expect_contained(&t, &clean, token);
      trial_close(&t);
      trial_close(&clean);
    }
  }
  problem_free(&p);
}

/* Nothing of such a row counts: neither its weight, nor its token if that has no other row. */
static void a_nan_out_of_range_adds_nothing(void **state) {
  (void)state;
  const variant *layer = tested_layer();
  problem p = problem_draw(layer, 300 / layer->top_k, 0, 55);
  for (int k = 0; k < layer->top_k; ++k) p.routing.indices[k] = layer->experts;
  problem_solve(&p);
  for (int64_t i = 0; i < loop_rows(&p); ++i) {
    const int32_t index = p.routing.indices[i];
    if (index < 0 || index >= layer->experts) p.routing.weights[i] = NAN;
  }
  for (int slot = SLOT_X; slot <= SLOT_Y; ++slot) {
    memset(p.inputs[slot], POISON, (size_t)(layer->hidden * element_bytes(layer->dtype)));
  }
  run_on_each_path(&p, usual_scenario(&p, TILEMLP_TILE_COUNT, 2));
  problem_free(&p);
}

static void the_routing_gradient_alone_and_all_but_it(void **state) {
  (void)state;
  const problem *p = usual_problem();
  scenario s = usual_scenario(p, TILEMLP_TILE_COUNT, 2);
  s.options.routing_grad = TILEMLP_NONE;
  run_on_each_path(p, s);
  want_all(&s, p, TILEMLP_NONE);
  s.options.routing_grad = TILEMLP_FP32;
  run_on_each_path(p, s);
  s.options.keep = TILEMLP_KEEP_ALL;
  run_on_each_path(p, s);
}

/* As a slice of a longer one may be. That must not cost the fused path. */
static void a_routing_need_not_be_aligned_to_vectors(void **state) {
  (void)state;
  const problem *p = usual_problem();
  scenario s = usual_scenario(p, TILEMLP_TILE_COUNT, 2);
  FOR_EACH_PATH(path) {
    s.options.path = path;
    trial t = trial_open(p, s);
    buffer_free(&t.routing.indices);
    t.routing.indices = buffer_new(t.routing.indices.bytes, sizeof(int32_t));
    device_upload(t.routing.indices.data, p->routing.indices, t.routing.indices.bytes);
    t.args.routing_indices = (int32_t *)t.routing.indices.data;
    trial_forward(&t);
    trial_backward(&t);
    trial_check(&t);
    trial_close(&t);
  }
}

/* The graph is captured under one routing, and replayed under others. */
static void a_cuda_graph_follows_the_routing(void **state) {
  (void)state;
  if (why_not_fused()) skip_because("the fused path: %s", why_not_fused());
  problem p = routed_problem(600, ALL_TO_FIRST);
  trial t = trial_open(&p, usual_scenario(&p, TILEMLP_TILE_COUNT, 2));
  device_begin_capture();
  const tilemlp_status forward = tilemlp_forward(t.plan, &t.args);
  const tilemlp_status backward = tilemlp_backward(t.plan, &t.args);
  void *graph = device_end_capture();
  require_ok(forward);
  require_ok(backward);
  for (routing_kind kind = UNEVEN_ROUTING; kind < ROUTING_KINDS; ++kind) {
    draw_routing(&p, kind, 56);
    problem_solve(&p);
    device_upload(t.routing.indices.data, p.routing.indices, t.routing.indices.bytes);
    device_upload(t.routing.weights.data, p.routing.weights, t.routing.weights.bytes);
    device_upload(t.inputs[SLOT_Y].data, p.inputs[SLOT_Y], t.inputs[SLOT_Y].bytes);
    trial_reset(&t);
    device_replay(graph);
    trial_check(&t);
  }
  device_free_graph(graph);
  trial_close(&t);
  problem_free(&p);
}

static void the_library_path_refuses_to_be_captured(void **state) {
  (void)state;
  if (!device_is_gpu()) skip_because("CUDA graphs need a GPU");
  scenario s = usual_scenario(usual_problem(), TILEMLP_TILE_AUTO, 0);
  s.options.path = TILEMLP_PATH_LIBRARY;
  trial t = trial_open(usual_problem(), s);
  device_begin_capture();
  const tilemlp_status status = tilemlp_forward(t.plan, &t.args);
  void *graph = device_end_capture();
  expect_refusal(status, TILEMLP_DEVICE_ERROR, "cannot be captured");
  assert_non_null(graph); /* the caller's capture is still whole */
  device_free_graph(graph);
  trial_close(&t);
}

static void one_plan_serves_a_hundred_token_counts(void **state) {
  (void)state;
  const variant *layer = tested_layer();
  if (layer->dtype != TILEMLP_FP32 && !device_is_gpu()) skip_because("it is left to an fp32 layer");
  problem p = problem_draw(layer, 100, 0, 57);
  trial t = trial_step(&p, usual_scenario(&p, TILEMLP_TILE_COUNT, 3));
  problem_solve(&p);
  t.args.has_tokens = true;
  for (t.args.tokens = 1; t.args.tokens <= p.tokens; ++t.args.tokens) {
    device_fill(t.args.y, POISON, t.outputs[SLOT_Y].bytes);
    trial_forward(&t);
    void *y = buffer_read(&t.outputs[SLOT_Y], "y");
    const tilemlp_shape shape = {t.args.tokens, layer->hidden};
    expect_close("y", y, layer->dtype, p.expected[SLOT_Y], shape, usual_limit(layer->dtype));
    free(y);
  }
  trial_close(&t);
  problem_free(&p);
}

static void bad_routings_are_refused(void **state) {
  (void)state;
  scenario s = usual_scenario(usual_problem(), TILEMLP_TILE_AUTO, 0);
  trial t = trial_open(usual_problem(), s);
  REFUSE_CALL(t, tilemlp_forward, routing_indices, NULL, BAD_ARGUMENT, "routing_indices is null");
  REFUSE_CALL(t, tilemlp_backward, routing_weights, NULL, BAD_ARGUMENT, "routing_weights is null");
  REFUSE_CALL(t, tilemlp_backward, routing_grad, NULL, BAD_ARGUMENT, "routing_grad is null");
  REFUSE_CALL(t, tilemlp_backward, routing_grad, (float *)t.args.routing_weights, BAD_ARGUMENT,
              "routing_grad overlaps routing_weights");
  REFUSE_CALL(t, tilemlp_forward, size, offsetof(tilemlp_args, routing_indices), BAD_ARGUMENT,
              "routing_indices is null");

  tilemlp_plan *plan = NULL;
  s.options.routing_grad = TILEMLP_BF16;
  expect_refusal(tilemlp_plan_create(t.context, &s.options, &plan), TILEMLP_BAD_ARGUMENT, "fp32");
  s.options.routing_grad = TILEMLP_NONE;
  require_ok(tilemlp_plan_create(t.context, &s.options, &plan));
  tilemlp_args roomy = t.args;
  roomy.workspace_bytes = INT64_MAX;
  expect_refusal(tilemlp_backward(plan, &roomy), TILEMLP_BAD_ARGUMENT, "does not want it");
  tilemlp_plan_destroy(plan);
  s.options.tokens = (INT64_C(1) << 30) / t.problem->layer->top_k + 1;
  expect_refusal(tilemlp_plan_create(t.context, &s.options, &plan), TILEMLP_BAD_ARGUMENT, "top_k");
  close_untouched(&t);
}

static void a_dense_layer_refuses_a_routing(void **state) {
  (void)state;
  scenario s = usual_scenario(usual_problem(), TILEMLP_TILE_AUTO, 0);
  trial t = trial_open(usual_problem(), s);
  REFUSE_CALL(t, tilemlp_forward, routing_indices, t.args.x, BAD_ARGUMENT, "routing");
  tilemlp_plan *plan = NULL;
  s.options.routing_grad = TILEMLP_FP32;
  expect_refusal(tilemlp_plan_create(t.context, &s.options, &plan), TILEMLP_BAD_ARGUMENT,
                 "routing");
  buffer_expect(&t.outputs[SLOT_Y], NULL, "y");
  trial_close(&t);
}

int test_experts(void) {
  const struct CMUnitTest dense[] = {TEST(a_dense_layer_refuses_a_routing)};
  const struct CMUnitTest tests[] = {
      TEST(empty_experts_and_indices_out_of_range),
      TEST(experts_that_end_at_the_edge_of_a_tile),
      TEST(one_expert_rounds_no_worse_in_64_tiles),
      TEST(a_nan_stays_with_its_token_and_its_experts),
      TEST(a_nan_out_of_range_adds_nothing),
      TEST(the_routing_gradient_alone_and_all_but_it),
      TEST(a_routing_need_not_be_aligned_to_vectors),
      TEST(a_cuda_graph_follows_the_routing),
      TEST(the_library_path_refuses_to_be_captured),
      TEST(one_plan_serves_a_hundred_token_counts),
      TEST(bad_routings_are_refused),
  };
  return find_variant(bundle_name())->experts ? cmocka_run_group_tests(tests, NULL, NULL)
                                              : cmocka_run_group_tests(dense, NULL, NULL);
}
