/* Threads for the pointwise loops.
 *
 * They alternate with OpenBLAS's threads on the same cores, and often share those with other
 * ranks, so unlike OpenMP's they never spin, and nobody waits for one to wake: the caller takes
 * chunks too, and does them all if no helper turns up. */
#ifndef TILEMLP_CPU_POOL_H
#define TILEMLP_CPU_POOL_H

#include "cpu/environment.h"
#include "cpu/simd.h"

#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

enum {
  MAX_HELPERS = 31,          /* more than it takes to saturate memory */
  CHUNK_ELEMENTS = 1 << 15,  /* hides the cost of the lock */
  SHARED_ELEMENTS = 1 << 17, /* less work than this is over before a helper wakes */
};

/* Items are independent, so a result does not depend on which thread took which. */
typedef void pool_task(const void *job, int64_t begin, int64_t end);

typedef struct thread_pool {
  pid_t owner; /* a forked child inherits the pool, but not its threads */
  int helpers;
  pthread_t threads[MAX_HELPERS];

  pthread_mutex_t lock; /* guards everything below */
  pthread_cond_t posted, finished;
  pool_task *task;
  const void *job;
  int64_t next, items, chunk;
  int running;
  bool closing;
} thread_pool;

/* Called, and returns, with the lock held. */
static void pool_take_chunks(thread_pool *pool) {
  while (pool->next < pool->items) {
    const int64_t begin = pool->next;
    const int64_t end = least(begin + pool->chunk, pool->items);
    pool->next = end;
    pool->running++;
    pthread_mutex_unlock(&pool->lock);
    pool->task(pool->job, begin, end); /* neither changes while a chunk is running */
    pthread_mutex_lock(&pool->lock);
    pool->running--;
  }
}

static void *pool_help(void *argument) {
  thread_pool *pool = argument;
  enter_default_environment(); /* a thread starts with its creator's */
  pthread_mutex_lock(&pool->lock);
  while (!pool->closing) {
    if (pool->next < pool->items) {
      pool_take_chunks(pool);
      if (pool->running == 0) pthread_cond_signal(&pool->finished);
    } else {
      pthread_cond_wait(&pool->posted, &pool->lock);
    }
  }
  pthread_mutex_unlock(&pool->lock);
  return NULL;
}

static void pool_share(thread_pool *pool, pool_task *task, const void *job, int64_t items,
                       int64_t item_elements) {
  pthread_mutex_lock(&pool->lock);
  pool->task = task;
  pool->job = job;
  pool->next = 0;
  pool->items = items;
  pool->chunk = (CHUNK_ELEMENTS + item_elements - 1) / item_elements;
  pthread_cond_broadcast(&pool->posted);
  pool_take_chunks(pool);
  while (pool->running > 0) pthread_cond_wait(&pool->finished, &pool->lock);
  pthread_mutex_unlock(&pool->lock);
}

/* Runs `task` over `items` items of about `item_elements` elements each. */
static void pool_run(thread_pool *pool, pool_task *task, const void *job, int64_t items,
                     int64_t item_elements) {
  const fenv_t callers = enter_default_environment();
  if (pool->helpers == 0 || items * item_elements < SHARED_ELEMENTS || pool->owner != getpid()) {
    task(job, 0, items);
  } else {
    pool_share(pool, task, job, items, item_elements);
  }
  leave_default_environment(&callers);
}

/* `threads` counts the caller. If the system grants fewer, the pool makes do. */
static thread_pool *pool_create(int threads) {
  thread_pool *pool = calloc(1, sizeof *pool);
  if (!pool) return NULL;
  pool->owner = getpid();
  pthread_mutex_init(&pool->lock, NULL);
  pthread_cond_init(&pool->posted, NULL);
  pthread_cond_init(&pool->finished, NULL);
  while (pool->helpers < least(threads - 1, MAX_HELPERS) &&
         pthread_create(&pool->threads[pool->helpers], NULL, pool_help, pool) == 0) {
    pool->helpers++;
  }
  return pool;
}

static void pool_destroy(thread_pool *pool) {
  if (pool && pool->owner == getpid()) {
    pthread_mutex_lock(&pool->lock);
    pool->closing = true;
    pthread_cond_broadcast(&pool->posted);
    pthread_mutex_unlock(&pool->lock);
    for (int i = 0; i < pool->helpers; i++) pthread_join(pool->threads[i], NULL);
    pthread_cond_destroy(&pool->finished);
    pthread_cond_destroy(&pool->posted);
    pthread_mutex_destroy(&pool->lock);
  }
  free(pool);
}

#endif
