/* The CPU has no streams, so there is nothing to order. */
#include "codes.h"
#include "device.h"

#include <stdlib.h>
#include <string.h>

static const char *open_device(void) {
  return NULL;
}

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

static void destroy(void *handle) {
  (void)handle;
}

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

static const char *convert(const tilemlp_conversion *job, void *stream) {
  (void)stream;
  tilemlp_convert_floats(job->to, job->to_dtype, job->from, job->from_dtype, job->count, job->add);
  return NULL;
}

static const char *measure(const tilemlp_coding *job, void *stream) {
  (void)stream;
  for (int64_t item = 0, items = tilemlp_shard_items(job); item < items; item++) {
    *job->maxima = tilemlp_measure_item(job, item, *job->maxima);
  }
  return NULL;
}

static const char *quantize(const tilemlp_coding *job, void *stream) {
  (void)stream;
  const float scale = tilemlp_tensor_scale(job);
  for (int64_t item = 0, items = tilemlp_shard_items(job); item < items; item++) {
    tilemlp_quantize_item(job, item, scale);
  }
  return NULL;
}

static const char *widen(const tilemlp_coding *job, void *stream) {
  (void)stream;
  for (int64_t item = 0, items = tilemlp_whole_items(job); item < items; item++) {
    tilemlp_widen_item(job, item);
  }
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
                                                       .convert = convert,
                                                       .measure = measure,
                                                       .quantize = quantize,
                                                       .widen = widen};
  return &operations;
}
