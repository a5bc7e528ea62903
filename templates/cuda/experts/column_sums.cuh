/* The gradient of each expert's bias: the sums of the columns of its rows in a tile. */
#pragma once

#include "cuda/common/sums.cuh"
#include "cuda/experts/warps.cuh"

namespace {

/* A block owns a strip of one expert's columns, so the order of additions is fixed. */
constexpr int kStripChunks = 8, kStripRows = 64, kStripCols = kStripChunks * kChunk;

DEVICE void sum_expert_strip(const tilemlp_column_sum &job, const tilemlp_routing &routing,
                             const expert_span &span, int64_t col, float (&totals)[kChunk]) {
  const bool gathers = job.group.gathers_left;
#pragma unroll 4
  for (auto nth = static_cast<int>(threadIdx.y); nth < span.count; nth += kStripRows) {
    const int row = span.first + nth;
    const int64_t stored = gathers ? token_of(routing.choices[row]) : row - routing.rows.start;
    const float weight = gathers ? routing.row_weights[row] : 1;
    const Chunk chunk = load_unaligned(at(job.in, stored, col), job.in.cols - col);
#pragma unroll
    for (int i = 0; i < kChunk; i++) totals[i] += weight * chunk[i];
  }
}

__global__ void __launch_bounds__(kStripChunks *kStripRows)
    sum_columns_kernel(const tilemlp_column_sum job, const tilemlp_routing routing) {
  __shared__ float partial[kStripRows][kStripCols + 1];
  const auto strips = ceil_div<int64_t>(job.in.cols, kStripCols);
  for (int64_t nth = blockIdx.x; nth < strips * LAYER_EXPERTS; nth += gridDim.x) {
    const auto expert = static_cast<int>(nth / strips);
    const int64_t first_col = nth % strips * kStripCols;
    const expert_span span = span_of(&routing, routing.starts, expert);
    if (!span.reached) continue;
    float totals[kChunk] = {};
    sum_expert_strip(job, routing, span, first_col + (int64_t{threadIdx.x} * kChunk), totals);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kChunk; i++) partial[threadIdx.y][(threadIdx.x * kChunk) + i] = totals[i];
    __syncthreads();

    const unsigned mine = (threadIdx.y * kStripChunks) + threadIdx.x;
    if (mine >= kStripCols || first_col + mine >= job.in.cols) continue;
    float total[] = {0};
    for (const auto &row : partial) total[0] += row[mine];
    total[0] *= job.scale;
    add_to_sum(expert_sum(job.sum, &job.group, expert, span.opens, span.closes,
                          routing.carry_slots[expert]),
               0, first_col + mine, total);
  }
}

inline const char *sum_columns(const tilemlp_queue *queue, const tilemlp_column_sum *job) {
  const int64_t blocks = ceil_div<int64_t>(job->in.cols, kStripCols) * LAYER_EXPERTS;
  return launch({queue, dim3(blocks_allowed(queue, blocks)), dim3(kStripChunks, kStripRows)},
                sum_columns_kernel, *job, *job->group.routing);
}

} // namespace
