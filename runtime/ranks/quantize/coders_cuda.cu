/* The coders as kernels. */
#include "ranks/quantize/codes.h"
#include "ranks/transport/cuda_calls.cuh"

namespace {

struct Work {
  tilemlp_coding job;
  int64_t items;
};

__global__ void __launch_bounds__(kThreads) measure_kernel(Work work) {
  uint32_t largest = 0;
  for (int64_t item = thread_index(); item < work.items; item += thread_count()) {
    largest = tilemlp_measure_item(&work.job, item, largest);
  }
  for (int distance = warpSize / 2; distance > 0; distance /= 2) {
    largest = max(largest, __shfl_xor_sync(~0U, largest, distance));
  }
  if (threadIdx.x % warpSize == 0) atomicMax(work.job.maxima, largest);
}

__global__ void __launch_bounds__(kThreads) quantize_kernel(Work work) {
  const float scale = tilemlp_tensor_scale(&work.job);
  for (int64_t item = thread_index(); item < work.items; item += thread_count()) {
    tilemlp_quantize_item(&work.job, item, scale);
  }
}

__global__ void __launch_bounds__(kThreads) widen_kernel(Work work) {
  for (int64_t item = thread_index(); item < work.items; item += thread_count()) {
    tilemlp_widen_item(&work.job, item);
  }
}

const char *launch_coder(void (*kernel)(Work), Work work, void *stream) {
  return launch(kernel, work, work.items, stream);
}

} // namespace

const char *tilemlp_load_coders() {
  for (const auto kernel : {measure_kernel, quantize_kernel, widen_kernel}) {
    const char *failure = load(kernel);
    if (failure) return failure;
  }
  return nullptr;
}

const char *tilemlp_measure_shard(const tilemlp_coding *job, void *stream) {
  return launch_coder(measure_kernel, {*job, tilemlp_shard_items(job)}, stream);
}

const char *tilemlp_quantize_shard(const tilemlp_coding *job, void *stream) {
  return launch_coder(quantize_kernel, {*job, tilemlp_shard_items(job)}, stream);
}

const char *tilemlp_widen_messages(const tilemlp_coding *job, void *stream) {
  return launch_coder(widen_kernel, {*job, tilemlp_whole_items(job)}, stream);
}
