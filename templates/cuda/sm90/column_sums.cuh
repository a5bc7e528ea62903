/* The biases' gradients, beside the products that follow them.
 *
 * A tile's column sums only read memory, and its products only need the tensor cores. So the sums
 * take a few multiprocessors, with no bands, and the products start on the others at once. Their
 * tickets make up for the clusters that come late. */
#pragma once

#include "cuda/common/column_sums.cuh"
#include "cuda/sm90/ptx.cuh"

namespace {

/* So many blocks take about half as long over a tall tile's units as its products do. A short tile
 * has too few items to make up for clusters that come so late, so it gets a block for each strip,
 * as does a sum that no such products follow. */
constexpr int64_t kBlocksBeside = ceil_div(6144, LAYER_HIDDEN), kShortTile = 8192;

__global__ void __launch_bounds__(kStripChunks *kStripRows, 1)
    sum_columns_beside_kernel(const tilemlp_column_sum job, bool whole) {
  if constexpr (kHasWgmma) {
    ptx::admit_next_grid();
    sum_strips<Element, 256>(job.sum, job.in, job.scale, whole);

    /* Whoever waits for this kernel then waits for the sums before it too. */
    if (blockIdx.x == 0) ptx::wait_for_previous_grid();
  }
}

/* A tile's first sum starts when all before it has ended, so the kernels that start beside it need
 * not wait for their operands. Two sums in a row with one destination are two tiles'. */
inline const char *sum_columns_beside(const tilemlp_queue *queue, const tilemlp_column_sum *job) {
  State &state = state_of(queue);
  if (!queue->fused || state.shares_card) return sum_columns(queue, job);
  const bool starts_early = state.running_sum && state.running_sum != job->sum.out.data;
  state.running_sum = job->sum.out.data;

  const tilemlp_matrix &in = job->in;
  const auto strips = ceil_div<int64_t>(in.cols, kStripCols);
  const int64_t blocks = !job->followed || in.rows <= kShortTile
                             ? strips
                             : ceil_div(strips, ceil_div(strips, kBlocksBeside));
  return launch({queue, dim3(blocks), dim3(kStripChunks, kStripRows), starts_early},
                sum_columns_beside_kernel, *job, lies_in_chunks(in.data, in.stride, in.cols));
}

} // namespace
