/* What fsdp's bookkeeping costs the host in a step, at 400 and at 4,000 parameters. The tensors are
 * tiny, there are no tokens, and the other rank is an echo. `make bench-ranks-host` runs it, and it
 * fails if ten times the parameters take more than 12 times as long. */
#define _POSIX_C_SOURCE 200809L

#include "tiny_ranks.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { FEW = 400, MANY = 4000, ELEMENTS = 16, ROUNDS = 101, MOST_RATIO = 12 };

typedef struct setting {
  const char *name;
  int group_size; /* parameters */
  bool holds;     /* weights stay gathered, and reductions are deferred */
} setting;

static void require(tilemlp_status status) {
  if (status.code == TILEMLP_OK) return;
  (void)fprintf(stderr, "host: %s\n", status.message);
  exit(EXIT_FAILURE);
}

static tilemlp_status echo(void *state, const tilemlp_collective *job) {
  (void)state;
  if (job->kind == TILEMLP_ALL_GATHER) {
    memcpy((char *)job->receive + job->count, job->send, (size_t)job->count);
  }
  return (tilemlp_status){.code = TILEMLP_OK};
}

static tilemlp_ranks *make_model(const setting *how, int parameters) {
  static const float values[MANY][ELEMENTS];
  tilemlp_ranks_config config = tiny_ranks_config((tilemlp_communicator){.ranks = 2, .run = echo});
  config.keep_gathered = config.defer_reduction = how->holds;
  tilemlp_ranks *ranks = NULL;
  require(tilemlp_ranks_create(&config, &ranks));
  for (int i = 0; i < parameters; i++) {
    tilemlp_parameter_options options = TILEMLP_INIT(tilemlp_parameter_options);
    options.values = values[i];
    options.shape = (tilemlp_shape){1, ELEMENTS};
    options.dtype = TILEMLP_FP32;
    options.group = 1 + (i / how->group_size);
    int32_t number = 0;
    require(tilemlp_ranks_add_parameter(ranks, &options, &number));
  }
  return ranks;
}

static double thread_seconds(void) {
  struct timespec now;
  (void)clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return (double)now.tv_sec + ((double)now.tv_nsec / 1e9);
}

/* Two micro-batches, each of which uses every parameter in forward and in backward. */
static double time_step(tilemlp_ranks *ranks, int parameters) {
  const double start = thread_seconds();
  for (int micro = 0; micro < 2; micro++) {
    tilemlp_batch_options options = TILEMLP_INIT(tilemlp_batch_options);
    options.accumulate = micro == 0;
    tilemlp_batch *batch = NULL;
    require(tilemlp_ranks_agree(ranks, &options, &batch));
    for (int i = 0; i < 2 * parameters; i++) {
      const tilemlp_pass pass = i < parameters ? TILEMLP_FORWARD : TILEMLP_BACKWARD;
      const int32_t number = i < parameters ? i : (2 * parameters) - 1 - i;
      const void *weights = NULL;
      void *grad = NULL;
      tilemlp_acquire(batch, number, pass, &weights, &grad);
      tilemlp_release(batch, number, pass);
    }
    require(tilemlp_ranks_finish(batch));
  }
  return thread_seconds() - start;
}

static int ascending(const void *left, const void *right) {
  const double a = *(const double *)left, b = *(const double *)right;
  return (a > b) - (a < b);
}

static double median(double *seconds) {
  qsort(seconds, ROUNDS, sizeof *seconds, ascending);
  return seconds[ROUNDS / 2];
}

int main(void) {
  static const setting settings[] = {{"a group each", 1, false},
                                     {"groups of 4", 4, false},
                                     {"one group", MANY, false},
                                     {"a group each, kept and deferred", 1, true}};
  printf("fsdp on the host: ms a step of two micro-batches, medians of %d\n", ROUNDS);
  printf("%-34s %8d %8d    ratio\n", "parameters", FEW, MANY);
  bool linear = true;
  for (const setting *how = settings; how < settings + (sizeof settings / sizeof *how); how++) {
    tilemlp_ranks *small = make_model(how, FEW), *large = make_model(how, MANY);
    double few[ROUNDS], many[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
      few[round] = time_step(small, FEW);
      many[round] = time_step(large, MANY);
    }
    const double ratio = median(many) / median(few);
    printf("%-34s %8.2f %8.2f %8.1f\n", how->name, median(few) * 1e3, median(many) * 1e3, ratio);
    linear &= ratio <= MOST_RATIO;
    tilemlp_ranks_destroy(small);
    tilemlp_ranks_destroy(large);
  }
  return linear ? EXIT_SUCCESS : EXIT_FAILURE;
}
