/* However the tokens and units are cut, the results are the untiled layer's. */
#include "support/device.h"
#include "support/report.h"
#include "support/routing.h"
#include "support/suites.h"
#include "support/trial.h"

#include <inttypes.h>

static void one_two_and_four_tiles(void **state) {
  (void)state;
  const problem *p = usual_problem();
  FOR_EACH_PATH(path) {
    for (int64_t count = 1; count <= 4; count *= 2) {
      scenario s = usual_scenario(p, TILEMLP_TILE_COUNT, count);
      s.options.path = path;
      assert_int_equal(run_trial(p, s).info.tiles, count);
    }
  }
}

static void more_tiles_asked_for_than_result(void **state) {
  (void)state;
  const int64_t tokens[] = {5, 3}, asked[] = {4, 8};
  for (int i = 0; i < 2; ++i) {
    problem p = solved_problem(tokens[i], 2);
    scenario s = usual_scenario(&p, TILEMLP_TILE_COUNT, asked[i]);
    FOR_EACH_PATH(path) {
      s.options.path = path;
      const int64_t most = loop_rows(&p) < asked[i] ? loop_rows(&p) : asked[i];
      assert_in_range(run_trial(&p, s).info.tiles, 1, most);
    }
    problem_free(&p);
  }
}

static void no_tokens_give_zero_or_leave_the_sum(void **state) {
  (void)state;
  problem p = solved_problem(0, 3);
  scenario s = usual_scenario(&p, TILEMLP_TILE_AUTO, 0);
  run_on_each_path(&p, s);
  add_all(&s);
  run_on_each_path(&p, s);

  s = usual_scenario(&p, TILEMLP_TILE_COUNT, 4);
  s.options.keep = TILEMLP_KEEP_ALL;
  want_all(&s, &p, TILEMLP_FP32);
  trial t = trial_open(&p, s);
  t.args.x = t.args.dy = t.args.y = t.args.dx = NULL; /* as an allocator gives for no bytes */
  trial_forward(&t);
  trial_backward(&t);
  trial_check(&t);
  trial_close(&t);
  problem_free(&p);
}

static void awkward_token_counts(void **state) {
  (void)state;
  const int64_t tokens[] = {1, 127, 4097}, rows[] = {64, 126, 2048}; /* the last tile has one row */
  const bool slow = tested_layer()->fp8 && !device_is_gpu(); /* its many panels are met elsewhere */
  for (int i = 0; i < (slow ? 2 : 3); ++i) {
    problem p = solved_problem(tokens[i], 4);
    run_on_each_path(&p, usual_scenario(&p, TILEMLP_TILE_AUTO, 0));
    run_on_each_path(&p, usual_scenario(&p, TILEMLP_TILE_ROWS, rows[i]));
    problem_free(&p);
  }
}

static void the_spec_gives_the_default_plan(void **state) {
  (void)state;
  const problem *p = usual_problem();
  scenario s = usual_scenario(p, TILEMLP_TILE_SPEC, 0);
  s.options.keep = TILEMLP_KEEP_SPEC;
  const tilemlp_plan_info info = run_trial(p, s).info;
  if (p->layer->tile_rows) assert_int_equal(info.rows, p->layer->tile_rows);
  assert_int_equal(info.kept_rows, p->layer->keeps_all ? p->tokens : 0);
  assert_int_equal(info.path, why_not_fused() ? TILEMLP_PATH_LIBRARY : TILEMLP_PATH_FUSED);
}

static void blocks_of_units(void **state) {
  (void)state;
  const problem *p = usual_problem();
  const int64_t grain = unit_grain(), third = (p->intermediate / 3 / grain + 1) * grain;
  const int64_t blocks[] = {third, (p->intermediate / grain - 1) * grain}, counts[] = {1, 3};
  for (int i = 0; i < 2; ++i) {
    scenario s = usual_scenario(p, TILEMLP_TILE_COUNT, counts[i]);
    s.options.block = blocks[i];
    FOR_EACH_PATH(path) {
      s.options.path = path;
      const tilemlp_plan_info info = run_trial(p, s).info;
      assert_int_equal(info.block, blocks[i]);
      assert_int_equal(info.blocks, (p->intermediate + blocks[i] - 1) / blocks[i]);
    }
  }
}

/* With dx in fp32, blocks outermost need the least scratch. With more than three tokens per unit,
 * an open dx would need more than they save. */
static void run_both_loop_orders(bool many_tiles) {
  if (tested_layer()->dtype == TILEMLP_FP32) skip_because("an fp32 layer has no 16-bit sums");
  if (tested_layer()->experts) skip_because("experts have one loop order, and only carries");
  const bool fp8 = tested_layer()->fp8; /* then a tile has 16 rows or more, and is outermost */
  const int64_t tokens = fp8 && many_tiles ? 520 * 16 : 3 * tested_layer()->intermediate + 520;
  problem p = solved_problem(tokens, 15);
  scenario s = usual_scenario(&p, TILEMLP_TILE_ROWS, p.tokens / (many_tiles ? 520 : 3));
  s.options.block = half_the_units();
  s.add[TILEMLP_UP] = s.add[TILEMLP_GATE_UP] = true;
  FOR_EACH_PATH(path) {
    s.options.path = path;
    for (int outer = 0; outer < 2; ++outer) {
      s.options.dx = outer ? TILEMLP_FP32 : p.layer->dtype;
      const tilemlp_plan_info info = run_trial(&p, s).info;
      assert_int_equal(info.blocks_outer, outer && !fp8);
      if (p.layer->nf4) continue; /* no weight has a gradient */
      assert_in_range(info.sum_bytes, many_tiles ? 4 : 1, 4);
    }
  }
  problem_free(&p);
}

static void short_sums_in_both_loop_orders(void **state) {
  (void)state;
  run_both_loop_orders(false);
}

/* Over 512 tiles, a carry is no longer exact enough. */
static void fp32_sums_in_both_loop_orders(void **state) {
  (void)state;
  if (!is_small_layer() || (tested_layer()->fp8 && tested_layer()->hidden > 100)) {
    skip_because("over 512 tiles of several blocks are left to small layers");
  }
  run_both_loop_orders(true);
}

static void rounding_does_not_grow_with_tiles(void **state) {
  (void)state;
  const variant *layer = tested_layer();
  if (layer->dtype == TILEMLP_FP32) skip_because("an fp32 layer has no 16-bit sums");

  /* On the CPU every tile is a pass over all the weights. Small layers cover the long sums. */
  const int64_t most = (device_is_gpu() || is_small_layer()) && !layer->fp8 ? 1024 : 64;
  if (layer->experts) skip_because("experts have a test of their own for it");
  problem p = solved_problem(1024, 5);
  FOR_EACH_PATH(path) {
    scenario s = usual_scenario(&p, TILEMLP_TILE_COUNT, 1);
    s.options.path = path;
    const trial whole = run_trial(&p, s);
    for (int64_t count = most / 4; count <= most; count *= 4) {
      s.options.tile.value = count;
      const trial tiled = run_trial(&p, s);
      assert_int_equal(tiled.info.tiles, count);
      expect_no_worse(&tiled, &whole);
    }
  }
  problem_free(&p);
}

int test_tiles(void) {
  const struct CMUnitTest tests[] = {
      TEST(one_two_and_four_tiles),
      TEST(more_tiles_asked_for_than_result),
      TEST(no_tokens_give_zero_or_leave_the_sum),
      TEST(awkward_token_counts),
      TEST(the_spec_gives_the_default_plan),
      TEST(blocks_of_units),
      TEST(short_sums_in_both_loop_orders),
      TEST(fp32_sums_in_both_loop_orders),
      TEST(rounding_does_not_grow_with_tiles),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
