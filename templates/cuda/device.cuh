/* Opens a card, chooses between the two paths, and describes them to the planner. */
#pragma once

#include "cuda/common/sums.cuh"

#if LAYER_EXPERTS
#include "cuda/cublas/experts.cuh"
#include "cuda/experts/open.cuh"
#elif LAYER_BIAS
#include "cuda/common/column_sums.cuh"
#endif
#if !LAYER_FP8
#include "cuda/cublas/open.cuh"
#endif
#if LAYER_CAN_FUSE
#include "cuda/sm90/open.cuh"
#endif
#if LAYER_ADAPTER
#include "cuda/adapters/factors.cuh"
#endif
#if LAYER_NF4
#include "cuda/adapters/nf4.cuh"
#endif

#include <new>

namespace {

/* cuBLAS sustains about 70% of the tensor cores' peak, and a pass 90% of the memory's. The other
 * figures were fitted on an H100. */
inline const char *describe_machines(const State &state, const cudaDeviceProp &card,
                                     tilemlp_device *device) {
  int kilohertz = 0, memory_kilohertz = 0;
  TRY(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrClockRate, state.device));
  TRY(cudaDeviceGetAttribute(&memory_kilohertz, cudaDevAttrMemoryClockRate, state.device));
  const bool is_large = card.major < 11 && (card.major > 8 || card.minor == 0); /* A100 to B300 */
  const int per_clock = is_large ? 2048 << (card.major - 8) : 1024;
  tilemlp_machine &library = device->library;
  library.flops = 0.7 * per_clock * 1e3 * kilohertz * state.multiprocessors;
#if LAYER_FP32
  library.flops *= state.compute_type == CUBLAS_COMPUTE_32F ? 256.0 / per_clock : 0.5;
#endif
  library.bytes_per_second = std::max(0.895 * 250 * memory_kilohertz * card.memoryBusWidth, 1e11);
  library.launch_seconds = 12e-6;
#if LAYER_BIAS
  library.launch_seconds *= 2; /* the column sums, which no table lists, launch as often again */
#endif
  library.item_seconds = 2e-6;
  library.carry_bytes = 10;
  library.workers = state.multiprocessors;
  library.item_rows = 128;
  library.item_cols = 256;
  library.min_staging = 32 << 10; /* the least for cuBLAS's workspace, and as much for a panel */
#if LAYER_ADAPTER
  library.min_staging *= 2; /* a thin product takes four such parts */
  library.max_staging = 128 << 20;
#else
  library.max_staging = (int64_t{state.multiprocessors} + 4) << 18; /* a wave for each lane */
#endif

  /* The fused kernels hide their traffic, so a byte costs only the power that it draws. */
  tilemlp_machine &fused = device->fused = library;
  fused.flops = 5.6e12 * state.multiprocessors;
#if LAYER_FP8
  fused.flops *= 1.85;
#endif
  fused.bytes_per_second = 20e12;
  fused.launch_seconds = 6e-6;
#if LAYER_SUMS_BESIDE
  fused.launch_seconds *= 4; /* the column sums wait for one kernel to end, and delay the next */
#endif
#if LAYER_ADAPTER && LAYER_CAN_FUSE
  fused.max_staging = kPartsBytesWanted;
  fused.stages_sums = true;
#else
  fused.max_staging = 4 << 20;
#endif
  library.byte_share = 0.04 / (1 << 30); /* panels make speed dear in memory */
  return nullptr;
}

inline const char *fill_state(State &state, const tilemlp_config *config, tilemlp_device *device) {
  cudaDeviceProp card{};
  TRY(cudaGetDevice(&state.device));
  TRY(cudaGetDeviceProperties(&card, state.device));
  if (card.major < 8) return "the card is older than sm_80";
  const int available = card.multiProcessorCount;
  state.shares_card = config->multiprocessors > 0 && config->multiprocessors < available;
  state.multiprocessors = state.shares_card ? config->multiprocessors : available;
#if LAYER_FP32
  if (config->tf32) state.compute_type = CUBLAS_COMPUTE_32F_FAST_TF32;
#endif

  TRY(load(merge_kernel<1>, &state.ptx_version));
  TRY(load(merge_kernel<kChunk>));
#if LAYER_BIAS && LAYER_EXPERTS
  TRY(load(sum_columns_kernel));
#elif LAYER_BIAS
  TRY(load(sum_columns_kernel<Element>));
  TRY(load(sum_columns_kernel<float>));
#endif
#if LAYER_EXPERTS
  TRY(load_routing_kernels());
#endif
#if LAYER_ADAPTER
  TRY(load(copy_factors_kernel));
#endif
#if LAYER_NF4
  TRY(load_nf4_kernels());
#endif
#if !LAYER_FP8
  TRY(open_library(state, card.major));
#endif
  device->state = &state;
#if LAYER_CAN_FUSE
  device->why_not_fused = open_fused(state, config->intermediate, card.major);
#elif LAYER_FP32
  device->why_not_fused = "the spec is fp32";
#else
  device->why_not_fused = "the hidden size is not a multiple of 8";
#endif
  return describe_machines(state, card, device);
}

inline void close_device(void *opened) {
  auto *state = static_cast<State *>(opened);
#if !LAYER_FP8
  if (state->second_stream) cudaStreamDestroy(state->second_stream);
  if (state->lane_event) cudaEventDestroy(state->lane_event);
  if (state->cublas) cublasDestroy(state->cublas);
#if LAYER_BIAS
  if (state->cublas_lt && cublasLtDestroy) cublasLtDestroy(state->cublas_lt);
#endif
#endif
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
  const State &state = state_of(queue);
  int current = 0;
  TRY(cudaGetDevice(&current));
  if (current != state.device)
    return "the current device is not the one that the context was made on";
#if LAYER_CAN_FUSE
  if (queue->fused) return begin_on_hopper(queue);
#endif
#if LAYER_EXPERTS
  TRY(refuse_capture(queue));
#endif
  return nullptr;
}

inline const char *multiply(const tilemlp_queue *queue, const tilemlp_product *products,
                            int count) {
#if LAYER_FP8
  return multiply_on_hopper(queue, products, count);
#else
#if LAYER_CAN_FUSE
  if (queue->fused) return multiply_on_hopper(queue, products, count);
#endif
#if LAYER_EXPERTS
  return multiply_experts_by_library(queue, products, count);
#else
  return multiply_by_library(queue, products, count);
#endif
#endif
}

#if LAYER_EXPERTS
inline const char *sort(const tilemlp_queue *queue, const tilemlp_routing *routing) {
  TRY(sort_rows(queue, routing));
  return queue->fused ? nullptr : read_starts(queue, routing);
}

#endif
#if LAYER_ADAPTER
inline const char *multiply_thin(const tilemlp_queue *queue, const tilemlp_thin_product *products,
                                 int count) {
#if LAYER_FP8
  return multiply_thin_on_hopper(queue, products, count);
#else
#if LAYER_CAN_FUSE
  if (queue->fused) return multiply_thin_on_hopper(queue, products, count);
#endif
  return multiply_thin_by_library(queue, products, count);
#endif
}

#endif
constexpr tilemlp_kernels kernel_table() noexcept {
  tilemlp_kernels kernels{};
  kernels.target = {"cuda", open_device, close_device, begin, round_into};
  kernels.multiply = multiply;
#if LAYER_SUMS_BESIDE
  kernels.sum_columns = sum_columns_beside;
#elif LAYER_BIAS
  kernels.sum_columns = sum_columns;
#endif
#if LAYER_CAN_FUSE
  kernels.fused_activate = fused_activate;
  kernels.fused_activate_grad = fused_activate_grad;
#endif
#if LAYER_FP8
  kernels.cast = cast_to_fp8;
  kernels.scale_units = scale_units;
  kernels.scale_tokens = scale_tokens;
#if LAYER_BIAS
  kernels.sum_rows = sum_rows;
#endif
#else
  kernels.activate = activate_pointwise<false>;
#if LAYER_EXPERTS
  kernels.activate_grad = weighted_activate_grad;
  kernels.sort = sort;
  kernels.combine = combine;
  kernels.sum_dots = sum_dots;
#else
  kernels.activate_grad = activate_pointwise<true>;
#endif
#endif
#if LAYER_ADAPTER
  kernels.copy_factors = copy_factors;
  kernels.multiply_thin = multiply_thin;
#if LAYER_FP8
  kernels.adapt_norms = adapt_norms;
#endif
#endif
#if LAYER_NF4
  kernels.widen_nf4 = widen_nf4;
#endif
  return kernels;
}

} // namespace
