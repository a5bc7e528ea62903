/* Streams, events and a few small kernels, on the current CUDA device. */
#include "codes.h"
#include "device.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>

namespace {

const char *why_failed(cudaError_t error) {
  if (error == cudaSuccess) return nullptr;
  (void)cudaGetLastError(); /* or the next launch would take the blame */
  return cudaGetErrorString(error);
}

cudaStream_t as_stream(void *stream) {
  return static_cast<cudaStream_t>(stream);
}

/* This kernel runs beside the products, on the few multiprocessors that they leave, so each thread
 * needs many bytes in flight. */
constexpr int kWidth = 8;
constexpr int kThreads = 256;
constexpr int64_t kMaxBlocks = 4096;

template <class T, int kCount> struct alignas(sizeof(T) * kCount >= 16 ? 16 : sizeof(T)) Pack {
  T values[kCount];
};

template <int kCount, class To, class From>
__device__ void convert_pack(To *to, const From *from, bool add) {
  const auto terms = *reinterpret_cast<const Pack<From, kCount> *>(from);
  Pack<To, kCount> sums = {};
  if (add) sums = *reinterpret_cast<const Pack<To, kCount> *>(to);
#pragma unroll
  for (int i = 0; i < kCount; i++) {
    const auto term = static_cast<float>(terms.values[i]);
    sums.values[i] = static_cast<To>(add ? static_cast<float>(sums.values[i]) + term : term);
  }
  *reinterpret_cast<Pack<To, kCount> *>(to) = sums;
}

__device__ int64_t thread_index() {
  return (static_cast<int64_t>(blockIdx.x) * kThreads) + threadIdx.x;
}

__device__ int64_t thread_count() {
  return static_cast<int64_t>(gridDim.x) * kThreads;
}

template <class To, class From> __global__ void convert_kernel(tilemlp_conversion job) {
  auto *to = static_cast<To *>(job.to);
  const auto *from = static_cast<const From *>(job.from);
  const bool aligned =
      (reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % 16 == 0;
  const int64_t packed = aligned ? job.count / kWidth * kWidth : 0;
  const int64_t thread = thread_index();
  const int64_t threads = thread_count();
  for (int64_t i = thread * kWidth; i < packed; i += threads * kWidth) {
    convert_pack<kWidth>(to + i, from + i, job.add);
  }
  for (int64_t i = packed + thread; i < job.count; i += threads) {
    convert_pack<1>(to + i, from + i, job.add);
  }
}

using Kernel = void (*)(tilemlp_conversion);

template <class Half> Kernel find_kernel_with(tilemlp_dtype to, tilemlp_dtype from) {
  if (to == from) return convert_kernel<Half, Half>;
  if (to == TILEMLP_FP32) return convert_kernel<float, Half>;
  return convert_kernel<Half, float>;
}

Kernel find_kernel(tilemlp_dtype to, tilemlp_dtype from) {
  if (to == TILEMLP_BF16 || from == TILEMLP_BF16) return find_kernel_with<__nv_bfloat16>(to, from);
  if (to == TILEMLP_FP16 || from == TILEMLP_FP16) return find_kernel_with<__half>(to, from);
  return convert_kernel<float, float>;
}

const char *convert(const tilemlp_conversion *job, void *stream) {
  const int64_t blocks = std::min((job->count / (kWidth * kThreads)) + 1, kMaxBlocks);
  tilemlp_conversion argument = *job;
  void *arguments[] = {&argument};
  return why_failed(cudaLaunchKernel(find_kernel(job->to_dtype, job->from_dtype),
                                     dim3(static_cast<unsigned>(blocks)), dim3(kThreads), arguments,
                                     0, as_stream(stream)));
}

__global__ void __launch_bounds__(kThreads) measure_kernel(tilemlp_coding job, int64_t items) {
  uint32_t largest = 0;
  for (int64_t item = thread_index(); item < items; item += thread_count()) {
    largest = tilemlp_measure_item(&job, item, largest);
  }
  for (int distance = warpSize / 2; distance > 0; distance /= 2) {
    largest = max(largest, __shfl_xor_sync(~0U, largest, distance));
  }
  if (threadIdx.x % warpSize == 0) atomicMax(job.maxima, largest);
}

__global__ void __launch_bounds__(kThreads) quantize_kernel(tilemlp_coding job, int64_t items) {
  const float scale = tilemlp_tensor_scale(&job);
  for (int64_t item = thread_index(); item < items; item += thread_count()) {
    tilemlp_quantize_item(&job, item, scale);
  }
}

__global__ void __launch_bounds__(kThreads) widen_kernel(tilemlp_coding job, int64_t items) {
  for (int64_t item = thread_index(); item < items; item += thread_count()) {
    tilemlp_widen_item(&job, item);
  }
}

using CodingKernel = void (*)(tilemlp_coding, int64_t);

const char *launch(CodingKernel kernel, tilemlp_coding job, int64_t items, void *stream) {
  const int64_t blocks = std::min((items / kThreads) + 1, kMaxBlocks);
  void *arguments[] = {&job, &items};
  return why_failed(cudaLaunchKernel(kernel, dim3(static_cast<unsigned>(blocks)), dim3(kThreads),
                                     arguments, 0, as_stream(stream)));
}

const char *measure(const tilemlp_coding *job, void *stream) {
  return launch(measure_kernel, *job, tilemlp_shard_items(job), stream);
}

const char *quantize(const tilemlp_coding *job, void *stream) {
  return launch(quantize_kernel, *job, tilemlp_shard_items(job), stream);
}

const char *widen(const tilemlp_coding *job, void *stream) {
  return launch(widen_kernel, *job, tilemlp_whole_items(job), stream);
}

/* A kernel that is loaded lazily waits for those that are running, a stuck collective included. */
const char *open_device() {
  for (const CodingKernel kernel : {measure_kernel, quantize_kernel, widen_kernel}) {
    cudaFuncAttributes attributes;
    const char *failure = why_failed(cudaFuncGetAttributes(&attributes, kernel));
    if (failure) return failure;
  }
  for (const tilemlp_dtype to : {TILEMLP_FP32, TILEMLP_FP16, TILEMLP_BF16}) {
    for (const tilemlp_dtype from : {TILEMLP_FP32, TILEMLP_FP16, TILEMLP_BF16}) {
      cudaFuncAttributes attributes;
      const char *failure = why_failed(cudaFuncGetAttributes(&attributes, find_kernel(to, from)));
      if (failure) return failure;
    }
  }
  return nullptr;
}

void *allocate(void * /*unused*/, int64_t bytes) {
  void *memory = nullptr;
  return why_failed(cudaMalloc(&memory, bytes)) ? nullptr : memory;
}

void free_memory(void * /*unused*/, void *memory) {
  (void)why_failed(cudaFree(memory));
}

void *allocate_pinned(int64_t bytes) {
  void *memory = nullptr;
  return why_failed(cudaMallocHost(&memory, bytes)) ? nullptr : memory;
}

void free_pinned(void *memory) {
  (void)why_failed(cudaFreeHost(memory));
}

/* Collectives go first when a multiprocessor comes free, since other ranks are waiting. */
const char *create_stream(void **stream) {
  int least = 0;
  int greatest = 0;
  const char *failure = why_failed(cudaDeviceGetStreamPriorityRange(&least, &greatest));
  if (failure) return failure;
  cudaStream_t made = nullptr;
  failure = why_failed(cudaStreamCreateWithPriority(&made, cudaStreamNonBlocking, greatest));
  *stream = made;
  return failure;
}

void destroy_stream(void *stream) {
  if (stream) (void)why_failed(cudaStreamDestroy(as_stream(stream)));
}

const char *query(void *stream, bool *idle) {
  const cudaError_t state = cudaStreamQuery(as_stream(stream));
  const char *failure = why_failed(state);
  *idle = state == cudaSuccess;
  return state == cudaErrorNotReady ? nullptr : failure;
}

const char *record(void **event, void *stream) {
  if (!*event) {
    cudaEvent_t made = nullptr;
    const char *failure = why_failed(cudaEventCreateWithFlags(&made, cudaEventDisableTiming));
    if (failure) return failure;
    *event = made;
  }
  return why_failed(cudaEventRecord(static_cast<cudaEvent_t>(*event), as_stream(stream)));
}

const char *wait_for(void *stream, void *event) {
  if (!event) return nullptr;
  return why_failed(cudaStreamWaitEvent(as_stream(stream), static_cast<cudaEvent_t>(event), 0));
}

void destroy_event(void *event) {
  if (event) (void)why_failed(cudaEventDestroy(static_cast<cudaEvent_t>(event)));
}

const char *copy(void *to, const void *from, int64_t bytes, void *stream) {
  return why_failed(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, as_stream(stream)));
}

const char *fill(void *to, int byte, int64_t bytes, void *stream) {
  return why_failed(cudaMemsetAsync(to, byte, bytes, as_stream(stream)));
}

} // namespace

const tilemlp_device_operations *tilemlp_ranks_device() {
  static const tilemlp_device_operations operations = {
      "cuda",        open_device,    allocate, free_memory, allocate_pinned, free_pinned,
      create_stream, destroy_stream, query,    record,      wait_for,        destroy_event,
      copy,          fill,           convert,  measure,     quantize,        widen};
  return &operations;
}
