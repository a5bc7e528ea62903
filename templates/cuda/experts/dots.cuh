/* The routing weights' gradient, from the parts that the activation's derivative leaves. */
#pragma once

#include "cuda/experts/warps.cuh"

namespace {

__global__ void __launch_bounds__(kPointwiseThreads)
    sum_dots_kernel(const tilemlp_dot_sum job, int parts) {
  const tilemlp_routing &routing = job.routing;
  for_my_elements(routing.rows.count, 1, [&](int64_t row, int64_t /*col*/) {
    const int64_t place = routing.rows.start + row;
    float *out = job.out + routing.choices[place];
    float total = job.first ? 0 : *out;
    if (place < routing.starts[LAYER_EXPERTS]) {
      for (int part = 0; part < parts; part++) total += *at<float>(job.dots, row, part);
    }
    *out = total;
  });
}
#if LAYER_BIAS

/* Adds dy . down_bias. */
__global__ void __launch_bounds__(kPointwiseThreads) bias_dots_kernel(const tilemlp_dot_sum job) {
  const tilemlp_routing &routing = job.routing;
  for_my_rows(routing.rows.count, [&](int row, int lane) {
    const int choice = routing.choices[routing.rows.start + row];
    const int64_t expert = bucket_of(routing.indices[choice]);
    if (expert == LAYER_EXPERTS) return;
    const Element *dy = at(job.dy, token_of(choice), 0);
    const Element *bias = static_cast<const Element *>(job.bias) + (expert * LAYER_HIDDEN);
    float dot = 0;
#pragma unroll 4
    for (int col = lane * kChunk; col < LAYER_HIDDEN; col += kLanes * kChunk) {
      const Chunk left = load_unaligned(dy + col, LAYER_HIDDEN - col);
      const Chunk right = load_unaligned(bias + col, LAYER_HIDDEN - col);
#pragma unroll
      for (int i = 0; i < kChunk; i++) dot += left[i] * right[i];
    }
    dot = sum_of_lanes(dot);
    if (lane == 0) job.out[choice] += job.bias_scale * dot;
  });
}
#endif

inline const char *sum_dots(const tilemlp_queue *queue, const tilemlp_dot_sum *job) {
  const int64_t rows = job->routing.rows.count;
  const int64_t parts = queue->fused ? ceil_div<int64_t>(job->units, TILEMLP_DOT_UNITS) : 1;
  TRY(launch(over_matrix(queue, rows, 1), sum_dots_kernel, *job, static_cast<int>(parts)));
#if LAYER_BIAS
  if (job->first && job->bias) TRY(launch(over_rows(queue, rows), bias_dots_kernel, *job));
#endif
  return nullptr;
}

} // namespace
