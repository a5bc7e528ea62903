/* The CPU has no streams, so there is nothing to order. */
#include "cpu/environment.h"
#include "ranks/transport/device.h"
#include "ranks/transport/floats.h"

#include <stdlib.h>
#include <string.h>

static const char *open_device(void) { return NULL; }

static void *allocate_pinned(int64_t bytes) {
  return aligned_alloc(256, ((size_t)bytes + 255) / 256 * 256);
}

static void *allocate(void *unused, int64_t bytes) {
  (void)unused;
  return allocate_pinned(bytes);
}

static void free_memory(void *unused, void *memory) {
  (void)unused;
  free(memory);
}

static const char *create_stream(void **stream) {
  *stream = NULL;
  return NULL;
}

static void destroy(void *handle) { (void)handle; }

static const char *query(void *stream, bool *idle) {
  (void)stream;
  *idle = true;
  return NULL;
}

static const char *record(void **event, void *stream) {
  (void)event, (void)stream;
  return NULL;
}

static const char *wait_for(void *stream, void *event) {
  (void)stream, (void)event;
  return NULL;
}

static const char *copy(void *to, const void *from, int64_t bytes, void *stream) {
  (void)stream;
  memcpy(to, from, (size_t)bytes);
  return NULL;
}

static const char *fill(void *to, int byte, int64_t bytes, void *stream) {
  (void)stream;
  memset(to, byte, (size_t)bytes);
  return NULL;
}

static void convert_with_carry(const tilemlp_conversion *job) {
  const tilemlp_dtype dtype = job->to_dtype;
  for (int64_t i = 0; i < job->count; i++) {
    float sum = tilemlp_load_float(job->from, job->from_dtype, i);
    if (job->add)
      sum += tilemlp_with_carry(tilemlp_load_float(job->to, dtype, i), job->carry[i], dtype);
    tilemlp_store_float(job->to, dtype, i, sum);
    job->carry[i] = tilemlp_carry_of(sum, tilemlp_load_float(job->to, dtype, i), dtype);
  }
}

static const char *convert(const tilemlp_conversion *job, void *stream) {
  (void)stream;
  const fenv_t callers = enter_default_environment();
  if (job->carry) {
    convert_with_carry(job);
  } else {
    tilemlp_convert_floats(job->to, job->to_dtype, job->from, job->from_dtype, job->count,
                           job->add);
  }
  leave_default_environment(&callers);
  return NULL;
}

const tilemlp_device_operations *tilemlp_ranks_device(void) {
  static const tilemlp_device_operations operations = {.target = "cpu",
                                                       .open = open_device,
                                                       .allocate = allocate,
                                                       .free = free_memory,
                                                       .allocate_pinned = allocate_pinned,
                                                       .free_pinned = free,
                                                       .create_stream = create_stream,
                                                       .destroy_stream = destroy,
                                                       .query = query,
                                                       .record = record,
                                                       .wait = wait_for,
                                                       .destroy_event = destroy,
                                                       .copy = copy,
                                                       .fill = fill,
                                                       .convert = convert};
  return &operations;
}
