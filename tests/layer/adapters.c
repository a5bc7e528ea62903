/* What only adapters and NF4 weights bring. The other suites run on such layers too. */
#include "support/adapters.h"
#include "support/bundle.h"
#include "support/compare.h"
#include "support/device.h"
#include "support/numbers.h"
#include "support/report.h"
#include "support/suites.h"
#include "support/trial.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* NOLINTBEGIN(bugprone-macro-parentheses): `weight` is declared here. */
#define FOR_EACH_ADAPTER(p, weight)                                                                \
  for (int weight = 0; (weight) <= TILEMLP_DOWN; ++(weight))                                       \
    if ((p)->layer->ranks[weight])
/* NOLINTEND(bugprone-macro-parentheses) */

static const variant *adapted_layer(void) {
  if (!has_adapters(tested_layer())) skip_because("the layer has no adapters");
  return tested_layer();
}

static const variant *nf4_layer(void) {
  if (!tested_layer()->nf4) skip_because("the layer's weights are not NF4");
  return tested_layer();
}

/* As a fine-tune has it: only dx, and the factors' gradients in fp32. */
static scenario frozen_scenario(const problem *p, int64_t tiles) {
  scenario s = usual_scenario(p, TILEMLP_TILE_COUNT, tiles);
  for (int slot = 0; slot < PARAM_SLOTS; ++slot) {
    want(&s, p, slot, is_factor(slot) ? TILEMLP_FP32 : TILEMLP_NONE);
  }
  return s;
}

static void frozen_weights_and_either_factor_frozen(void **state) {
  (void)state;
  adapted_layer();
  const problem *p = usual_problem();
  for (int i = 0; i < 3; ++i) {
    scenario s = frozen_scenario(p, 1 + i);
    FOR_EACH_ADAPTER(p, weight) {
      if (i > 0) want(&s, p, i == 1 ? a_slot(weight) : b_slot(weight), TILEMLP_NONE);
    }
    s.options.keep = i == 1 ? TILEMLP_KEEP_NONE : TILEMLP_KEEP_ALL;
    s.options.block = i == 1 ? half_the_units() : 0;
    run_on_each_path(p, s);
  }
}

static problem with_b_of_zero(void) {
  problem p = problem_draw(adapted_layer(), 256, 0, 51);
  FOR_EACH_ADAPTER(&p, weight)
  scale_input(&p, b_slot(weight), 0, slot_count(&p, b_slot(weight)), 0);
  return p;
}

/* Both leave the plain layer: A's gradient is exactly zero, and with a scale of zero B's too. */
static void a_scale_of_zero_is_as_a_b_of_zero(void **state) {
  (void)state;
  problem fresh = with_b_of_zero();
  problem off = problem_draw(fresh.layer, fresh.tokens, 0, 51);
  memset(off.adapter.scales, 0, sizeof off.adapter.scales);
  problem_solve(&fresh);
  problem_solve(&off);
  FOR_EACH_PATH(path) {
    scenario s = frozen_scenario(&off, 2);
    s.options.path = path;
    trial one = trial_step(&fresh, s), other = trial_step(&off, s);
    trial_check(&one);
    trial_check(&other);
    for (int slot = SLOT_X; slot <= SLOT_Y; ++slot) {
      void *plain = buffer_read(&one.outputs[slot], result_name(slot));
      buffer_expect(&other.outputs[slot], plain, result_name(slot));
      free(plain);
    }
    trial_close(&one);
    trial_close(&other);
  }
  problem_free(&fresh);
  problem_free(&off);
}

static float *fp32_y(const problem *p, tilemlp_path path) {
  scenario s = frozen_scenario(p, 2);
  s.options.partial = true;
  s.options.path = path;
  trial t = trial_step(p, s);
  trial_check(&t);
  float *y = buffer_read(&t.outputs[SLOT_Y], "y");
  trial_close(&t);
  return y;
}

/* Adam's first step moves each element of B by the learning rate. Merged into a 16-bit weight, that
 * would not move y at all. Rounding adds noise to the move, so its part along the true one counts.
 */
static void expect_a_step_to_show(const problem *before, int b) {
  problem after = with_b_of_zero();
  for (int64_t i = 0; i < slot_count(&after, b); ++i) {
    store_element(after.inputs[b], input_dtype(&after, b), i,
                  copysign(1e-5, -before->expected[b][i]));
  }
  problem_solve(&after);
  FOR_EACH_PATH(path) {
    float *old = fp32_y(before, path), *moved = fp32_y(&after, path);
    double along = 0, size = 0;
    for (int64_t i = 0; i < slot_count(&after, SLOT_Y); ++i) {
      const double exact = after.expected[SLOT_Y][i] - before->expected[SLOT_Y][i];
      along += exact * ((double)moved[i] - old[i]);
      size += exact * exact;
    }
    if (!(fabs(along / size - 1) < 0.3)) {
      complain("after a step of %s, y makes %.3f of its move", result_name(b), along / size);
    }
    free(old);
    free(moved);
  }
  problem_free(&after);
}

static void a_small_update_moves_y(void **state) {
  (void)state;
  if (adapted_layer()->fp8 || is_small_layer()) {
    skip_because("in FP8 or a small layer, noise hides so small a move");
  }
  problem before = with_b_of_zero();
  problem_solve(&before);
  FOR_EACH_ADAPTER(&before, weight) expect_a_step_to_show(&before, b_slot(weight));
  problem_free(&before);
}

static problem with_dropout(float rate) {
  problem p = problem_draw(adapted_layer(), 200, 0, 53);
  FOR_EACH_ADAPTER(&p, weight) p.adapter.dropouts[weight] = rate;
  problem_solve(&p);
  return p;
}

/* The reference has one mask for each weight, whatever the pass and the tiles. */
static void dropout_is_the_same_for_any_tiles(void **state) {
  (void)state;
  problem p = with_dropout(0.5F);
  for (int i = 0; i < 3; ++i) {
    scenario s = frozen_scenario(&p, 1 + 3 * i);
    s.options.block = i == 2 ? half_the_units() : 0;
    s.options.keep = i == 1 ? TILEMLP_KEEP_ALL : TILEMLP_KEEP_NONE;
    run_on_each_path(&p, s);
  }
  scenario odd = frozen_scenario(&p, 2);
  odd.options.block = half_the_units() + 1;
  odd.options.path = TILEMLP_PATH_LIBRARY;
  if (!p.layer->fp8) run_trial(&p, odd);
  problem_free(&p);
}

/* The fused path cuts a wide operand by the tile's height, the staging and the multiprocessors. */
static void a_tokens_y_has_the_same_bits_however_wide_operands_are_cut(void **state) {
  (void)state;
  const variant *layer = adapted_layer();
  if (!device_is_gpu() || why_not_fused()) skip_because("only Hopper's kernels cut them");
  problem p = problem_draw(layer, 300, 0, 59);
  FOR_EACH_ADAPTER(&p, weight) p.adapter.dropouts[weight] = 0.1F;
  problem_solve(&p);
  scenario s = frozen_scenario(&p, 1);
  s.options.path = TILEMLP_PATH_FUSED;
  trial whole = trial_step(&p, s);
  trial_check(&whole);
  void *expected = buffer_read(&whole.outputs[SLOT_Y], "y");
  for (int i = 0; i < 2; ++i) {
    s.options.tile.value = i ? 1 : 7;
    s.multiprocessors = i ? 2 : 0;
    trial cut = trial_step(&p, s);
    trial_check(&cut);
    void *actual = buffer_read(&cut.outputs[SLOT_Y], "y");
    const int64_t bytes = slot_count(&p, SLOT_Y) * tilemlp_dtype_bytes(layer->dtype);
    if (memcmp(actual, expected, bytes) != 0) complain("y depends on the cut");
    free(actual);
    trial_close(&cut);
  }
  free(expected);
  trial_close(&whole);
  problem_free(&p);
}

/* Of the reference's mask, which the test above ties to the layer's. */
static void masks_are_independent_and_have_their_rate(void **state) {
  (void)state;
  adapted_layer();
  enum { SIDE = 256, OTHERS = 7 };
  const tilemlp_adapter_args half = {.dropouts = {0.5F, 0.5F, 0.5F, 0.5F}};
  const tilemlp_adapter_args next = {.dropouts = {0.5F}, .seed = 1}, few = {.dropouts = {0.05F}};
  double agreements[OTHERS] = {0}, dropped = 0;
  for (int64_t row = 0; row < SIDE; ++row) {
    for (int64_t col = 0; col < SIDE; ++col) {
      const bool others[OTHERS] = {is_dropped(&half, TILEMLP_UP, row, col),
                                   is_dropped(&half, TILEMLP_DOWN, row, col),
                                   is_dropped(&half, TILEMLP_GATE, row + 1, col),
                                   is_dropped(&half, TILEMLP_GATE, row, col + 1),
                                   is_dropped(&half, TILEMLP_GATE, row, col + 2),
                                   is_dropped(&next, TILEMLP_GATE, row, col),
                                   true};
      const bool own = is_dropped(&half, TILEMLP_GATE, row, col);
      for (int i = 0; i < OTHERS; ++i) agreements[i] += own == others[i];
      dropped += is_dropped(&few, TILEMLP_GATE, row, col);
    }
  }
  /* Each limit is about four standard deviations. */
  for (int i = 0; i < OTHERS; ++i) assert_true(fabs(agreements[i] / SIDE / SIDE - 0.5) < 0.008);
  assert_true(fabs(dropped / SIDE / SIDE - 0.05) < 0.0035);
}

static void a_seed_may_come_from_the_devices_memory(void **state) {
  (void)state;
  problem p = with_dropout(0.25F);
  const uint64_t offset = UINT64_C(0x123456789);
  buffer held = buffer_new(sizeof offset, 0);
  device_upload(held.data, &offset, sizeof offset);
  tilemlp_adapter_args split = p.adapter;
  split.seed -= offset;
  split.seed_offset = (const uint64_t *)held.data;
  FOR_EACH_PATH(path) {
    scenario s = frozen_scenario(&p, 2);
    s.options.path = path;
    trial t = trial_open(&p, s);
    t.args.adapter = &split;
    trial_forward(&t);
    trial_backward(&t);
    trial_check(&t);
    trial_close(&t);
  }
  buffer_free(&held);
  problem_free(&p);
}

#define REFUSE_CONSTANT(t, pointer, type, field, value, words)                                     \
  do {                                                                                             \
    type constants = *(t).args.pointer;                                                            \
    constants.field = (value);                                                                     \
    REFUSE_CALL(t, tilemlp_forward, pointer, &constants, BAD_ARGUMENT, words);                     \
    REFUSE_CALL(t, tilemlp_backward, pointer, &constants, BAD_ARGUMENT, words);                    \
  } while (0)
#define REFUSE_ADAPTER(t, ...) REFUSE_CONSTANT(t, adapter, tilemlp_adapter_args, __VA_ARGS__)
#define REFUSE_NF4(t, ...) REFUSE_CONSTANT(t, nf4, tilemlp_nf4_args, __VA_ARGS__)

/* The suite `refusals` leaves out each factor, and gives each another shape. */
static void bad_adapter_arguments(void **state) {
  (void)state;
  adapted_layer();
  const problem *p = usual_problem();
  trial t = trial_open(p, frozen_scenario(p, 2));
  REFUSE_CALL(t, tilemlp_forward, adapter, NULL, BAD_ARGUMENT, "args.adapter is null");
  if (!p->layer->nf4) {
    const tilemlp_nf4_args nf4 = {0};
    REFUSE_CALL(t, tilemlp_forward, nf4, &nf4, BAD_ARGUMENT, "are not NF4");
  }
  REFUSE_ADAPTER(t, first_token, -1, "first_token is negative");
  REFUSE_ADAPTER(t, seed_offset, (const uint64_t *)(t.workspace.data + 4), "seed_offset");
  FOR_EACH_ADAPTER(p, weight) {
    char scale[64], dropout[64];
    snprintf(scale, sizeof scale, "scale of %s's adapter", result_name(weight));
    snprintf(dropout, sizeof dropout, "dropout of %s's adapter", result_name(weight));
    REFUSE_ADAPTER(t, scales[weight], NAN, scale);
    REFUSE_ADAPTER(t, scales[weight], INFINITY, scale);
    const float rates[] = {-0.1F, 1, NAN};
    for (int i = 0; i < 3; ++i) REFUSE_ADAPTER(t, dropouts[weight], rates[i], dropout);
  }
  close_untouched(&t);
}

static void bad_nf4_arguments(void **state) {
  (void)state;
  nf4_layer();
  const problem *p = usual_problem();
  trial t = trial_open(p, frozen_scenario(p, 2));
  REFUSE_CALL(t, tilemlp_forward, nf4, NULL, BAD_ARGUMENT, "args.nf4 is null");
  for (int weight = 0; weight <= TILEMLP_DOWN; ++weight) {
    if (!has_slot(p, weight)) continue;
    char words[64];
    snprintf(words, sizeof words, "block size of %s is 128, but", result_name(weight));
    REFUSE_NF4(t, scales[weight].block, 128, words);
    REFUSE_NF4(t, scales[weight].nested_block, 128, words);
    REFUSE_NF4(t, scales[weight].absmax, NULL, "absmax");
    if (p->packed[weight].parts[OFFSET]) {
      REFUSE_NF4(t, scales[weight].nested_absmax, NULL, "nested_absmax");
      REFUSE_NF4(t, scales[weight].nested_code, NULL, "nested_code");
      REFUSE_NF4(t, scales[weight].offset, NULL, "offset");
    } else {
      REFUSE_NF4(t, scales[weight].absmax, t.workspace.data + 2, "not aligned");
    }

    tilemlp_plan *plan = NULL;
    tilemlp_plan_options options = t.scenario.options;
    options.grads[weight] = p->layer->dtype;
    snprintf(words, sizeof words, "for %s, but NF4 weights are frozen", result_name(weight));
    expect_refusal(tilemlp_plan_create(t.context, &options, &plan), TILEMLP_BAD_ARGUMENT, words);
    assert_null(plan);
  }
  close_untouched(&t);
}

static const trial *watched;
static int64_t elements_widened, rows_wrong;

static void compare_widened(const widening *done) {
  int slot = 0;
  while (watched->inputs[slot].data != done->codes) ++slot;
  const int64_t size = element_bytes(watched->problem->layer->dtype);
  const int64_t bytes = ((done->rows - 1) * done->to_stride + done->cols) * size;
  char *actual = allocate(bytes, 1);
  device_download(actual, done->to, bytes);
  for (int64_t row = 0; row < done->rows; ++row) {
    const char *expected = watched->problem->inputs[slot];
    rows_wrong += memcmp(actual + row * done->to_stride * size,
                         expected + (done->first + row * done->stride) * size,
                         (size_t)(done->cols * size)) != 0;
  }
  elements_widened += done->rows * done->cols;
  free(actual);
}

/* The golden test ties the problem's values to bitsandbytes'. */
static void each_weight_is_widened_once_a_pass_bit_for_bit(void **state) {
  (void)state;
  nf4_layer();
  const problem *p = usual_problem();
  int64_t elements = 0;
  for (int weight = 0; weight <= TILEMLP_DOWN; ++weight) elements += slot_count(p, weight);
  const int64_t blocks[] = {0, half_the_units(), half_the_units() + 1};
  for (int i = 0; i < (p->layer->fp8 ? 2 : 3); ++i) {
    scenario s = frozen_scenario(p, i ? 1 : 3);
    s.options.block = blocks[i];
    if (i == 2) s.options.path = TILEMLP_PATH_LIBRARY;
    trial t = trial_open(p, s);
    watched = &t;
    elements_widened = rows_wrong = 0;
    hooks.after_widening = compare_widened;
    trial_forward(&t);
    trial_backward(&t);
    hooks.after_widening = NULL;
    watched = NULL;
    trial_check(&t);
    trial_close(&t);
    assert_int_equal(rows_wrong, 0);
    assert_int_equal(elements_widened, 2 * elements);
  }
}

/* The workspace then holds only a block of the widened weights. */
static void a_budget_may_be_less_than_the_widened_weights(void **state) {
  (void)state;
  const variant *layer = nf4_layer();
  if (layer->fp8) skip_because("FP8 casts whole weights");
  const int64_t widened = 3 * layer->hidden * layer->intermediate * element_bytes(layer->dtype);
  if (widened < 200000) skip_because("the layer's weights are smaller than its least staging");
  problem p = solved_problem(24, 55);
  scenario s = frozen_scenario(&p, 1);
  s.options.tile = (tilemlp_tile_policy){TILEMLP_TILE_BUDGET, widened - 1};
  run_on_each_path(&p, s);
  problem_free(&p);
}

int test_adapters(void) {
  const struct CMUnitTest tests[] = {
      TEST(frozen_weights_and_either_factor_frozen),
      TEST(a_scale_of_zero_is_as_a_b_of_zero),
      TEST(a_small_update_moves_y),
      TEST(dropout_is_the_same_for_any_tiles),
      TEST(a_tokens_y_has_the_same_bits_however_wide_operands_are_cut),
      TEST(masks_are_independent_and_have_their_rate),
      TEST(a_seed_may_come_from_the_devices_memory),
      TEST(bad_adapter_arguments),
      TEST(bad_nf4_arguments),
      TEST(each_weight_is_widened_once_a_pass_bit_for_bit),
      TEST(a_budget_may_be_less_than_the_widened_weights),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
