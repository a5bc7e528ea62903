#include "delay.h"

#include <cstdint>

namespace {

/* So much that no product's block, and no second one of these, fits on the same multiprocessor. */
constexpr int kSharedBytes = 128 * 1024;

__device__ uint64_t nanoseconds() {
  uint64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__global__ void occupy(uint64_t duration) {
  const uint64_t start = nanoseconds();
  while (nanoseconds() - start < duration) __nanosleep(200);
}

} // namespace

const char *delay_stream(void *stream, double seconds, int multiprocessors) {
  static const cudaError_t allowed =
      cudaFuncSetAttribute(occupy, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
  if (allowed != cudaSuccess) return cudaGetErrorString(allowed);
  occupy<<<multiprocessors, 32, kSharedBytes, static_cast<cudaStream_t>(stream)>>>(
      static_cast<uint64_t>(seconds * 1e9));
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}
