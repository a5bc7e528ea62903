/* What the self-check needs of the host: a way to give up, memory and threads. */
#ifndef TILEMLP_CHECK_HOST_H
#define TILEMLP_CHECK_HOST_H

#include <inttypes.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { MAX_THREADS = 32 };

static _Noreturn void fail(const char *what, const char *why) {
  (void)fprintf(stderr, "check: %s: %s\n", what, why);
  exit(EXIT_FAILURE);
}

static _Noreturn void fail_to_allocate(int64_t bytes, const char *why) {
  char what[64];
  (void)snprintf(what, sizeof what, "cannot allocate %" PRId64 " bytes", bytes);
  fail(what, why);
}

static int64_t clamp(int64_t value, int64_t low, int64_t high) {
  const int64_t raised = value < low ? low : value;
  return raised > high ? high : raised;
}

static void *allocate_zeros(int64_t count, size_t size) {
  void *memory = calloc((size_t)count + 1, size);
  if (!memory) fail_to_allocate(count * (int64_t)size, "out of host memory");
  return memory;
}

static int thread_count(void) { return (int)clamp(sysconf(_SC_NPROCESSORS_ONLN), 1, MAX_THREADS); }

/* One thread's part of a loop. */
typedef struct share {
  void (*work)(const struct share *);
  void *job;
  int64_t begin, end;
  pthread_mutex_t *lock; /* for adding a partial result to the job's */
} share;

static void *run_share(void *argument) {
  const share *part = argument;
  part->work(part);
  return NULL;
}

static void in_parallel(void (*work)(const share *), void *job, int64_t count) {
  const int parts = (int)clamp(count, 1, thread_count());
  pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  pthread_t threads[MAX_THREADS];
  share shares[MAX_THREADS];
  for (int i = 0; i < parts; i++) {
    shares[i] = (share){work, job, count * i / parts, count * (i + 1) / parts, &lock};
    if (pthread_create(&threads[i], NULL, run_share, &shares[i]) != 0) {
      fail("cannot start a thread", "out of resources");
    }
  }
  for (int i = 0; i < parts; i++) pthread_join(threads[i], NULL);
}

#endif
