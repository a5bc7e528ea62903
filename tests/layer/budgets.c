/* The planner stays within any budget, and every kind of schedule that it picks is right. */
#include "support/numbers.h"
#include "support/report.h"
#include "support/routing.h"
#include "support/suites.h"
#include "support/trial.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static tilemlp_plan_info plan_for(tilemlp_plan_options options, tilemlp_tile_kind kind,
                                  int64_t value) {
  options.tile = (tilemlp_tile_policy){kind, value};
  tilemlp_plan *plan = NULL;
  require_ok(tilemlp_plan_create(shared_context(), &options, &plan));
  const tilemlp_plan_info info = describe_plan(plan);
  tilemlp_plan_destroy(plan);
  if (kind == TILEMLP_TILE_BUDGET && info.workspace_bytes > value) {
    complain("%" PRId64 " tokens get %" PRId64 " bytes from a budget of %" PRId64, options.tokens,
             info.workspace_bytes, value);
  }
  return info;
}

/* The bytes that the refusal of `budget` asks for. */
static int64_t bytes_asked_for(tilemlp_plan_options options, int64_t budget) {
  options.tile = (tilemlp_tile_policy){TILEMLP_TILE_BUDGET, budget};
  tilemlp_plan *plan = NULL;
  const tilemlp_status status = tilemlp_plan_create(shared_context(), &options, &plan);
  assert_int_equal(status.code, TILEMLP_TOO_SMALL);
  assert_null(plan);
  assert_non_null(strstr(status.message, "budget"));
  const char *needs = strstr(status.message, "needs ");
  return needs ? strtoll(needs + strlen("needs "), NULL, 10) : 0;
}

/* More than any plan can use. */
static int64_t ample_bytes(tilemlp_plan_options options) {
  return 4 * plan_for(options, TILEMLP_TILE_COUNT, 1).workspace_bytes + 1024;
}

/* The least budgets mean a step per token and per few units: too slow to run at every size. */
static bool is_quick(const tilemlp_plan_info *info, const problem *p) {
  return info->tiles * info->blocks <= 160 && loop_rows(p) / info->forward_rows <= 40;
}

static void the_bytes_that_a_refusal_asks_for_are_just_enough(void **state) {
  (void)state;
  problem p = solved_problem(3, 12);
  FOR_EACH_PATH(path) {
    scenario s = usual_scenario(&p, TILEMLP_TILE_BUDGET, 0);
    s.options.path = path;
    const int64_t least = bytes_asked_for(s.options, 1);
    assert_int_equal(bytes_asked_for(s.options, least - 1), least);
    s.options.tile.value = least;
    assert_int_equal(run_trial(&p, s).info.workspace_bytes, least);
  }
  problem_free(&p);
}

/* The search skips most schedules, but never the smallest. Past 512 tiles a sum cannot be a carry,
 * so that need not be the shortest; and experts, which have only carries, never get so many. */
static void no_tile_takes_less_than_a_refusal_asks_for(void **state) {
  (void)state;
  FOR_EACH_PATH(path) {
    tilemlp_plan_options options = usual_scenario(usual_problem(), TILEMLP_TILE_AUTO, 0).options;
    options.path = path;
    options.tokens = 4096;
    options.block = half_the_units();
    const int64_t least = bytes_asked_for(options, 1);
    for (int64_t rows = tested_layer()->experts ? 256 : 1; rows <= options.tokens; rows *= 2) {
      assert_in_range(least, 1, plan_for(options, TILEMLP_TILE_ROWS, rows).workspace_bytes);
    }
  }
}

/* More tokens may tip the choice between two schedules, but not by much. Experts add 16 bytes for
 * each routed row, and the carry of y or dx. */
static void scratch_stops_growing_with_tokens(void **state) {
  (void)state;
  FOR_EACH_PATH(path) {
    tilemlp_plan_options options = usual_scenario(usual_problem(), TILEMLP_TILE_AUTO, 0).options;
    options.path = path;
    const variant *layer = tested_layer();
    options.tokens = INT64_C(1) << (layer->experts ? 18 : 26);
    const int64_t bytes = plan_for(options, TILEMLP_TILE_AUTO, 0).workspace_bytes;
    options.tokens *= 100;
    const int64_t each = layer->experts ? 16 * layer->top_k + layer->hidden : 0;
    assert_in_range(plan_for(options, TILEMLP_TILE_AUTO, 0).workspace_bytes, 1,
                    (bytes + each * options.tokens) * 11 / 10);
  }
}

/* These have the longest lists of tile heights. */
static void plans_that_keep_a_million_tokens(void **state) {
  (void)state;
  FOR_EACH_PATH(path) {
    tilemlp_plan_options options = usual_scenario(usual_problem(), TILEMLP_TILE_AUTO, 0).options;
    options.path = path;
    options.keep = TILEMLP_KEEP_ALL;
    options.tokens = INT64_C(1) << 20;
    const tilemlp_plan_info info = plan_for(options, TILEMLP_TILE_AUTO, 0);
    assert_in_range(info.rows, 1, tested_layer()->experts ? 262144 : 65536);
    assert_in_range(info.kept_rows, options.tokens, INT64_MAX);
  }
}

/* Which sums are open, how they are kept, and which loop is outermost. */
static int kind_of(const tilemlp_plan_info *info) {
  return (info->tiles > 1) | (info->blocks > 1) << 1 | info->blocks_outer << 2 |
         (info->sum_bytes == 1) << 3 | (info->sum_bytes == 4) << 4;
}

static void every_kind_of_schedule_that_a_budget_brings(void **state) {
  (void)state;
  problem tall = solved_problem(1100, 14); /* enough that one tile is not always the least */
  const problem *p = &tall;
  const int64_t blocks[] = {0, half_the_units(), p->intermediate};
  FOR_EACH_PATH(path) {
    bool seen[32] = {false};
    bool carried = false;
    for (int variation = 0; variation < 6; ++variation) {
      scenario s = usual_scenario(p, TILEMLP_TILE_BUDGET, 0);
      s.options.path = path;
      s.options.block = blocks[variation % 3];
      if (variation >= 3) s.options.dx = TILEMLP_FP32;
      const int64_t least = bytes_asked_for(s.options, 1), ample = ample_bytes(s.options);
      for (int64_t extra = 256; extra < ample; extra += extra / 10) {
        const int64_t bytes = least + extra;
        const tilemlp_plan_info info = plan_for(s.options, TILEMLP_TILE_BUDGET, bytes);
        if (seen[kind_of(&info)] || !is_quick(&info, p)) continue;
        seen[kind_of(&info)] = true;
        carried |= info.sum_bytes == 1;
        s.options.tile.value = bytes;
        run_trial(p, s);
      }
    }
    assert_true(carried || p->layer->dtype == TILEMLP_FP32 || p->layer->experts);
  }
  problem_free(&tall);
}

/* ---- The property test ------------------------------------------------------------------ */

typedef struct dice {
  uint64_t seed;
  int64_t throws;
} dice;

static int64_t below(dice *d, int64_t end) {
  return (int64_t)(random_bits(d->seed, d->throws++) % (uint64_t)end);
}

/* Every order of magnitude is as likely. */
static int64_t between(dice *d, int64_t low, int64_t high) {
  return (int64_t)((double)low * pow((double)high / (double)low, (double)below(d, 1001) / 1000));
}

static scenario random_scenario(dice *d, const problem *p, tilemlp_path path) {
  const tilemlp_dtype types[] = {TILEMLP_NONE, TILEMLP_FP32, p->layer->dtype, p->layer->dtype};
  scenario s = usual_scenario(p, TILEMLP_TILE_BUDGET, 0);
  s.options.path = path;
  for (int slot = 0; slot <= SLOT_X; ++slot) {
    want(&s, p, slot, types[below(d, 4)]);
    s.add[slot] = below(d, 2);
  }
  if (below(d, 2)) s.options.keep = 1 + below(d, 6 * p->tokens * p->intermediate);
  if (below(d, 4) == 0)
    s.options.block = unit_grain() * between(d, 1 + p->intermediate / 80, p->intermediate);
  s.options.partial = below(d, 4) == 0;
  if (p->layer->experts && below(d, 4) == 0) s.options.routing_grad = TILEMLP_NONE;

  const int64_t least = bytes_asked_for(s.options, 1);
  for (int64_t extra = between(d, 1024, ample_bytes(s.options));; extra += extra / 10) {
    s.options.tile.value = least + extra;
    const tilemlp_plan_info info = plan_for(s.options, TILEMLP_TILE_BUDGET, least + extra);
    if (is_quick(&info, p)) return s;
  }
}

static void random_tokens_budgets_and_options(void **state) {
  (void)state;
  const variant *layer = tested_layer();
  const char *seed = getenv("TEST_SEED");
  dice d = {.seed = (seed ? strtoull(seed, NULL, 10) : 0) + (uint64_t)layer->hidden};
  const int problems = is_small_layer() && !layer->fp8 ? 10 : 3;
  for (int i = 0; i < problems; ++i) {
    const int64_t tokens = between(&d, 4, layer->experts ? 1500 / layer->top_k : 1500);
    problem p = problem_draw(layer, tokens, 0, (uint64_t)below(&d, 1000000));
    if (layer->experts && i % 2) draw_routing(&p, (routing_kind)below(&d, ROUTING_KINDS), d.seed);
    problem_solve(&p);
    for (int round = 0; round < 3; ++round) {
      FOR_EACH_PATH(path) {
        const scenario s = random_scenario(&d, &p, path);
        const tilemlp_plan_info info = run_trial(&p, s).info;
        assert_in_range(info.workspace_bytes, 0, s.options.tile.value);
        assert_in_range(info.saved_bytes, 0, s.options.keep > 0 ? s.options.keep : 0);
      }
    }
    problem_free(&p);
  }
}

int test_budgets(void) {
  const struct CMUnitTest tests[] = {
      TEST(the_bytes_that_a_refusal_asks_for_are_just_enough),
      TEST(no_tile_takes_less_than_a_refusal_asks_for),
      TEST(scratch_stops_growing_with_tokens),
      TEST(plans_that_keep_a_million_tokens),
      TEST(every_kind_of_schedule_that_a_budget_brings),
      TEST(random_tokens_budgets_and_options),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
