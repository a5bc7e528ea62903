/* Streams, events and the conversion's kernel, on the current CUDA device. */
#include "ranks/transport/cuda_calls.cuh"
#include "ranks/transport/device.h"
#include "ranks/transport/floats.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

namespace {

/* This kernel runs beside the products, on the few multiprocessors that they leave, so each thread
 * needs many bytes in flight. */
constexpr int kWidth = 8;

template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  T values[kCount];
};

template <int kCount, class T> __device__ Pack<T, kCount> &pack_at(const T *data, int64_t index) {
  return *reinterpret_cast<Pack<T, kCount> *>(const_cast<T *>(data) + index);
}

template <int kCount, class To, class From>
__device__ void convert_pack(const tilemlp_conversion &job, int64_t index) {
  constexpr tilemlp_dtype kDtype = std::is_same_v<To, __half> ? TILEMLP_FP16 : TILEMLP_BF16;
  const bool carried = sizeof(To) == 2 && job.carry;
  const auto terms = pack_at<kCount>(static_cast<const From *>(job.from), index);
  Pack<To, kCount> sums = {};
  Pack<int8_t, kCount> carries = {};
  if (job.add) sums = pack_at<kCount>(static_cast<To *>(job.to), index);
  if (job.add && carried) carries = pack_at<kCount>(job.carry, index);
#pragma unroll
  for (int i = 0; i < kCount; i++) {
    auto before = static_cast<float>(sums.values[i]);
    if (carried) before = tilemlp_with_carry(before, carries.values[i], kDtype);
    const auto term = static_cast<float>(terms.values[i]);
    const float sum = job.add ? tilemlp_add(before, term) : term;
    sums.values[i] = static_cast<To>(sum);
    if (carried)
      carries.values[i] = tilemlp_carry_of(sum, static_cast<float>(sums.values[i]), kDtype);
  }
  pack_at<kCount>(static_cast<To *>(job.to), index) = sums;
  if (carried) pack_at<kCount>(job.carry, index) = carries;
}

template <class To, class From> __global__ void convert_kernel(tilemlp_conversion job) {
  const bool aligned =
      (reinterpret_cast<uintptr_t>(job.to) | reinterpret_cast<uintptr_t>(job.from)) % 16 == 0 &&
      reinterpret_cast<uintptr_t>(job.carry) % kWidth == 0;
  const int64_t packed = aligned ? job.count / kWidth * kWidth : 0;
  const int64_t thread = thread_index();
  const int64_t threads = thread_count();
  for (int64_t i = thread * kWidth; i < packed; i += threads * kWidth) {
    convert_pack<kWidth, To, From>(job, i);
  }
  for (int64_t i = packed + thread; i < job.count; i += threads) convert_pack<1, To, From>(job, i);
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
  return launch(find_kernel(job->to_dtype, job->from_dtype), *job, job->count / kWidth, stream);
}

const char *open_device() {
  for (const tilemlp_dtype to : {TILEMLP_FP32, TILEMLP_FP16, TILEMLP_BF16}) {
    for (const tilemlp_dtype from : {TILEMLP_FP32, TILEMLP_FP16, TILEMLP_BF16}) {
      const char *failure = load(find_kernel(to, from));
      if (failure) return failure;
    }
  }
  return nullptr;
}

void *allocate(void * /*unused*/, int64_t bytes) {
  void *memory = nullptr;
  return why_failed(cudaMalloc(&memory, bytes)) ? nullptr : memory;
}

void free_memory(void * /*unused*/, void *memory) { (void)why_failed(cudaFree(memory)); }

void *allocate_pinned(int64_t bytes) {
  void *memory = nullptr;
  return why_failed(cudaMallocHost(&memory, bytes)) ? nullptr : memory;
}

void free_pinned(void *memory) { (void)why_failed(cudaFreeHost(memory)); }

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
      "cuda",      open_device,   allocate,       free_memory, allocate_pinned,
      free_pinned, create_stream, destroy_stream, query,       record,
      wait_for,    destroy_event, copy,           fill,        convert};
  return &operations;
}
