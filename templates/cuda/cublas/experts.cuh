/* Experts through cuBLAS, one after another. The host must know each one's rows for that, so a call
 * waits once, for its sort. */
#pragma once

#include "cuda/cublas/products.cuh"
#include "cuda/experts/rows.cuh"
#include "experts/one_by_one.h"

namespace {

/* Before anything is queued, so that the caller's capture stays valid. */
inline const char *refuse_capture(const tilemlp_queue *queue) {
  cudaStreamCaptureStatus status{};
  TRY(cudaStreamIsCapturing(static_cast<cudaStream_t>(queue->stream), &status));
  if (status == cudaStreamCaptureStatusNone) return nullptr;
  return "on the library path experts read their counts back, so it cannot be captured in a graph";
}

inline const char *read_starts(const tilemlp_queue *queue, const tilemlp_routing *routing) {
  auto *stream = static_cast<cudaStream_t>(queue->stream);
  auto &starts = state_of(queue).expert_starts;
  TRY(cudaMemcpyAsync(starts, routing->starts, sizeof starts, cudaMemcpyDeviceToHost, stream));
  return why_failed(cudaStreamSynchronize(stream));
}

inline const char *multiply_experts_by_library(const tilemlp_queue *queue,
                                               const tilemlp_product *products, int count) {
  const dense_launchers dense = {multiply_by_library, round_into, gather};
  return multiply_one_by_one(&dense, queue, products, count, state_of(queue).expert_starts);
}

} // namespace
