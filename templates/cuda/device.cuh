/* Opens a card, chooses between the two paths, and describes them to the planner. */
#pragma once

#include "cuda/cublas/products.cuh"

#if LAYER_FP8
#define LAYER_CAN_FUSE 1
#include "cuda/sm90/fp8/cast.cuh"
#include "cuda/sm90/fp8/units.cuh"
#include "cuda/sm90/products.cuh"
#elif !LAYER_FP32 && LAYER_HIDDEN % 8 == 0
#define LAYER_CAN_FUSE 1
#include "cuda/sm90/activate_grad.cuh"
#include "cuda/sm90/products.cuh"
#else
#define LAYER_CAN_FUSE 0
#endif

#include <new>

namespace {

#if LAYER_CAN_FUSE
/* Its launch bound tells the host whether this build has code for sm_90a. */
__global__ void __launch_bounds__(kHasWgmma ? 64 : 32) wgmma_probe() {}

inline const char *prepare_fused(State &state, int64_t intermediate, int major) {
  if (intermediate % kChunk) return "the intermediate size is not a multiple of 8";
  if (major != 9) return "the card is not a Hopper";
  if (state.multiprocessors < kClusterSize) return "it needs two multiprocessors";
  cudaFuncAttributes probe{};
  STEP(cudaFuncGetAttributes(&probe, wgmma_probe));
  if (probe.maxThreadsPerBlock != 64) {
    return "the bundle was built without -gencode=arch=compute_90a,code=sm_90a";
  }
  STEP(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled",
                                        reinterpret_cast<void **>(&state.encode_tensor_map), 12000,
                                        cudaEnableDefault, nullptr));
  if (!state.encode_tensor_map) return "the driver has no cuTensorMapEncodeTiled";
  STEP(allow_shared_memory<Activate>());
  STEP(allow_shared_memory<ActivateGrad<true>>());
  STEP(allow_shared_memory<ActivateGrad<false>>());
  STEP(allow_shared_memory<Backproject>());
  return allow_shared_memory<Products>();
}
#else
inline const char *prepare_fused(State &, int64_t, int) {
  return LAYER_FP32 ? "the spec is fp32" : "the hidden size is not a multiple of 8";
}
#endif

/* Rates are an H100's under sustained load; other cards have much the same ratios. */
inline void describe_machines(const State &state, tilemlp_device *device) {
  const bool tensor_cores = !LAYER_FP32 || state.compute_type != CUBLAS_COMPUTE_32F;
  const double flops_each = tensor_cores ? 5.6e12 / (LAYER_FP32 ? 2 : 1) : 0.4e12;
  tilemlp_machine &library = device->library;
  library.flops = flops_each * state.multiprocessors;
  library.bytes_per_second = 3e12;
  library.launch_seconds = 6e-6;
  library.item_seconds = 1e-6;
  library.carry_bytes = 12;
  library.workers = state.multiprocessors;
  library.item_rows = 128;
  library.item_cols = 256;
  library.min_staging = 2 * kCublasBytes;
  library.max_staging = 128 << 20;

  /* The fused kernels hide their traffic, so a byte costs only the power that it draws. */
  tilemlp_machine &fused = device->fused = library;
  if (LAYER_FP8) fused.flops *= 1.85;
  fused.bytes_per_second = 20e12;
  fused.item_seconds = 2e-6;
  fused.carry_bytes = 10;
  fused.max_staging = 4 << 20;
}

inline const char *fill_state(State &state, const tilemlp_config *config, tilemlp_device *device) {
  int major = 0;
  int available = 0;
  STEP(cudaGetDevice(&state.device));
  STEP(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, state.device));
  STEP(cudaDeviceGetAttribute(&available, cudaDevAttrMultiProcessorCount, state.device));
  if (major < 8) return "the card is older than sm_80";
  cudaFuncAttributes any_kernel{};
  if (cudaFuncGetAttributes(&any_kernel, merge_kernel) != cudaSuccess) {
    return "the bundle has no code for this card: rebuild it with another CUDA_ARCH";
  }
  state.shares_card = config->multiprocessors > 0 && config->multiprocessors < available;
  state.multiprocessors = state.shares_card ? config->multiprocessors : available;
  if (LAYER_FP32 && config->tf32) state.compute_type = CUBLAS_COMPUTE_32F_FAST_TF32;

  if (!LAYER_FP8) STEP(open_library(state));
  device->state = &state;
  device->why_not_fused = prepare_fused(state, config->intermediate, major);
  describe_machines(state, device);
  return nullptr;
}

inline void close_device(void *opened) {
  auto *state = static_cast<State *>(opened);
  if (state->cublas) cublasDestroy(state->cublas);
  delete state;
}

inline const char *open_device(const tilemlp_config *config, tilemlp_device *device) {
  auto *state = new (std::nothrow) State{};
  if (!state) return "no host memory";
  const char *failure = fill_state(*state, config, device);
  if (failure) close_device(state);
  return failure;
}

inline const char *begin(const tilemlp_queue *queue) {
  State &state = state_of(queue);
  auto *stream = static_cast<cudaStream_t>(queue->stream);
  int current = 0;
  STEP(cudaGetDevice(&current));
  if (current != state.device)
    return "the current device is not the one that the context was made on";
  if (!queue->fused) return LAYER_FP8 ? nullptr : begin_with_library(queue);

  /* Each kernel leaves its counter at zero again. */
  state.fused_launches = 0;
  return why_failed(cudaMemsetAsync(queue->staging, 0, kTicketCounters * sizeof(uint32_t), stream));
}

inline const char *multiply(const tilemlp_queue *queue, const tilemlp_product *products,
                            int count) {
#if LAYER_CAN_FUSE
  if (queue->fused) return multiply_on_hopper(queue, products, count);
#endif
  return multiply_by_library(queue, products, count);
}

constexpr tilemlp_target make_target() noexcept {
  tilemlp_target target{};
  target.name = "cuda";
  target.open = open_device;
  target.close = close_device;
  target.begin = begin;
  target.multiply = multiply;
  target.sum_columns = sum_columns;
  target.settle = settle;
#if LAYER_CAN_FUSE
  target.fused_activate = fused_activate;
  target.fused_activate_grad = fused_activate_grad;
#endif
#if LAYER_FP8
  target.cast = cast_to_fp8;
  target.scale_units = scale_units;
  target.scale_tokens = scale_tokens;
  target.sum_copy_rows = sum_copy_rows;
#else
  target.activate = activate_pointwise<false>;
  target.activate_grad = activate_pointwise<true>;
#endif
  return target;
}

} // namespace
