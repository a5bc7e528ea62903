/* What the runtime asks of an FP8 target. No public call shows that, so these tests put steps of
 * their own in front of the bundle's. */
#include "support/bundle.h"
#include "support/report.h"
#include "support/suites.h"
#include "support/trial.h"

#include "tilemlp_internal.h"

static const tilemlp_target *real_target(void) {
  return shared_context()->layer->target;
}

static const trial *watched;
static int64_t elements_cast[SLOTS];

static const char *count_and_cast(const tilemlp_queue *queue, const tilemlp_cast *cast) {
  for (const tilemlp_matrix *from = cast->from; from < cast->from + cast->terms; ++from) {
    for (int slot = 0; slot < SLOTS; ++slot) {
      const buffer *input = &watched->inputs[slot];
      if ((uintptr_t)from->data - (uintptr_t)input->data < (uintptr_t)input->bytes) {
        elements_cast[slot] += from->rows * from->cols;
      }
    }
  }
  return real_target()->cast(queue, cast);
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
  tilemlp_target target = *real_target();
  tilemlp_layer layer = *shared_context()->layer;
  target.cast = count_and_cast;
  layer.target = &target;
  const tilemlp_config config = bundle_config(0);
  for (int64_t count = 1; count <= 7; count += 6) {
    scenario s = usual_scenario(p, TILEMLP_TILE_COUNT, count);
    s.options.block = count > 1 ? half_the_units() : 0;
    trial t = trial_open(p, s);
    assert_int_equal(t.info.tiles, count);
    tilemlp_plan_destroy(t.plan);
    require_ok(tilemlp_create(&layer, &config, &t.context));
    require_ok(tilemlp_plan_create(t.context, &s.options, &t.plan));
    watched = &t;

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
    watched = NULL;
  }
}

static const char *open_older_card(const tilemlp_config *config, tilemlp_device *device) {
  const char *error = real_target()->open(config, device);
  device->why_not_fused = "the card is too old";
  return error;
}

static void a_card_without_fp8_is_refused(void **state) {
  (void)state;
  fp8_layer();
  tilemlp_target target = *real_target();
  tilemlp_layer layer = *shared_context()->layer;
  target.open = open_older_card;
  layer.target = &target;
  const tilemlp_config config = bundle_config(0);
  tilemlp_context *context = NULL;
  expect_refusal(tilemlp_create(&layer, &config, &context), TILEMLP_UNSUPPORTED,
                 "cannot compute in FP8 here: the card is too old");
  assert_null(context);
}

int test_casts(void) {
  const struct CMUnitTest tests[] = {
      TEST(an_input_is_cast_once_per_call_whatever_the_tiles),
      TEST(a_card_without_fp8_is_refused),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
