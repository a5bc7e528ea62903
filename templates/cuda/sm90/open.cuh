/* Says whether the fused path can run, and loads its kernels. */
#pragma once

#if LAYER_EXPERTS
#include "cuda/sm90/experts/products.cuh"
#else
#include "cuda/sm90/products.cuh"
#endif

#if LAYER_FP8
#include "cuda/sm90/fp8/cast.cuh"
#include "cuda/sm90/fp8/units.cuh"
#else
#include "cuda/sm90/activate_grad.cuh"
#endif
#if LAYER_SUMS_BESIDE
#include "cuda/sm90/column_sums.cuh"
#endif
#if LAYER_ADAPTER
#include "cuda/sm90/adapters/thin.cuh"
#if LAYER_FP8
#include "cuda/sm90/adapters/norms.cuh"
#endif
#endif

namespace {

/* Its launch bound tells the host whether this build has code for sm_90a. */
__global__ void __launch_bounds__(kHasWgmma ? 64 : 32) wgmma_probe() {}

/* Returns why there is no fused path, or null. */
inline const char *open_fused(State &state, int64_t intermediate, int major) {
  if (intermediate % kChunk) return "the intermediate size is not a multiple of 8";
  if (major != 9) return "the card is not a Hopper";
  if (state.multiprocessors < kClusterSize) return "it needs two multiprocessors";
  cudaFuncAttributes probe{};
  TRY(cudaFuncGetAttributes(&probe, wgmma_probe));
  if (probe.maxThreadsPerBlock != 64) {
    return "the bundle was built without -gencode=arch=compute_90a,code=sm_90a";
  }
  TRY(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled",
                                       reinterpret_cast<void **>(&state.encode_tensor_map), 12000,
                                       cudaEnableDefault, nullptr));
  if (!state.encode_tensor_map) return "the driver has no cuTensorMapEncodeTiled";
#if LAYER_FP8
  TRY(load_cast_kernels());
  TRY(load_scale_kernels());
#endif
#if LAYER_ADAPTER
  TRY(load_thin_kernels());
#if LAYER_FP8
  TRY(load(adapt_norms_kernel));
#endif
#endif
#if LAYER_SUMS_BESIDE
  TRY(load(sum_columns_beside_kernel));
#endif
#if LAYER_EXPERTS
  return load_routed_jobs();
#else
  TRY(load_job<Activate>());
  TRY(load_job<ActivateGrad<true>>());
  TRY(load_job<ActivateGrad<false>>());
  TRY(load_job<Backproject>());
  return load_job<Products>();
#endif
}

} // namespace
