/* A refused call says why, and has changed nothing. */
#include "support/bundle.h"
#include "support/report.h"
#include "support/suites.h"
#include "support/trial.h"

#include <inttypes.h>
#include <stdio.h>

typedef tilemlp_status (*pass)(const tilemlp_plan *, const tilemlp_args *);

/* The weight that every layout has. */
static int up_slot(const problem *p) {
  return has_slot(p, TILEMLP_UP) ? TILEMLP_UP : TILEMLP_GATE_UP;
}

/* A weight that the layer has under no name. */
static int absent_slot(const problem *p) {
  return has_slot(p, TILEMLP_UP) ? TILEMLP_GATE_UP : TILEMLP_UP;
}

/* ---- Contexts --------------------------------------------------------------------------- */

static void refuse_config(const tilemlp_config *config, const char *words) {
  tilemlp_context *context = NULL;
  expect_refusal(bundle_create(config, &context), TILEMLP_BAD_ARGUMENT, words);
  assert_null(context);
}

#define REFUSE_CONFIG(field, value, words)                                                         \
  do {                                                                                             \
    tilemlp_config changed = bundle_config(0);                                                     \
    changed.field = (value);                                                                       \
    refuse_config(&changed, words);                                                                \
  } while (0)

static void bad_configs(void **state) {
  (void)state;
  const problem *p = usual_problem();
  refuse_config(NULL, "config is null");
  REFUSE_CONFIG(size, 0, "size");
  REFUSE_CONFIG(dtype, p->layer->dtype == TILEMLP_BF16 ? TILEMLP_FP16 : TILEMLP_BF16, "dtype");
  REFUSE_CONFIG(dtype, TILEMLP_NONE, "dtype");
  REFUSE_CONFIG(intermediate, -8, "intermediate");
  REFUSE_CONFIG(intermediate, p->intermediate + 8, "intermediate");
  REFUSE_CONFIG(intermediate, unit_grain(), "shape");
  REFUSE_CONFIG(multiprocessors, -1, "multiprocessors");
  REFUSE_CONFIG(shapes[absent_slot(p)], p->shapes[up_slot(p)], "does not have");
  for (int slot = 0; slot < PARAM_SLOTS; ++slot) {
    if (!has_slot(p, slot)) continue;
    const tilemlp_shape shape = p->shapes[slot], transposed = {shape.cols, shape.rows};
    char words[128];
    snprintf(words, sizeof words, "shape of %s is %" PRId64 " x %" PRId64, result_name(slot),
             shape.cols, shape.rows);
    REFUSE_CONFIG(shapes[slot], transposed, words);
    snprintf(words, sizeof words, "needs %" PRId64 " x %" PRId64, shape.rows, shape.cols);
    REFUSE_CONFIG(shapes[slot].cols, shape.cols + 1, words);
  }
  if (p->layer->tie_down) {
    const tilemlp_shape up = p->shapes[TILEMLP_UP], down = {up.cols, up.rows};
    REFUSE_CONFIG(shapes[TILEMLP_DOWN], up, "shape of down is");
    tilemlp_config both_names = bundle_config(0);
    both_names.shapes[TILEMLP_DOWN] = down;
    tilemlp_context *context = NULL;
    assert_int_equal(bundle_create(&both_names, &context).code, TILEMLP_OK);
    tilemlp_destroy(context);
  }
  const tilemlp_config config = bundle_config(0);
  expect_refusal(bundle_create(&config, NULL), TILEMLP_BAD_ARGUMENT, "null");
}

/* ---- Plans ------------------------------------------------------------------------------ */

static void refuse_options(const trial *t, const tilemlp_plan_options *options, tilemlp_code code,
                           const char *words) {
  tilemlp_plan *plan = NULL;
  expect_refusal(tilemlp_plan_create(t->context, options, &plan), code, words);
  assert_null(plan);
}

#define REFUSE_OPTIONS(t, field, value, code, words)                                               \
  do {                                                                                             \
    tilemlp_plan_options changed = (t).scenario.options;                                           \
    changed.field = (value);                                                                       \
    refuse_options(&(t), &changed, TILEMLP_##code, words);                                         \
  } while (0)

static tilemlp_tile_policy policy(tilemlp_tile_kind kind, int64_t value) {
  return (tilemlp_tile_policy){kind, value};
}

static void bad_plan_options(void **state) {
  (void)state;
  const problem *p = usual_problem();
  const tilemlp_dtype foreign = p->layer->dtype == TILEMLP_BF16 ? TILEMLP_FP16 : TILEMLP_BF16;
  trial t = trial_open(p, usual_scenario(p, TILEMLP_TILE_AUTO, 0));
  refuse_options(&t, NULL, TILEMLP_BAD_ARGUMENT, "options is null");
  REFUSE_OPTIONS(t, size, 8, BAD_ARGUMENT, "size");
  REFUSE_OPTIONS(t, tokens, -1, BAD_ARGUMENT, "tokens is negative");
  REFUSE_OPTIONS(t, tokens, INT64_MAX, BAD_ARGUMENT, "limit");
  REFUSE_OPTIONS(t, block, -8, BAD_ARGUMENT, "block is negative");
  REFUSE_OPTIONS(t, keep, -2, BAD_ARGUMENT, "keep is negative");
  REFUSE_OPTIONS(t, tile, policy(TILEMLP_TILE_ROWS, 0), BAD_ARGUMENT, "rows");
  REFUSE_OPTIONS(t, tile, policy(TILEMLP_TILE_COUNT, -4), BAD_ARGUMENT, "count");
  REFUSE_OPTIONS(t, tile, policy(TILEMLP_TILE_BUDGET, -1), BAD_ARGUMENT, "budget is negative");
  REFUSE_OPTIONS(t, tile, policy(TILEMLP_TILE_BUDGET, 0), TOO_SMALL, "too small for one tile");
  REFUSE_OPTIONS(t, tile, policy(TILEMLP_TILE_SPEC, 512), BAD_ARGUMENT, "tile.kind");
  REFUSE_OPTIONS(t, dx, foreign, BAD_ARGUMENT, "gradient of x");
  REFUSE_OPTIONS(t, grads[up_slot(p)], foreign, BAD_ARGUMENT, p->layer->nf4 ? "NF4" : "dtype");
  REFUSE_OPTIONS(t, grads[absent_slot(p)], TILEMLP_FP32, BAD_ARGUMENT, "does not have");
  if (why_not_fused()) REFUSE_OPTIONS(t, path, TILEMLP_PATH_FUSED, UNSUPPORTED, why_not_fused());
  if (p->layer->tie_down && p->layer->dtype != TILEMLP_FP32) {
    REFUSE_OPTIONS(t, grads[TILEMLP_DOWN], TILEMLP_FP32, BAD_ARGUMENT, "tied");
  }
  trial_close(&t);
}

static void null_handles(void **state) {
  (void)state;
  const problem *p = usual_problem();
  trial t = trial_open(p, usual_scenario(p, TILEMLP_TILE_AUTO, 0));
  tilemlp_plan *plan = NULL;
  tilemlp_context_info info = TILEMLP_INIT(tilemlp_context_info);
  const tilemlp_status statuses[] = {
      tilemlp_context_describe(NULL, &info),
      tilemlp_context_describe(t.context, NULL),
      tilemlp_plan_create(NULL, &t.scenario.options, &plan),
      tilemlp_plan_create(t.context, &t.scenario.options, NULL),
      tilemlp_plan_describe(NULL, &t.info),
      tilemlp_plan_describe(t.plan, NULL),
      tilemlp_forward(NULL, &t.args),
      tilemlp_forward(t.plan, NULL),
      tilemlp_backward(NULL, &t.args),
      tilemlp_backward(t.plan, NULL),
  };
  for (size_t i = 0; i < sizeof statuses / sizeof *statuses; ++i) {
    expect_refusal(statuses[i], TILEMLP_BAD_ARGUMENT, "is null");
  }
  tilemlp_plan_destroy(NULL);
  tilemlp_destroy(NULL);
  trial_close(&t);
}

/* ---- Forward and backward --------------------------------------------------------------- */

static const pass passes[] = {tilemlp_forward, tilemlp_backward};

static trial open_keeping(tilemlp_path path) {
  scenario s = usual_scenario(usual_problem(), TILEMLP_TILE_COUNT, 2);
  s.options.keep = TILEMLP_KEEP_ALL;
  s.options.path = path;
  return trial_open(usual_problem(), s);
}

static void null_buffers(void **state) {
  (void)state;
  trial t = open_keeping(TILEMLP_PATH_AUTO);
  REFUSE_CALL(t, tilemlp_forward, y, NULL, BAD_ARGUMENT, "y is null");
  REFUSE_CALL(t, tilemlp_backward, dy, NULL, BAD_ARGUMENT, "dy is null");
  REFUSE_CALL(t, tilemlp_backward, dx, NULL, BAD_ARGUMENT, "dx is null");
  for (int i = 0; i < 2; ++i) {
    REFUSE_CALL(t, passes[i], size, 0, BAD_ARGUMENT, "size");
    REFUSE_CALL(t, passes[i], x, NULL, BAD_ARGUMENT, "x is null");
    REFUSE_CALL(t, passes[i], workspace, NULL, BAD_ARGUMENT, "workspace is null");
    REFUSE_CALL(t, passes[i], saved, NULL, BAD_ARGUMENT, "saved is null");
  }
  for (int slot = 0; slot < PARAM_SLOTS; ++slot) {
    if (!has_slot(t.problem, slot)) continue;
    char words[64];
    snprintf(words, sizeof words, "weight %s is null", result_name(slot));
    REFUSE_CALL(t, tilemlp_forward, weights[slot], NULL, BAD_ARGUMENT, words);
    REFUSE_CALL(t, tilemlp_backward, weights[slot], NULL, BAD_ARGUMENT, words);
    if (!has_result(t.problem, slot)) continue;
    snprintf(words, sizeof words, "gradient of %s is null", result_name(slot));
    REFUSE_CALL(t, tilemlp_backward, grads[slot], NULL, BAD_ARGUMENT, words);
  }
  close_untouched(&t);
}

static void too_little_workspace_or_saved(void **state) {
  (void)state;
  trial t = open_keeping(TILEMLP_PATH_AUTO);
  char workspace_needs[64], saved_needs[64];
  snprintf(workspace_needs, sizeof workspace_needs, "needs %" PRId64, t.info.workspace_bytes);
  snprintf(saved_needs, sizeof saved_needs, "needs %" PRId64, t.info.saved_bytes);
  for (int i = 0; i < 2; ++i) {
    REFUSE_CALL(t, passes[i], workspace_bytes, t.workspace.bytes - 1, TOO_SMALL, workspace_needs);
    REFUSE_CALL(t, passes[i], workspace_bytes, -1, TOO_SMALL, "workspace");
    REFUSE_CALL(t, passes[i], saved_bytes, t.saved.bytes - 1, TOO_SMALL, saved_needs);
    REFUSE_CALL(t, passes[i], saved_bytes, 0, TOO_SMALL, "saved");
  }
  close_untouched(&t);
}

/* The last aligned address inside the buffer. */
static char *near_end(const buffer *b) { return b->data + (b->bytes - 1) / 16 * 16; }

static void overlapping_buffers(void **state) {
  (void)state;
  trial t = open_keeping(TILEMLP_PATH_AUTO);
  const int up = up_slot(t.problem);
  char *x = t.inputs[SLOT_X].data, *dy = t.inputs[SLOT_Y].data;
  REFUSE_CALL(t, tilemlp_forward, y, x, BAD_ARGUMENT, "y overlaps x");
  REFUSE_CALL(t, tilemlp_forward, y, near_end(&t.inputs[SLOT_X]), BAD_ARGUMENT, "y overlaps x");
  REFUSE_CALL(t, tilemlp_forward, y, x - 16, BAD_ARGUMENT, "y overlaps x");
  REFUSE_CALL(t, tilemlp_forward, saved, t.workspace.data, BAD_ARGUMENT, "overlaps");
  REFUSE_CALL(t, tilemlp_forward, workspace, t.outputs[SLOT_Y].data, BAD_ARGUMENT, "overlaps");
  REFUSE_CALL(t, tilemlp_backward, dx, dy, BAD_ARGUMENT, "dx overlaps dy");
  REFUSE_CALL(t, tilemlp_backward, dx, near_end(&t.workspace), BAD_ARGUMENT, "overlaps");
  const int trained = has_result(t.problem, up) ? up : TILEMLP_DOWN_A;
  if (has_result(t.problem, trained)) {
    REFUSE_CALL(t, tilemlp_backward, grads[trained], t.inputs[up].data, BAD_ARGUMENT,
                "overlaps the weight");
  }
  if (has_slot(t.problem, TILEMLP_GATE)) { /* a tie that the spec does not declare */
    REFUSE_CALL(t, tilemlp_forward, weights[TILEMLP_GATE], t.args.weights[up], BAD_ARGUMENT,
                "up overlaps the weight gate");
    REFUSE_CALL(t, tilemlp_backward, grads[TILEMLP_GATE], t.args.grads[up], BAD_ARGUMENT,
                "up overlaps the gradient of gate");
  }
  close_untouched(&t);
}

static void buffers_that_nothing_would_use(void **state) {
  (void)state;
  const problem *p = usual_problem();
  const int up = up_slot(p);
  scenario s = usual_scenario(p, TILEMLP_TILE_AUTO, 0);
  want(&s, p, SLOT_X, TILEMLP_NONE);
  want(&s, p, up, TILEMLP_NONE);
  trial t = trial_open(p, s);
  buffer spare = buffer_new(t.inputs[up].bytes + t.inputs[SLOT_X].bytes, 0);
  REFUSE_CALL(t, tilemlp_backward, dx, spare.data, BAD_ARGUMENT, "does not want");
  REFUSE_CALL(t, tilemlp_backward, grads[up], spare.data, BAD_ARGUMENT, "does not want");
  REFUSE_CALL(t, tilemlp_forward, weights[absent_slot(p)], spare.data, BAD_ARGUMENT, "not have");
  if (p->layer->tie_gate || p->layer->tie_down) {
    const int tied = p->layer->tie_gate ? TILEMLP_GATE : TILEMLP_DOWN;
    REFUSE_CALL(t, tilemlp_forward, weights[tied], spare.data, BAD_ARGUMENT, "tied to up");
    REFUSE_CALL(t, tilemlp_backward, add_grads[tied], true, BAD_ARGUMENT, "add_grads");
  }
  buffer_expect(&spare, NULL, "the unused buffer");
  buffer_free(&spare);
  close_untouched(&t);
}

static void misaligned_buffers(void **state) {
  (void)state;
  FOR_EACH_PATH(path) {
    trial t = open_keeping(path);
    buffer roomy = buffer_new(t.inputs[SLOT_X].bytes + 16, 0);
    REFUSE_CALL(t, tilemlp_forward, y, roomy.data + 1, BAD_ARGUMENT, "y is not aligned");
    if (path == TILEMLP_PATH_FUSED) {
      REFUSE_CALL(t, tilemlp_forward, y, roomy.data + 8, UNSUPPORTED, "y is not 16-byte aligned");
    }
    buffer_expect(&roomy, NULL, "the misaligned y");
    buffer_free(&roomy);
    close_untouched(&t);
  }
}

int test_refusals(void) {
  const struct CMUnitTest tests[] = {
      TEST(bad_configs),
      TEST(bad_plan_options),
      TEST(null_handles),
      TEST(null_buffers),
      TEST(too_little_workspace_or_saved),
      TEST(overlapping_buffers),
      TEST(buffers_that_nothing_would_use),
      TEST(misaligned_buffers),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
