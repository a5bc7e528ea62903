/* Usage: PROGRAM [SUITE[/PREFIX]...], from the repository's root. */
#include "support/bundle.h"
#include "support/report.h"
#include "support/suites.h"
#include "support/variant.h"

#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const struct {
  const char *name;
  int (*run)(void);
} suites[] = {
    {"cuda", test_cuda}, /* first, to see kernels load */
    {"depths", test_depths},     {"tiles", test_tiles},     {"gradients", test_gradients},
    {"calls", test_calls},       {"keep", test_keep},       {"budgets", test_budgets},
    {"refusals", test_refusals}, {"golden", test_golden},   {"fp8", test_fp8},
    {"extremes", test_extremes}, {"casts", test_casts},     {"huge", test_huge},
    {"batches", test_batches},   {"experts", test_experts}, {"adapters", test_adapters},
};
enum { SUITE_COUNT = sizeof suites / sizeof *suites };

/* A prefix selects the suite's tests whose names start with it. */
static int run_selection(char *name) {
  char *prefix = strchr(name, '/');
  char filter[128];
  snprintf(filter, sizeof filter, "%s*", prefix ? prefix + 1 : "");
  if (prefix) *prefix = '\0';
  for (int i = 0; i < SUITE_COUNT; ++i) {
    if (strcmp(name, suites[i].name) != 0) continue;
    cmocka_set_test_filter(filter);
    return suites[i].run();
  }
  give_up("there is no suite named %s", name);
}

int main(int argc, char **argv) {
  setvbuf(stdout, NULL, _IOLBF, 0);
#ifdef M_MMAP_THRESHOLD
  /* Reuse large buffers: faulting fresh pages in would take a third of the time. */
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
#endif
  const variant *layer = find_variant(bundle_name());
  if (layer && layer->huge) return test_huge_experts() ? EXIT_FAILURE : EXIT_SUCCESS;
  int failures = 0;
  for (int i = 1; i < argc; ++i) failures += run_selection(argv[i]);
  for (int i = 0; argc == 1 && i < SUITE_COUNT; ++i) failures += suites[i].run();
  return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}
