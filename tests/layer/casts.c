/* What an FP8 program asks of its kernels. */
#include "support/bundle.h"
#include "support/report.h"
#include "support/suites.h"
#include "support/trial.h"

static const trial *watched;
static int64_t elements_cast[SLOTS];

static void count_cast(const void *from, int64_t elements) {
  for (int slot = 0; slot < SLOTS; ++slot) {
    const buffer *input = &watched->inputs[slot];
    if ((uintptr_t)from - (uintptr_t)input->data < (uintptr_t)input->bytes) {
      elements_cast[slot] += elements;
    }
  }
}

/* How often the last call cast each element of an input. */
static int64_t times_cast(int slot) {
  const int64_t count = slot_count(watched->problem, slot), cast = elements_cast[slot];
  assert_int_equal(cast % count, 0);
  elements_cast[slot] = 0;
  return cast / count;
}

/* Once for each axis that the call sums it over. */
static void an_input_is_cast_once_per_call_whatever_the_tiles(void **state) {
  (void)state;
  const bool tie_down = fp8_layer()->tie_down;
  const problem *p = usual_problem();
  for (int64_t count = 1; count <= 7; count += 6) {
    scenario s = usual_scenario(p, TILEMLP_TILE_COUNT, count);
    s.options.block = count > 1 ? half_the_units() : 0;
    trial t = trial_open(p, s);
    assert_int_equal(t.info.tiles, count);
    watched = &t;
    hooks.before_cast = count_cast;

    trial_forward(&t);
    assert_int_equal(times_cast(SLOT_X), 1);
    for (int slot = 0; slot <= TILEMLP_DOWN; ++slot) {
      if (!has_slot(p, slot)) continue;
      assert_int_equal(times_cast(slot), tie_down && slot == TILEMLP_UP ? 2 : 1);
    }
    trial_backward(&t);
    assert_int_equal(times_cast(SLOT_X), 2);
    assert_int_equal(times_cast(SLOT_Y), 2);
    for (int slot = 0; slot <= TILEMLP_DOWN; ++slot) {
      if (has_slot(p, slot)) assert_int_equal(times_cast(slot), slot == TILEMLP_DOWN ? 1 : 2);
    }
    trial_check(&t);
    trial_close(&t);
    hooks.before_cast = NULL;
    watched = NULL;
  }
}

static void a_card_without_fp8_is_refused(void **state) {
  (void)state;
  fp8_layer();
  const tilemlp_config config = bundle_config(0);
  tilemlp_context *context = NULL;
  hooks.why_not_fused = "the card is too old";
  const tilemlp_status status = bundle_create(&config, &context);
  hooks.why_not_fused = NULL;
  expect_refusal(status, TILEMLP_UNSUPPORTED, "cannot compute in FP8 here: the card is too old");
  assert_null(context);
}

int test_casts(void) {
  const struct CMUnitTest tests[] = {
      TEST(an_input_is_cast_once_per_call_whatever_the_tiles),
      TEST(a_card_without_fp8_is_refused),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
