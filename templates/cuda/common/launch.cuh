/* What a context holds, and how kernels are queued. */
#pragma once

#include "bundle/kernels.h"

#include <algorithm>
#if !LAYER_FP8
#include <cublas_v2.h>
#endif
#include <cudaTypedefs.h>
#include <cuda_runtime.h>

namespace {

/* Returns from the caller, with the reason, if `call` fails. */
#define TRY(call)                                                                                  \
  do {                                                                                             \
    if (const char *failure = why_failed(call)) return failure;                                    \
  } while (0)

struct State {
  int device;
  int multiprocessors;     /* that we may use */
  bool shares_card;        /* the caller reserved the others */
  int ptx_version;         /* of our kernels, such as 90 */
  unsigned fused_launches; /* so far in this call */
#if LAYER_SUMS_BESIDE
  const void *running_sum; /* where the column sum launched since the last of those goes */
#endif
#if LAYER_ADAPTER
  bool follows_products; /* the last of those was of Products, but for sweeps that overlap it */
#endif
#if LAYER_FP8
  bool admits_cast; /* a cast may start beside the last kernel of all */
#else
  cublasHandle_t cublas;
#if LAYER_BIAS
  struct cublasLtContext *cublas_lt; /* or null */
#endif
  cudaStream_t second_stream;
  cudaEvent_t lane_event;
  cublasComputeType_t compute_type = CUBLAS_COMPUTE_32F;
  int64_t advised_workspace; /* what NVIDIA advises for cuBLAS on this card, in bytes */
#endif
  PFN_cuTensorMapEncodeTiled_v12000 encode_tensor_map;
#if LAYER_EXPERTS
  bool combine_runs;                        /* the next kernel is to start beside it */
  int32_t expert_starts[LAYER_EXPERTS + 1]; /* the library path's copy of the routing's */
#endif
};

inline const char *why_failed(const char *failure) { return failure; }

inline const char *why_failed(cudaError_t error) {
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

#if !LAYER_FP8
inline const char *why_failed(cublasStatus_t status) {
  return status == CUBLAS_STATUS_SUCCESS ? nullptr : cublasGetStatusName(status);
}
#endif

inline State &state_of(const tilemlp_queue *queue) { return *static_cast<State *>(queue->state); }

/* How many of the `wanted` blocks may be launched at once. Blocks spread over the card,
 * so only a grid this small leaves the caller's multiprocessors free. */
inline int64_t blocks_allowed(const tilemlp_queue *queue, int64_t wanted) {
  const State &state = state_of(queue);
  return state.shares_card ? std::min<int64_t>(wanted, state.multiprocessors) : wanted;
}

struct Grid {
  const tilemlp_queue *queue;
  dim3 blocks, threads;
  bool starts_early = false; /* beside the kernel before, which it then waits for on the card */
  dim3 cluster{};
  size_t shared_bytes = 0;
};

/* Unlike <<<>>> and cudaGetLastError(), this cannot pick up an error of the caller's. */
template <class... Params, class... Args>
const char *launch(const Grid &grid, void (*kernel)(Params...), const Args &...args) {
#if LAYER_FP8
  state_of(grid.queue).admits_cast = false;
#endif
  auto *stream = static_cast<cudaStream_t>(grid.queue->stream);
  cudaLaunchAttribute list[2] = {};
  cudaLaunchConfig_t config{grid.blocks, grid.threads, grid.shared_bytes, stream, list, 0};
  if (grid.cluster.x * grid.cluster.y > 1) {
    list[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    list[config.numAttrs++].val.clusterDim = {grid.cluster.x, grid.cluster.y, 1};
  }

  /* Blocks that start early would take the multiprocessors that the caller reserved. */
  if (grid.starts_early && !state_of(grid.queue).shares_card) {
    list[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    list[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  return why_failed(cudaLaunchKernelEx(&config, kernel, args...));
}

/* CUDA loads a kernel at its first use, and waits for every stream to do so. Behind a collective
 * that is stuck, that wait has no end, so a context loads all of its kernels as it opens. */
template <class... Params> const char *load(void (*kernel)(Params...), int *ptx_version = nullptr) {
  cudaFuncAttributes attributes{};
  const cudaError_t error = cudaFuncGetAttributes(&attributes, kernel);
  if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction) {
    return "the bundle has no code for this card: rebuild it with another CUDA_ARCH";
  }
  if (ptx_version) *ptx_version = attributes.ptxVersion;
  return why_failed(error);
}

} // namespace
