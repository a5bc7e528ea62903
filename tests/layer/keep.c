/* Keeping G and U from forward to backward. */
#include "support/device.h"
#include "support/numbers.h"
#include "support/report.h"
#include "support/routing.h"
#include "support/suites.h"
#include "support/trial.h"

#include <stdlib.h>

/* Backward runs twice, as under retain_graph, so it must leave `saved` as it found it. */
static tilemlp_plan_info run_backward_twice(const problem *p, scenario s) {
  trial t = trial_open(p, s);
  trial_forward(&t);
  void *saved = buffer_read(&t.saved, "saved");
  trial_backward(&t);
  trial_reset(&t);
  trial_backward(&t);
  buffer_expect(&t.saved, saved, "saved");
  trial_forward(&t); /* for y, which the reset has wiped */
  trial_check(&t);
  trial_close(&t);
  free(saved);
  return t.info;
}

static void keeps_none_part_or_all(void **state) {
  (void)state;
  const problem *p = usual_problem();
  FOR_EACH_PATH(path) {
    scenario s = usual_scenario(p, TILEMLP_TILE_ROWS, 200);
    s.options.path = path;
    const tilemlp_plan_info none = run_backward_twice(p, s);
    assert_int_equal(none.saved_bytes, 0);
    assert_int_equal(none.kept_rows, 0);

    s.options.keep = TILEMLP_KEEP_ALL;
    const tilemlp_plan_info all = run_backward_twice(p, s);
    assert_int_equal(all.kept_rows, loop_rows(p));

    /* The kept rows end inside the first tile, and then inside the second. */
    for (int64_t tenths = 5; tenths <= 9; tenths += 4) {
      s.options.keep = all.saved_bytes * tenths / 10;
      s.options.block = tenths == 9 ? half_the_units() : 0;
      const tilemlp_plan_info part = run_backward_twice(p, s);
      assert_in_range(part.saved_bytes, 1, s.options.keep);
      assert_in_range(part.kept_rows, 1, loop_rows(p) - 1);
    }
  }
}

/* The last block starts off a vector's boundary, and ends where the saved buffer does. */
static void keeps_in_blocks_of_any_width(void **state) {
  (void)state;
  const problem *p = usual_problem();
  if (p->layer->fp8) skip_because("FP8 takes only blocks of whole grains");
  scenario s = usual_scenario(p, TILEMLP_TILE_COUNT, 2);
  s.options.path = TILEMLP_PATH_LIBRARY;
  s.options.keep = TILEMLP_KEEP_ALL;
  s.options.block = (p->intermediate - 2) | 1;
  assert_int_equal(run_trial(p, s).info.blocks, 2);
}

static void keeps_for_some_gradients(void **state) {
  (void)state;
  const problem *p = usual_problem();
  const int slots[] = {SLOT_X, p->layer->tie_down ? TILEMLP_UP : TILEMLP_DOWN};
  for (int i = 0; i < 2; ++i) {
    scenario s = usual_scenario(p, TILEMLP_TILE_COUNT, 2);
    s.options.keep = TILEMLP_KEEP_ALL;
    want_all(&s, p, TILEMLP_NONE);
    want(&s, p, slots[i], p->layer->dtype);
    run_on_each_path(p, s);
  }
}

/* NaN, or in FP8 -x, which has the scales that backward takes from x. */
static buffer wrong_x(const trial *t) {
  const problem *p = t->problem;
  const buffer wrong = buffer_new(t->inputs[SLOT_X].bytes, 0);
  if (!p->layer->fp8) return wrong;
  void *values = allocate(wrong.bytes, 1);
  for (int64_t i = 0; i < slot_count(p, SLOT_X); ++i) {
    store_element(values, p->layer->dtype, i, -load_element(p->inputs[SLOT_X], p->layer->dtype, i));
  }
  device_upload(wrong.data, values, wrong.bytes);
  free(values);
  return wrong;
}

/* dx depends on x only through G and U, so it is right without x if nothing is recomputed. */
static void what_is_kept_is_not_recomputed(void **state) {
  (void)state;
  const problem *p = usual_problem();
  scenario s = usual_scenario(p, TILEMLP_TILE_COUNT, 2);
  s.options.keep = TILEMLP_KEEP_ALL;
  want_all(&s, p, TILEMLP_NONE);
  want(&s, p, SLOT_X, p->layer->dtype);
  FOR_EACH_PATH(path) {
    s.options.path = path;
    trial t = trial_open(p, s);
    buffer wrong = wrong_x(&t);
    trial_forward(&t);
    t.args.x = wrong.data;
    trial_backward(&t);
    trial_check(&t);
    trial_close(&t);
    buffer_free(&wrong);
  }
}

int test_keep(void) {
  const struct CMUnitTest tests[] = {
      TEST(keeps_none_part_or_all),
      TEST(keeps_in_blocks_of_any_width),
      TEST(keeps_for_some_gradients),
      TEST(what_is_kept_is_not_recomputed),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
