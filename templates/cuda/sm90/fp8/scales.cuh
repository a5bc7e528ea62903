/* The recipe's kernels: from norms to the scales of A, dG and dU. */
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/sm90/fp8/pieces.cuh"

TILEMLP_INLINE float entry_at(const void *elements, int64_t index) {
  return static_cast<float>(static_cast<const Element *>(elements)[index]);
}

/* Not `/` and sqrtf, which --use_fast_math would make approximate. */
TILEMLP_INLINE float quotient(float a, float b) { return __fdiv_rn(a, b); }

TILEMLP_INLINE float root(float x) { return __fsqrt_rn(x); }

#include "fp8/recipe.h"

namespace {

constexpr int kLargestThreads = 1024, kScaleThreads = 128;

/* Combines a struct of floats over each `lanes` neighbouring lanes. */
template <class T, class Combine> DEVICE T across_lanes(T mine, int lanes, Combine combine) {
  struct Floats {
    float values[sizeof(T) / 4];
  };
  for (int distance = 1; distance < lanes; distance *= 2) {
    auto other = bit_cast<Floats>(mine);
    for (float &value : other.values) value = __shfl_xor_sync(~0U, value, distance);
    mine = combine(mine, bit_cast<T>(other));
  }
  return mine;
}

DEVICE unit_size &largest_of(const tilemlp_scales &scales) {
  static_assert(sizeof(unit_size) <= kAlignment * sizeof(float));
  return *reinterpret_cast<unit_size *>(scales.largest);
}

__global__ void __launch_bounds__(kLargestThreads)
    largest_unit_kernel(const __grid_constant__ tilemlp_scales units) {
  __shared__ unit_size by_warp[kLargestThreads / 32];
  unit_size largest{};
#pragma unroll 4
  for (int64_t unit = threadIdx.x; unit < units.count; unit += kLargestThreads) {
    largest = larger_unit(largest, size_of_unit(&units, unit));
  }
  by_warp[threadIdx.x / 32] = across_lanes(largest, 32, larger_unit);
  __syncthreads();
  if (threadIdx.x < 32) largest_of(units) = across_lanes(by_warp[threadIdx.x], 32, larger_unit);
}

template <class Body> DEVICE void for_my_indices(int64_t count, Body body) {
  const int64_t first = (int64_t{blockIdx.x} * kScaleThreads) + threadIdx.x;
  for (int64_t i = first; i < count; i += int64_t{gridDim.x} * kScaleThreads) body(i);
}

/* A thread for each rung of each unit. The count of units is aligned, so blocks are full. */
__global__ void scale_units_kernel(const __grid_constant__ tilemlp_scales units) {
  static_assert(kAlignment * RUNGS % kScaleThreads == 0);
  const auto rung = static_cast<int>(threadIdx.x % RUNGS);
  const unit_size largest = largest_of(units);
  for_my_indices(units.count * RUNGS, [&](int64_t index) {
    const unit_size size = size_of_unit(&units, index / RUNGS);
    const limits share = across_lanes(share_at_rung(rung, &size, &largest), RUNGS, larger_limits);
    if (rung == 0) set_unit_scales(&units, index / RUNGS, share);
  });
}

__global__ void scale_tokens_kernel(const __grid_constant__ tilemlp_scales tokens) {
  const unit_size largest = largest_of(tokens);
  for_my_indices(ceil_div<int64_t>(tokens.count, kAlignment) * kAlignment,
                 [&](int64_t token) { set_token_scales(&tokens, token, &largest); });
}

inline const char *load_scale_kernels() {
  TRY(load(largest_unit_kernel));
  TRY(load(scale_units_kernel));
  return load(scale_tokens_kernel);
}

/* A fused kernel fetches its scales without waiting, so it must not start beside these two. */
inline const char *scale_units(const tilemlp_queue *queue, const tilemlp_scales *units) {
  state_of(queue).fused_launches = 0;
  TRY(launch({queue, 1, kLargestThreads}, largest_unit_kernel, *units));
  const dim3 grid(blocks_allowed(queue, units->count * RUNGS / kScaleThreads));
  return launch({queue, grid, kScaleThreads}, scale_units_kernel, *units);
}

inline const char *scale_tokens(const tilemlp_queue *queue, const tilemlp_scales *tokens) {
  state_of(queue).fused_launches = 0;
  const dim3 grid(blocks_allowed(queue, ceil_div<int64_t>(tokens->count, kScaleThreads)));
  return launch({queue, grid, kScaleThreads}, scale_tokens_kernel, *tokens);
}

} // namespace
