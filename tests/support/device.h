/* The memory that a bundle computes in: device_cpu.c or device_cuda.c. */
#ifndef TESTS_DEVICE_H
#define TESTS_DEVICE_H

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

/* Sanitizers also catch stray reads, but only if each buffer is exactly one allocation. */
static inline bool under_sanitizer(void) { return getenv("TEST_SANITIZED") != NULL; }

bool device_is_gpu(void);
bool device_is_hopper(void);
int64_t device_free_bytes(void);
void *device_stream(void);

/* Aligned to 256 bytes. */
void *device_allocate(int64_t bytes);

/* Zeroed. On the CPU its pages cost nothing until they are written. */
void *device_allocate_zeros(int64_t bytes);

void device_free(void *data);

/* These are ordered with the work on device_stream(), and a download waits for it. */
void device_fill(void *data, int byte, int64_t bytes);
void device_upload(void *to, const void *from, int64_t bytes);
void device_download(void *to, const void *from, int64_t bytes);

/* Records the work between them as a CUDA graph. Ending returns NULL if the capture broke. */
void device_begin_capture(void);
void *device_end_capture(void);
void device_replay(void *graph);
void device_free_graph(void *graph);

#endif
