/* How a kernel without a product shares out a matrix among its threads. */
#pragma once

#include "cuda/common/chunk.cuh"
#include "cuda/common/launch.cuh"

#include <algorithm>

namespace {

constexpr int kPointwiseThreads = 512;

/* Threads in x share the columns, and those in y the rows. Where the card is shared there are few
 * blocks, so they are larger, and each takes whole rows. */
inline Grid over_matrix(const tilemlp_queue *queue, int64_t rows, int64_t cols,
                        bool early = false) {
  const State &state = state_of(queue);
  const int64_t threads = state.shares_card ? kPointwiseThreads : kPointwiseThreads / 2;
  int64_t width = threads;
  while (width / 2 >= cols) width /= 2;
  const int64_t height = threads / width;
  const int64_t across = state.shares_card ? 1 : ceil_div(cols, width);
  const int64_t enough = ceil_div(int64_t{64} * state.multiprocessors, across);
  const int64_t down = blocks_allowed(queue, std::min(ceil_div(rows, height), enough));
  return {queue, dim3(across, down), dim3(width, height), early && state.ptx_version >= 90};
}

/* A kernel that starts early must touch no memory before this. */
template <class Body> DEVICE void for_my_elements(int64_t rows, int64_t cols, Body body) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  const int64_t first_col = (int64_t{blockIdx.x} * blockDim.x) + threadIdx.x;
  const int64_t first_row = (int64_t{blockIdx.y} * blockDim.y) + threadIdx.y;
  for (int64_t col = first_col; col < cols; col += int64_t{gridDim.x} * blockDim.x) {
    for (int64_t row = first_row; row < rows; row += int64_t{gridDim.y} * blockDim.y) {
      body(row, col);
    }
  }
}

} // namespace
