/* What a context holds, and how kernels are queued. */
#pragma once

#include "tilemlp_layer.h"

#include <cublas_v2.h>
#include <cudaTypedefs.h>
#include <cuda_runtime.h>

#if CUDART_VERSION < 12050
#error "tilemlp needs CUDA 12.5 or later"
#endif

#define STEP(call)                                                                                 \
  do {                                                                                             \
    if (const char *failure = why_failed(call)) return failure;                                    \
  } while (0)

namespace {

/* The fused kernels' counters, at the start of the staging. Two kernels may be at work at once. */
constexpr int kTicketCounters = 2;

struct State {
  int device;
  int multiprocessors;     /* that we may use */
  bool shares_card;        /* the caller reserved the others */
  unsigned fused_launches; /* so far in this call */
  cublasHandle_t cublas;
  cublasComputeType_t compute_type = CUBLAS_COMPUTE_32F;
  PFN_cuTensorMapEncodeTiled_v12000 encode_tensor_map;
};

inline const char *why_failed(const char *failure) {
  return failure;
}

inline const char *why_failed(cudaError_t error) {
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

inline const char *why_failed(cublasStatus_t status) {
  return status == CUBLAS_STATUS_SUCCESS ? nullptr : cublasGetStatusName(status);
}

inline State &state_of(const tilemlp_queue *queue) {
  return *static_cast<State *>(queue->state);
}

inline cudaLaunchConfig_t launch_config(const tilemlp_queue *queue, dim3 grid, dim3 block) {
  cudaLaunchConfig_t config{};
  config.gridDim = grid;
  config.blockDim = block;
  config.stream = static_cast<cudaStream_t>(queue->stream);
  return config;
}

/* Unlike <<<>>> and cudaGetLastError(), this cannot pick up an error of the caller's. */
template <class... Params, class... Args>
const char *launch(const cudaLaunchConfig_t &config, void (*kernel)(Params...),
                   const Args &...args) {
  return why_failed(cudaLaunchKernelEx(&config, kernel, args...));
}

} // namespace
