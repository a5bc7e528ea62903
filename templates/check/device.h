/* Memory and time on the device that the layer runs on. Work goes to the default stream. */
#ifndef TILEMLP_CHECK_DEVICE_H
#define TILEMLP_CHECK_DEVICE_H

#include "check/host.h"

#include <string.h>

/* A byte that, repeated, is NaN in every type. New device memory is full of it, so that a result
 * which depends on memory that the layer never wrote cannot pass. */
enum { POISON = 0xff };

#ifdef TILEMLP_CUDA
#include <cuda_runtime_api.h>

static void require_cuda(cudaError_t error) {
  if (error != cudaSuccess) fail("CUDA", cudaGetErrorString(error));
}

static void *device_allocate(int64_t bytes) {
  void *memory = NULL;
  const cudaError_t error = cudaMalloc(&memory, (size_t)bytes + 1);
  if (error != cudaSuccess) fail_to_allocate(bytes, cudaGetErrorString(error));
  require_cuda(cudaMemset(memory, POISON, (size_t)bytes));
  return memory;
}

static void device_free(void *memory) { require_cuda(cudaFree(memory)); }

/* Host memory that copies quickly. */
static void *transfer_allocate(int64_t bytes) {
  void *memory = NULL;
  require_cuda(cudaMallocHost(&memory, (size_t)bytes));
  return memory;
}

static void transfer_free(void *memory) { require_cuda(cudaFreeHost(memory)); }

static void device_copy(void *to, const void *from, int64_t bytes) {
  require_cuda(cudaMemcpy(to, from, (size_t)bytes, cudaMemcpyDefault));
}

static double device_seconds(void (*work)(const void *), const void *job) {
  cudaEvent_t start = NULL;
  cudaEvent_t stop = NULL;
  float milliseconds = 0;
  require_cuda(cudaEventCreate(&start));
  require_cuda(cudaEventCreate(&stop));
  require_cuda(cudaEventRecord(start, NULL));
  work(job);
  require_cuda(cudaEventRecord(stop, NULL));
  require_cuda(cudaEventSynchronize(stop));
  require_cuda(cudaEventElapsedTime(&milliseconds, start, stop));
  require_cuda(cudaEventDestroy(start));
  require_cuda(cudaEventDestroy(stop));
  return milliseconds / 1e3;
}
#else
#include <time.h>

static void *transfer_allocate(int64_t bytes) {
  void *memory = aligned_alloc(256, ((size_t)bytes + 256) / 256 * 256);
  if (!memory) fail_to_allocate(bytes, "out of host memory");
  return memory;
}

static void transfer_free(void *memory) { free(memory); }

static void *device_allocate(int64_t bytes) {
  return memset(transfer_allocate(bytes), POISON, (size_t)bytes);
}

static void device_free(void *memory) { transfer_free(memory); }

static void device_copy(void *to, const void *from, int64_t bytes) {
  memcpy(to, from, (size_t)bytes);
}

static double device_seconds(void (*work)(const void *), const void *job) {
  struct timespec start;
  struct timespec stop;
  (void)timespec_get(&start, TIME_UTC);
  work(job);
  (void)timespec_get(&stop, TIME_UTC);
  return (double)(stop.tv_sec - start.tv_sec) + ((double)(stop.tv_nsec - start.tv_nsec) / 1e9);
}
#endif

#endif
