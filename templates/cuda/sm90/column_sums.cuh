/* The biases' gradients, beside the products that follow them.
 *
 * A tile's column sums only read memory, and its products only need the tensor cores. So the sums
 * take a few multiprocessors, with no bands, and the products start on the others at once. Their
 * tickets make up for the clusters that come late. */
#pragma once

#include "cuda/common/column_sums.cuh"
#include "cuda/sm90/ptx.cuh"

namespace {

__global__ void __launch_bounds__(kStripChunks *kStripRows, 2)
    sum_columns_beside_kernel(const tilemlp_column_sum job, bool whole) {
  if constexpr (kHasWgmma) {
    ptx::admit_next_grid();
    sum_strips<Element>(job.sum, job.in, job.scale, whole);

    /* Whoever waits for this kernel then waits for the sums before it too. */
    if (blockIdx.x == 0) ptx::wait_for_previous_grid();
  }
}

/* A tile's first sum starts when all before it has ended, so the kernels that start beside it need
 * not wait for their operands. Two sums in a row with one destination are two tiles'. */
inline const char *sum_columns_beside(const tilemlp_queue *queue, const tilemlp_column_sum *job) {
  State &state = state_of(queue);
  if (!queue->fused || state.shares_card) return sum_columns(queue, job);
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed =
      state.running_sum && state.running_sum != job->sum.out.data;
  state.running_sum = job->sum.out.data;

  const tilemlp_matrix &in = job->in;
  cudaLaunchConfig_t config =
      launch_config(queue, ceil_div<int64_t>(in.cols, kStripCols), dim3(kStripChunks, kStripRows));
  config.attrs = &overlap;
  config.numAttrs = 1;
  return launch(config, sum_columns_beside_kernel, *job,
                lies_in_chunks(in.data, in.stride, in.cols));
}

} // namespace
