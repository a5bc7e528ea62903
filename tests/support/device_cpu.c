#define _POSIX_C_SOURCE 200809L

#include "support/device.h"

#include "support/numbers.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool device_is_gpu(void) { return false; }

bool device_is_hopper(void) { return false; }

/* The number after `key` at the start of a line, or `otherwise`. */
static int64_t read_number(const char *path, const char *key, int64_t otherwise) {
  FILE *file = fopen(path, "r");
  if (!file) return otherwise;
  int64_t value = 0;
  for (char line[256]; !value && fgets(line, sizeof line, file);) {
    if (strncmp(line, key, strlen(key)) == 0) value = strtoll(line + strlen(key), NULL, 10);
  }
  fclose(file);
  return value ? value : otherwise;
}

int64_t device_free_bytes(void) {
  const int64_t machine = read_number("/proc/meminfo", "MemAvailable:", 0) * 1024;
  const int64_t container = read_number("/sys/fs/cgroup/memory.max", "", machine);
  return container < machine ? container : machine;
}

void *device_stream(void) { return NULL; }

void *device_allocate(int64_t bytes) {
  void *data = NULL;
  if (posix_memalign(&data, 256, (size_t)bytes) != 0) abort();
  return data;
}

void *device_allocate_zeros(int64_t bytes) { return allocate(bytes, 1); }

void device_free(void *data) { free(data); }

void device_fill(void *data, int byte, int64_t bytes) { memset(data, byte, (size_t)bytes); }

void device_upload(void *to, const void *from, int64_t bytes) { memcpy(to, from, (size_t)bytes); }

void device_download(void *to, const void *from, int64_t bytes) { memcpy(to, from, (size_t)bytes); }

/* The CPU has no graphs, and the tests that need them are skipped. */
void device_begin_capture(void) { abort(); }

void *device_end_capture(void) { abort(); }

void device_replay(void *graph) {
  (void)graph;
  abort();
}

void device_free_graph(void *graph) {
  (void)graph;
  abort();
}
