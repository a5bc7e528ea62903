/* Offsets past 2^31 elements, and other things that only huge calls reach.
 *
 * A small problem's rows are spread over three windows of a huge x and dy: at the start, across
 * element 2^31, and at the end. The other rows are zero and add nothing to a gradient, so the small
 * problem's reference holds. */
#include "support/device.h"
#include "support/numbers.h"
#include "support/report.h"
#include "support/suites.h"
#include "support/trial.h"

#include <inttypes.h>
#include <stdlib.h>

enum { WINDOWS = 3, WINDOW_ROWS = 70, SMALL_ROWS = WINDOWS * WINDOW_ROWS, ROWS_BEYOND = 1001 };

typedef struct windows {
  int64_t tokens, row_bytes;
  int64_t first_row[WINDOWS];
} windows;

static char *spread(const windows *w, const char *small) {
  const int64_t bytes = WINDOW_ROWS * w->row_bytes;
  char *huge = device_allocate_zeros(w->tokens * w->row_bytes);
  for (int i = 0; i < WINDOWS; ++i) {
    device_upload(huge + w->first_row[i] * w->row_bytes, small + i * bytes, bytes);
  }
  return huge;
}

/* Copies the windows into the small trial's output, and poisons them for the next result. */
static void gather(const windows *w, char *huge, const buffer *small) {
  const int64_t bytes = WINDOW_ROWS * w->row_bytes;
  void *rows = allocate(bytes, 1);
  for (int i = 0; i < WINDOWS; ++i) {
    char *window = huge + w->first_row[i] * w->row_bytes;
    device_download(rows, window, bytes);
    device_upload(small->data + i * bytes, rows, bytes);
    device_fill(window, POISON, bytes);
  }
  free(rows);
}

static void run_huge(const problem *p, const windows *w, tilemlp_tile_policy tile,
                     tilemlp_path path) {
  scenario s = usual_scenario(p, tile.kind, tile.value);
  s.options.tokens = w->tokens;
  s.options.path = path;
  trial t = trial_open(p, s);
  if (tile.kind == TILEMLP_TILE_COUNT) {
    assert_true(t.info.rows * t.info.block > INT32_MAX);
    assert_true(t.info.forward_rows * p->intermediate > INT32_MAX);
  }
  char *x = spread(w, p->inputs[SLOT_X]), *dy = spread(w, p->inputs[SLOT_Y]);
  char *out = device_allocate_zeros(w->tokens * w->row_bytes);
  t.args.x = x;
  t.args.dy = dy;
  t.args.y = t.args.dx = out;
  require_ok(tilemlp_forward(t.plan, &t.args));
  gather(w, out, &t.outputs[SLOT_Y]);
  require_ok(tilemlp_backward(t.plan, &t.args));
  gather(w, out, &t.outputs[SLOT_X]);

  buffer_free(&t.workspace); /* too large to read back */
  trial_check(&t);
  trial_close(&t);
  device_free(x);
  device_free(dy);
  device_free(out);
}

/* `buffers` is how many of 2^31 elements come to be in memory. */
static void run_past_2_to_31(int64_t row_elements, tilemlp_tile_policy tile, int64_t buffers) {
  const variant *layer = tested_layer();
  const int64_t size = element_bytes(layer->dtype), limit = INT64_C(1) << 31;
  const int64_t needed = buffers * limit * size + (INT64_C(1) << 30);
  if (device_free_bytes() < needed) skip_because("needs %" PRId64 " GiB of memory", needed >> 30);

  const int64_t crossing = limit / row_elements, tokens = crossing + ROWS_BEYOND;
  const windows w = {
      tokens, layer->hidden * size, {0, crossing - WINDOW_ROWS / 2, tokens - WINDOW_ROWS}};
  problem p = solved_problem(SMALL_ROWS, 13);
  FOR_EACH_PATH(path) { run_huge(&p, &w, tile, path); }
  problem_free(&p);
}

static void tokens_times_hidden_past_2_to_31(void **state) {
  (void)state;
  const variant *layer = tested_layer();
  if (layer->intermediate > 16 || layer->experts)
    skip_because("2^31 elements of x are left to wide_hidden_bf16");
  run_past_2_to_31(layer->hidden, (tilemlp_tile_policy){TILEMLP_TILE_AUTO, 0},
                   device_is_gpu() ? 3 : 1);
}

static void rows_times_intermediate_past_2_to_31(void **state) {
  (void)state;
  const variant *layer = tested_layer();
  if (layer->hidden > 16 || layer->experts)
    skip_because("2^31 elements of a tile are left to wide_units_bf16");
  run_past_2_to_31(layer->intermediate, (tilemlp_tile_policy){TILEMLP_TILE_COUNT, 1}, 2);
}

/* The library path's staging then holds a wave of fp32 results for each of two streams. */
static void tiles_large_enough_for_two_lanes(void **state) {
  (void)state;
  const variant *layer = tested_layer();
  if (!device_is_gpu() || layer->fp8 || layer->experts || has_adapters(layer)) {
    skip_because("lanes are for cuBLAS, and are left to the plain dense layers");
  }
  const int64_t rows = (INT64_C(1) << 27) / layer->intermediate, tokens = 2 * rows + ROWS_BEYOND;
  const int64_t row_bytes = layer->hidden * element_bytes(layer->dtype);
  if (rows * row_bytes > 1 << 28) skip_because("x would be too large");
  const windows w = {tokens, row_bytes, {0, rows - WINDOW_ROWS / 2, tokens - WINDOW_ROWS}};
  problem p = solved_problem(SMALL_ROWS, 17);
  run_huge(&p, &w, (tilemlp_tile_policy){TILEMLP_TILE_ROWS, rows}, TILEMLP_PATH_LIBRARY);
  problem_free(&p);
}

int test_huge(void) {
  const struct CMUnitTest tests[] = {
      TEST(tokens_times_hidden_past_2_to_31),
      TEST(rows_times_intermediate_past_2_to_31),
      TEST(tiles_large_enough_for_two_lanes),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
