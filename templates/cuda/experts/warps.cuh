/* What the experts' kernels share: sums over a warp, and a warp's way through a row. */
#pragma once

#include "cuda/common/pointwise.cuh"
#include "experts/spans.h"

namespace {

constexpr int kLanes = 32;

/* The sum over this lane and those before it. */
DEVICE int running_sum(int value) {
#pragma unroll
  for (int apart = 1; apart < kLanes; apart *= 2) {
    const int before = __shfl_up_sync(~0U, value, apart);
    if (static_cast<int>(threadIdx.x % kLanes) >= apart) value += before;
  }
  return value;
}

/* The sum over each kCount neighbouring lanes, in all of them. */
template <int kCount = kLanes> DEVICE float sum_of_lanes(float value) {
#pragma unroll
  for (int apart = 1; apart < kCount; apart *= 2) value += __shfl_xor_sync(~0U, value, apart);
  return value;
}

DEVICE int token_of(int32_t choice) {
  return static_cast<int>(static_cast<uint32_t>(choice) / LAYER_TOP_K);
}

/* These two give each row to a whole warp. The body gets the row and the lane. */
inline Grid over_rows(const tilemlp_queue *queue, int64_t rows) {
  return over_matrix(queue, rows, kLanes);
}

template <class Body> DEVICE void for_my_rows(int64_t rows, Body body) {
  for (int64_t row = (int64_t{blockIdx.y} * blockDim.y) + threadIdx.y; row < rows;
       row += int64_t{gridDim.y} * blockDim.y) {
    body(static_cast<int>(row), static_cast<int>(threadIdx.x));
  }
}

/* Whether a matrix that starts here, and is `hidden` wide, can move in chunks. */
inline bool moves_in_chunks(const void *start) {
  return LAYER_HIDDEN % kChunk == 0 && reinterpret_cast<uintptr_t>(start) % 16 == 0;
}

} // namespace
