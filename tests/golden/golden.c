/* Against PyTorch: its float64 autograd, and the error of its untiled layer in the spec's type.
 *
 * A fixture holds no tensors. Inputs are drawn again from its seed, and each float64 result is
 * stored as a few sums of all its elements under random signs. Our reference must give the same
 * sums, and from then on stands for PyTorch's result. make_fixtures.py describes the format. */
#include "support/bundle.h"
#include "support/compare.h"
#include "support/numbers.h"
#include "support/report.h"
#include "support/routing.h"
#include "support/suites.h"
#include "support/trial.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SKETCHES = 4, SKETCH_SEED = 99 };

/* The slots' results, and the gradient of the routing weights. */
enum { ROUTING = SLOTS, RESULTS };

typedef struct result {
  const char *name;
  const double *values;
  int64_t count; /* 0 where the layer has no such result */
} result;

static result result_of(const problem *p, int slot) {
  if (slot != ROUTING) return (result){result_name(slot), p->expected[slot], slot_count(p, slot)};
  return (result){"routing_grad", p->routing.grad, p->layer->experts ? loop_rows(p) : 0};
}

static double error_of(const trial *t, int slot) {
  return slot == ROUTING ? t->routing.error : t->errors[slot];
}

typedef struct fixture {
  problem problem;
  double torch_error[RESULTS];
  double sketch[RESULTS][SKETCHES];
} fixture;

static FILE *open_fixture(const char *extension) {
  const char *folder = getenv("TEST_FIXTURES");
  char path[1024];
  snprintf(path, sizeof path, "%s/%s.%s", folder ? folder : "tests/golden/fixtures", bundle_name(),
           extension);
  FILE *file = fopen(path, "rb");
  if (!file) give_up("cannot read %s", path);
  return file;
}

/* The next line must be `key` and `count` numbers. */
static void read_line(FILE *file, const char *key, double *numbers, int count) {
  char line[512];
  const size_t length = strlen(key);
  if (!fgets(line, sizeof line, file) || strncmp(line, key, length) != 0 || line[length] != ' ') {
    give_up("the fixture lacks %s: `make fixtures` remakes it", key);
  }
  char *rest = line + length;
  for (int i = 0; i < count; ++i) numbers[i] = strtod(rest, &rest);
}

static void read_inputs(problem *p) {
  FILE *file = open_fixture("bin");
  for (int slot = 0; slot < SLOTS; ++slot) {
    const size_t bytes = (size_t)(slot_count(p, slot) * element_bytes(p->layer->dtype));
    if (fread(p->inputs[slot], 1, bytes, file) != bytes) give_up("the inputs are cut short");
  }
  fclose(file);
}

static int load_fixture(void **state) {
  FILE *file = open_fixture("txt");
  double tokens = 0, seed = 0;
  read_line(file, "tokens", &tokens, 1);
  read_line(file, "seed", &seed, 1);
  fixture *f = allocate(1, sizeof *f);
  f->problem = problem_draw(find_variant(bundle_name()), (int64_t)tokens, 0, (uint64_t)seed);
  if (seed == 0) read_inputs(&f->problem);
  problem_solve(&f->problem);
  for (int slot = 0; slot < RESULTS; ++slot) {
    if (result_of(&f->problem, slot).count == 0) continue;
    double numbers[1 + SKETCHES];
    read_line(file, result_of(&f->problem, slot).name, numbers, 1 + SKETCHES);
    f->torch_error[slot] = numbers[0];
    memcpy(f->sketch[slot], numbers + 1, sizeof f->sketch[slot]);
  }
  fclose(file);
  *state = f;
  return 0;
}

static int free_fixture(void **state) {
  fixture *f = *state;
  problem_free(&f->problem);
  free(f);
  return 0;
}

static void the_reference_is_pytorchs_float64_autograd(void **state) {
  const fixture *f = *state;
  for (int slot = 0; slot < RESULTS; ++slot) {
    const double *values = result_of(&f->problem, slot).values;
    const int64_t count = result_of(&f->problem, slot).count;
    const double norm = root_mean_square(values, count) * sqrt((double)count);
    for (int k = 0; k < SKETCHES; ++k) {
      double sum = 0;
      for (int64_t i = 0; i < count; ++i) {
        sum += values[i] * (double)(2 * (int)((random_bits(SKETCH_SEED, i) >> k) & 1) - 1);
      }
      if (fabs(sum - f->sketch[slot][k]) <= 1e-10 * norm) continue;
      complain("%s: sum %d is %.12g, but PyTorch's is %.12g", result_of(&f->problem, slot).name, k,
               sum, f->sketch[slot][k]);
    }
  }
}

static void print_errors(const fixture *f, const trial *t) {
  printf("note: %-7s %2d x %d tiles, error (over PyTorch's):",
         t->info.path == TILEMLP_PATH_FUSED ? "fused" : "library", (int)t->info.tiles,
         (int)t->info.blocks);
  for (int slot = RESULTS - 1; slot >= 0; --slot) {
    if (result_of(&f->problem, slot).count == 0) continue;
    const double error = error_of(t, slot);
    printf(" %s %.2e (%.2f)", result_of(&f->problem, slot).name, error,
           error / f->torch_error[slot]);
  }
  putchar('\n');
}

static void expect_golden(const fixture *f, const trial *t) {
  const bool fp32 = f->problem.layer->dtype == TILEMLP_FP32;
  for (int slot = 0; slot < RESULTS; ++slot) {
    if (result_of(&f->problem, slot).count == 0) continue;
    const double error = error_of(t, slot), theirs = f->torch_error[slot];
    if (error <= (fp32 ? 1e-5 : 1.1 * theirs)) continue;
    complain("%s: error %.3g, which is %.3f times PyTorch's", result_of(&f->problem, slot).name,
             error, error / theirs);
  }
}

static void as_accurate_as_pytorch_at_any_tile_count(void **state) {
  const fixture *f = *state;
  const problem *p = &f->problem;
  if (p->layer->fp8) skip_because("FP8 is held to the model of its recipe, not to PyTorch's error");
  const int64_t counts[] = {1, 3, 32, 4};
  FOR_EACH_PATH(path) {
    for (int i = 0; i < 4; ++i) {
      scenario s = usual_scenario(p, TILEMLP_TILE_COUNT, counts[i]);
      s.options.path = path;
      for (int slot = 0; slot < PARAM_SLOTS; ++slot) want(&s, p, slot, input_dtype(p, slot));
      if (i == 1) s.options.keep = TILEMLP_KEEP_ALL;
      if (i == 3) s.options.block = (p->intermediate / 32 + 1) * 8;
      const trial t = run_trial(p, s);
      if (getenv("TEST_VERBOSE")) print_errors(f, &t);
      expect_golden(f, &t);
    }
  }
}

int test_golden(void) {
  const struct CMUnitTest tests[] = {
      TEST(the_reference_is_pytorchs_float64_autograd),
      TEST(as_accurate_as_pytorch_at_any_tile_count),
  };
  return cmocka_run_group_tests(tests, load_fixture, free_fixture);
}
