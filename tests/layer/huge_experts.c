/* Experts' offsets past 2^31 elements. A small problem is set into tensors that are otherwise zero,
 * so that its reference holds. */
#include "support/device.h"
#include "support/numbers.h"
#include "support/report.h"
#include "support/routing.h"
#include "support/suites.h"
#include "support/trial.h"

#include <inttypes.h>
#include <stdlib.h>

static const int64_t limit = INT64_C(1) << 31;

static void need_tensors(int64_t count) {
  const int64_t needed = count * 2 * limit + (INT64_C(1) << 30);
  if (device_free_bytes() < needed) skip_because("needs %" PRId64 " GiB of memory", needed >> 30);
}

/* A tensor of `bytes` that ends in the small one's contents, or is all zeros. */
static char *ending_in(const void *contents, const buffer *small, int64_t bytes) {
  char *huge = device_allocate_zeros(bytes);
  if (contents) device_upload(huge + bytes - small->bytes, contents, small->bytes);
  return huge;
}

static void take_end_and_free(void *huge, int64_t bytes, const buffer *small) {
  void *end = allocate(small->bytes, 1);
  device_download(end, (char *)huge + bytes - small->bytes, small->bytes);
  device_upload(small->data, end, small->bytes);
  free(end);
  device_free(huge);
}

/* A problem with one expert, which becomes the last. Gradients are added to, since the others'
 * pages then stay untouched. */
static void weights_past_2_to_31(void **state) {
  (void)state;
  need_tensors(device_is_gpu() ? 4 : 0);
  const variant *layer = tested_layer();
  variant lone = *layer;
  lone.experts = 1;
  problem p = problem_draw(&lone, 2, 0, 60);
  draw_routing(&p, ALL_TO_FIRST, 61);
  problem_solve(&p);
  for (int64_t i = 0; i < loop_rows(&p); ++i) p.routing.indices[i] = layer->experts - 1;
  assert_true((layer->experts - 1) * slot_count(&p, TILEMLP_UP) > limit);

  const int slots[] = {TILEMLP_UP, TILEMLP_DOWN};
  FOR_EACH_PATH(path) {
    scenario s = usual_scenario(&p, TILEMLP_TILE_COUNT, 2);
    s.options.path = path;
    trial t = trial_open(&p, s);
    const int64_t bytes = layer->experts * t.inputs[TILEMLP_UP].bytes;
    for (const int *slot = slots; slot < slots + 2; ++slot) {
      t.args.weights[*slot] = ending_in(p.inputs[*slot], &t.inputs[*slot], bytes);
      t.args.grads[*slot] = device_allocate_zeros(bytes);
      t.args.add_grads[*slot] = true;
    }
    trial_forward(&t);
    trial_backward(&t);
    for (const int *slot = slots; slot < slots + 2; ++slot) {
      take_end_and_free(t.args.grads[*slot], bytes, &t.outputs[*slot]);
      device_free((void *)t.args.weights[*slot]);
    }
    trial_check(&t);
    trial_close(&t);
  }
  problem_free(&p);
}

/* The problem's tokens come last. On a GPU the others go to the first expert, all in one tile. That
 * would take the CPU minutes, so there they go to none. */
static void run_after_many_tokens(const problem *p, int64_t tokens, tilemlp_path path) {
  const int64_t row_bytes = 2 * p->layer->hidden, routing_bytes = 4 * tokens * p->layer->top_k;
  scenario s = usual_scenario(p, device_is_gpu() ? TILEMLP_TILE_COUNT : TILEMLP_TILE_ROWS,
                              device_is_gpu() ? 1 : 4096);
  s.options.tokens = tokens;
  s.options.path = path;
  trial t = trial_open(p, s);
  char *inputs[] = {ending_in(p->inputs[SLOT_X], &t.inputs[SLOT_X], tokens * row_bytes),
                    ending_in(p->inputs[SLOT_Y], &t.inputs[SLOT_Y], tokens * row_bytes),
                    ending_in(p->routing.indices, &t.routing.indices, routing_bytes),
                    ending_in(p->routing.weights, &t.routing.weights, routing_bytes)};
  if (!device_is_gpu()) device_fill(inputs[2], 0xff, routing_bytes - t.routing.indices.bytes);
  t.args.x = inputs[0];
  t.args.dy = inputs[1];
  t.args.routing_indices = (int32_t *)inputs[2];
  t.args.routing_weights = (float *)inputs[3];
  t.args.routing_grad = device_allocate_zeros(routing_bytes);
  t.args.y = device_allocate_zeros(tokens * row_bytes);
  t.args.dx = device_allocate_zeros(tokens * row_bytes);
  trial_forward(&t);
  trial_backward(&t);
  take_end_and_free(t.args.y, tokens * row_bytes, &t.outputs[SLOT_Y]);
  take_end_and_free(t.args.dx, tokens * row_bytes, &t.outputs[SLOT_X]);
  take_end_and_free(t.args.routing_grad, routing_bytes, &t.routing.grad);

  buffer_free(&t.workspace); /* too large to read back */
  trial_check(&t);
  trial_close(&t);
  for (int i = 0; i < 4; ++i) device_free(inputs[i]);
}

static void routed_rows_past_2_to_31(void **state) {
  (void)state;
  need_tensors(device_is_gpu() ? 4 : 0);
  const variant *layer = tested_layer();
  problem p = problem_draw(layer, 100, 8, 62);
  problem_solve(&p);
  FOR_EACH_PATH(path) {
    run_after_many_tokens(&p, limit / layer->hidden / layer->top_k + p.tokens / 2, path);
  }
  problem_free(&p);
}

int test_huge_experts(void) {
  const struct CMUnitTest tests[] = {TEST(weights_past_2_to_31), TEST(routed_rows_past_2_to_31)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
