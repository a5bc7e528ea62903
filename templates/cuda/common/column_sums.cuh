/* The sums of a matrix's columns, which are a bias's gradient. */
#pragma once

#include "cuda/common/sums.cuh"

namespace {

/* A block owns a strip of columns from top to bottom, so the order of additions is fixed. */
constexpr int kStripChunks = 2, kStripRows = 512, kStripCols = kStripChunks * kChunk;

__global__ void __launch_bounds__(kStripChunks *kStripRows)
    sum_columns_kernel(const tilemlp_sum sum, const tilemlp_matrix in, float scale,
                       int64_t first_strip) {
  __shared__ float partial[kStripRows][kStripCols + 1];
  const int64_t col = ((first_strip + blockIdx.x) * kStripCols) + (int64_t{threadIdx.x} * kChunk);
  float totals[kChunk] = {};
#pragma unroll 4
  for (int64_t row = threadIdx.y; row < in.rows; row += kStripRows) {
    const Chunk chunk = load_unaligned(at(in, row, col), in.cols - col);
#pragma unroll
    for (int i = 0; i < kChunk; i++) totals[i] += chunk[i];
  }
  float *mine = &partial[threadIdx.y][threadIdx.x * kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; i++) mine[i] = totals[i];

  for (unsigned half = kStripRows / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.y >= half) continue;
    for (int i = 0; i < kChunk; i++) mine[i] += mine[(half * (kStripCols + 1)) + i];
  }
  for (int i = 0; threadIdx.y == 0 && i < kChunk && col + i < in.cols; i++) {
    float total[] = {scale * mine[i]};
    add_to_sum(sum, 0, col + i, total);
  }
}

inline const char *sum_columns(const tilemlp_queue *queue, const tilemlp_column_sum *job) {
  const auto strips = ceil_div<int64_t>(job->in.cols, kStripCols);
  const int64_t at_once = blocks_allowed(queue, strips);
  for (int64_t done = 0; done < strips; done += at_once) {
    const dim3 grid(std::min(at_once, strips - done));
    TRY(launch(launch_config(queue, grid, dim3(kStripChunks, kStripRows)), sum_columns_kernel,
               job->sum, job->in, job->scale, done));
  }
  return nullptr;
}

} // namespace
