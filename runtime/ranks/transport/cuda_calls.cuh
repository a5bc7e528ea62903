/* What the ranks' CUDA files share: errors, and kernels that stride over their work. */
#ifndef TILEMLP_RANKS_CUDA_CALLS_CUH
#define TILEMLP_RANKS_CUDA_CALLS_CUH

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>

namespace {

constexpr int kThreads = 256;
constexpr int64_t kMaxBlocks = 4096;

inline const char *why_failed(cudaError_t error) {
  if (error == cudaSuccess) return nullptr;
  (void)cudaGetLastError(); /* or the next launch would take the blame */
  return cudaGetErrorString(error);
}

inline cudaStream_t as_stream(void *stream) { return static_cast<cudaStream_t>(stream); }

__device__ inline int64_t thread_index() {
  return (static_cast<int64_t>(blockIdx.x) * kThreads) + threadIdx.x;
}

__device__ inline int64_t thread_count() { return static_cast<int64_t>(gridDim.x) * kThreads; }

template <class Job> const char *launch(void (*kernel)(Job), Job job, int64_t items, void *stream) {
  const int64_t blocks = std::min((items / kThreads) + 1, kMaxBlocks);
  void *arguments[] = {&job};
  return why_failed(cudaLaunchKernel(kernel, dim3(static_cast<unsigned>(blocks)), dim3(kThreads),
                                     arguments, 0, as_stream(stream)));
}

/* CUDA loads a kernel at its first launch, and that waits for running kernels, a stuck collective
 * included. So each is loaded before the first collective. */
template <class Job> const char *load(void (*kernel)(Job)) {
  cudaFuncAttributes attributes;
  return why_failed(cudaFuncGetAttributes(&attributes, kernel));
}

} // namespace

#endif
