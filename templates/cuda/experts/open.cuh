/* Loads the experts' kernels that have no product in them. */
#pragma once

#include "cuda/experts/combine.cuh"
#include "cuda/experts/dots.cuh"
#include "cuda/experts/rows.cuh"
#include "cuda/experts/sort.cuh"

#if LAYER_BIAS
#include "cuda/experts/column_sums.cuh"
#endif

namespace {

inline const char *load_routing_kernels() {
  TRY(load(count_kernel));
  TRY(load(scan_kernel));
  TRY(load(place_kernel));
  TRY(load(gather_kernel<Element>));
  TRY(load(gather_kernel<Chunk>));
  TRY(load(weighted_grad_kernel));
  TRY(load(combine_kernel<ElementTotal>));
  TRY(load(combine_kernel<ChunkTotals>));
#if LAYER_BIAS
  TRY(load(bias_dots_kernel));
#endif
  return load(sum_dots_kernel);
}

} // namespace
