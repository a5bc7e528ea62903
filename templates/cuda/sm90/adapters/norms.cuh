/* Adds an adapter's part to the norms from which FP8's scales come. */
#pragma once

#include "cuda/sm90/fp8/scales.cuh"

namespace {

constexpr int kNormThreads = 1024;

/* Every block finds the rows' sums of squares for itself: a warp takes a row. */
__global__ void __launch_bounds__(kNormThreads)
    adapt_norms_kernel(const __grid_constant__ tilemlp_adapted_norms job) {
  __shared__ float squares[LAYER_MAX_RANK];
  for (int64_t row = threadIdx.x / 32; row < job.inner.rows; row += kNormThreads / 32) {
    float total = 0;
#pragma unroll 4
    for (int64_t col = int64_t{threadIdx.x} % 32 * kChunk; col < LAYER_HIDDEN;
         col += int64_t{32} * kChunk) {
      const Chunk chunk = load_chunk(at(job.inner, row, col));
#pragma unroll
      for (int i = 0; i < kChunk; i++) total += chunk[i] * chunk[i];
    }
    total = across_lanes(total, 32, [](float a, float b) { return a + b; });
    if (threadIdx.x % 32 == 0) squares[row] = total;
  }
  __syncthreads();
  const int64_t first = (int64_t{blockIdx.x} * kNormThreads) + threadIdx.x;
  for (int64_t unit = first; unit < job.outer.cols; unit += int64_t{gridDim.x} * kNormThreads) {
    adapt_norm(&job, squares, unit);
  }
}

inline const char *adapt_norms(const tilemlp_queue *queue, const tilemlp_adapted_norms *job) {
  const dim3 grid(blocks_allowed(queue, ceil_div<int64_t>(job->outer.cols, kNormThreads)));
  return launch({queue, grid, kNormThreads}, adapt_norms_kernel, *job);
}

} // namespace
