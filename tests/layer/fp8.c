/* What holds exactly in FP8, scales that differ widely, and what FP8 refuses. */
#include "support/bundle.h"
#include "support/compare.h"
#include "support/fp8_model.h"
#include "support/numbers.h"
#include "support/report.h"
#include "support/suites.h"
#include "support/trial.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { TOKENS = 301 };

/* From 2^low to 2^high. */
static double random_size(uint64_t seed, int64_t index, double low, double high) {
  return exp2(low + (high - low) * (double)(random_bits(seed, index) % 1001) / 1000);
}

/* Every token, unit and feature has a size of its own in each tensor, so a misplaced scale shows.
 */
static problem uneven_problem(void) {
  problem p = problem_draw(fp8_layer(), TOKENS, 0, 21);
  const int64_t hidden = p.layer->hidden;
  for (int64_t i = 0; i < TOKENS * hidden; ++i) {
    const int64_t token = i / hidden, feature = i % hidden;
    scale_input(&p, SLOT_X, i, 1, random_size(1, token, -4, 1) * random_size(2, feature, -4, 1));
    scale_input(&p, SLOT_Y, i, 1, random_size(3, token, -5, 5) * random_size(4, feature, -3, 3));
  }
  for (projection which = GATE; which <= DOWN; ++which) {
    for (int64_t i = 0; i < p.intermediate * hidden; ++i) {
      const int64_t unit = i / hidden, feature = i % hidden;
      const place at = weight_place(&p, which, unit, feature);
      scale_input(&p, at.slot, at.index, 1,
                  random_size(5 + which, unit, -3, 1) * random_size(8 + which, feature, -2, 1));
    }
  }
  problem_solve(&p);
  return p;
}

static void expect_every_line_close(const trial *t) {
  const problem *p = t->problem;
  double *modelled[SLOTS];
  fp8_model_solve(p, &t->scenario.options, t->info.rows, modelled);
  for (int slot = SLOTS - 1; slot >= 0; --slot) {
    if (has_slot(p, slot)) {
      float *actual = buffer_read(&t->outputs[slot], result_name(slot));
      const double exact = balanced_error(actual, p->expected[slot], p->shapes[slot]);
      const double model = balanced_error(actual, modelled[slot], p->shapes[slot]);
      const bool close = exact <= FP8_LIMIT && model <= model_limit(); /* NaN is not */
      if (!close || getenv("TEST_VERBOSE")) {
        printf("note: uneven: %s is %.4f from float64 and %.4f from the model\n", result_name(slot),
               exact, model);
      }
      if (!close)
        complain("%s: the error of a usual row or column is too large", result_name(slot));
      free(actual);
    }
    free(modelled[slot]);
  }
}

static void tokens_units_and_features_of_very_different_sizes(void **state) {
  (void)state;
  problem p = uneven_problem();
  for (int cut = 0; cut < 2; ++cut) {
    scenario s = fp32_scenario(&p);
    s.options.tile.value = cut ? 3 : 1;
    s.options.block = cut ? half_the_units() : 0;
    trial t = trial_step(&p, s);
    expect_every_line_close(&t);
    trial_close(&t);
  }
  problem_free(&p);
}

/* Leaves one element for each index of the rank, and no two in a row or column. */
static void thin_out_factor(problem *p, int slot) {
  const tilemlp_shape shape = p->shapes[slot];
  const bool is_a = (slot - TILEMLP_GATE_A) % 2 == 0;
  for (int64_t i = 0; i < slot_count(p, slot); ++i) {
    const int64_t row = i / shape.cols, col = i % shape.cols;
    const bool stays = is_a ? col == row * 7 % shape.cols : row == col * 7 % shape.rows;
    const tilemlp_dtype dtype = input_dtype(p, slot);
    store_element(p->inputs[slot], dtype, i,
                  stays ? 8 * load_element(p->inputs[slot], dtype, i) : 0);
  }
}

/* CBLAS orders a sum by its place in the matrix. Here no code is small, so that G, U and dA are
 * exact in fp32 in any order. An adapter's sums are rounded to 16 bits too, and have one term. */
static problem coarse_problem(void) {
  problem p = problem_draw(fp8_layer(), TOKENS, 0, 24);
  for (int slot = 0; slot < SLOTS; ++slot) {
    if (is_factor(slot)) {
      thin_out_factor(&p, slot);
      continue;
    }
    const double size = slot < PARAM_SLOTS ? 1 / sqrt((double)p.layer->hidden) : 1;
    for (int64_t i = 0; i < slot_count(&p, slot); ++i) {
      const double sign = load_element(p.inputs[slot], p.layer->dtype, i);
      const double value = copysign(size * random_size(30 + slot, i, -1, 1), sign);
      store_element(p.inputs[slot], p.layer->dtype, i, value);
    }
  }
  for (int64_t row = 0; row < TOKENS; ++row) {
    scale_input(&p, SLOT_X, row * p.layer->hidden, p.layer->hidden, random_size(1, row, -6, 2));
    scale_input(&p, SLOT_Y, row * p.layer->hidden, p.layer->hidden, random_size(3, row, -5, 5));
  }
  return p;
}

static void keeping_changes_no_bit(void **state) {
  (void)state;
  problem p = coarse_problem();
  for (int cut = 0; cut < 2; ++cut) {
    scenario s = fp32_scenario(&p);
    s.options.tile = (tilemlp_tile_policy){TILEMLP_TILE_ROWS, cut ? 208 : TOKENS};
    s.options.block = cut ? half_the_units() : 0;
    trial none = trial_step(&p, s);
    s.options.keep = TILEMLP_KEEP_ALL;
    trial all = trial_step(&p, s);
    expect_same_results(&all, &none);
    s.options.keep = all.info.saved_bytes / 2;
    trial part = trial_step(&p, s);
    assert_in_range(part.info.kept_rows, 1, TOKENS - 1);
    expect_same_results(&part, &none);
    trial_close(&part);
    trial_close(&all);
    trial_close(&none);
  }
  problem_free(&p);
}

/* Each row of `t`'s result must be `factors[row]`, or 1, times row `first + row` of `other`'s, but
 * for the order of a sum in fp32. */
static void expect_rows(const trial *t, const trial *other, int slot, int64_t first,
                        const double *factors) {
  const int64_t hidden = t->problem->layer->hidden;
  float *actual = buffer_read(&t->outputs[slot], result_name(slot));
  float *before = buffer_read(&other->outputs[slot], result_name(slot));
  double *expected = allocate(hidden, sizeof *expected);
  for (int64_t row = 0; row < t->problem->tokens; ++row) {
    for (int64_t i = 0; i < hidden; ++i) {
      expected[i] = before[(first + row) * hidden + i] * (factors ? factors[row] : 1);
    }
    const double error = measure(actual + row * hidden, TILEMLP_FP32, expected, hidden).error;
    if (error <= 1e-6) continue;
    complain("row %" PRId64 " of %s is off by %.3g", row, result_name(slot), error);
  }
  free(expected);
  free(before);
  free(actual);
}

static void a_token_owes_nothing_to_other_tokens_or_to_the_tiles(void **state) {
  (void)state;
  problem p = coarse_problem();
  trial all = trial_step(&p, fp32_scenario(&p));
  const int64_t firsts[] = {0, 37, 300}, counts[] = {TOKENS, 150, 1};
  for (int i = 0; i < 3; ++i) {
    problem some = p;
    some.adapter.first_token += firsts[i];
    some.tokens = some.shapes[SLOT_X].rows = some.shapes[SLOT_Y].rows = counts[i];
    for (int slot = SLOT_X; slot <= SLOT_Y; ++slot) {
      some.inputs[slot] = (uint16_t *)p.inputs[slot] + firsts[i] * p.layer->hidden;
    }
    scenario s = fp32_scenario(&some);
    s.options.tile = (tilemlp_tile_policy){TILEMLP_TILE_ROWS, 48};
    trial t = trial_step(&some, s);
    expect_rows(&t, &all, SLOT_Y, firsts[i], NULL);
    expect_rows(&t, &all, SLOT_X, firsts[i], NULL);
    trial_close(&t);
  }
  trial_close(&all);
  problem_free(&p);
}

static void a_power_of_two_in_a_row_of_dy_changes_no_code(void **state) {
  (void)state;
  problem p = problem_draw(fp8_layer(), TOKENS, 0, 22);
  trial before = trial_step(&p, fp32_scenario(&p));
  double factors[TOKENS];
  for (int64_t row = 0; row < TOKENS; ++row) {
    factors[row] = 1 << (random_bits(23, row) % 15);
    scale_input(&p, SLOT_Y, row * p.layer->hidden, p.layer->hidden, factors[row]);
  }
  trial after = trial_step(&p, fp32_scenario(&p));
  expect_rows(&after, &before, SLOT_X, 0, factors);
  trial_close(&after);
  trial_close(&before);
  problem_free(&p);
}

static void refuses_slices_and_blocks_of_part_of_a_grain_and_the_library(void **state) {
  (void)state;
  fp8_layer();
  const tilemlp_config config = bundle_config(24);
  tilemlp_context *context = NULL;
  expect_refusal(bundle_create(&config, &context), TILEMLP_UNSUPPORTED,
                 "24 units cannot compute in FP8, which needs a multiple of 16");
  assert_null(context);

  tilemlp_plan_options options = fp32_scenario(usual_problem()).options;
  tilemlp_plan *plan = NULL;
  options.block = 24;
  expect_refusal(tilemlp_plan_create(shared_context(), &options, &plan), TILEMLP_UNSUPPORTED,
                 "block is 24, but FP8 needs a multiple of 16");
  options.block = 0;
  options.path = TILEMLP_PATH_LIBRARY;
  expect_refusal(tilemlp_plan_create(shared_context(), &options, &plan), TILEMLP_UNSUPPORTED,
                 "FP8, which has no library path");
  assert_null(plan);
}

/* Another layer would fall back to the library. */
static void refuses_every_unaligned_tensor(void **state) {
  (void)state;
  fp8_layer();
  const problem *p = usual_problem();
  for (int i = 0; i < 2 * SLOTS; ++i) {
    const int slot = i % SLOTS;
    if (!has_slot(p, slot)) continue;
    scenario s = usual_scenario(p, TILEMLP_TILE_AUTO, 0);
    (i < SLOTS ? s.shift_in : s.shift_out)[slot] = true;
    trial t = trial_open(p, s);
    expect_refusal((s.shift_out[SLOT_Y] ? tilemlp_forward : tilemlp_backward)(t.plan, &t.args),
                   TILEMLP_UNSUPPORTED, "is not 16-byte aligned, as FP8 needs");
    buffer_expect(&t.workspace, NULL, "the workspace");
    buffer_expect(&t.outputs[slot], NULL, result_name(slot));
    trial_close(&t);
  }
}

int test_fp8(void) {
  const struct CMUnitTest tests[] = {
      TEST(tokens_units_and_features_of_very_different_sizes),
      TEST(keeping_changes_no_bit),
      TEST(a_token_owes_nothing_to_other_tokens_or_to_the_tiles),
      TEST(a_power_of_two_in_a_row_of_dy_changes_no_code),
      TEST(refuses_slices_and_blocks_of_part_of_a_grain_and_the_library),
      TEST(refuses_every_unaligned_tensor),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
