/* The copies of the adapters' factors, which both paths read. */
#pragma once

#include "cuda/common/pointwise.cuh"

namespace {

#if LAYER_FP32_FACTORS
using FactorElement = float;
#else
using FactorElement = Element;
#endif

struct FactorCopies {
  tilemlp_factor_copy list[TILEMLP_MAX_BATCH];
  int count;
};

__global__ void __launch_bounds__(kPointwiseThreads)
    copy_factors_kernel(const __grid_constant__ FactorCopies copies) {
  for (int i = 0; i < copies.count; i++) {
    const tilemlp_matrix &from = copies.list[i].from;
    const tilemlp_matrix &to = copies.list[i].to;
    for_my_elements(to.rows, to.cols, [&](int64_t row, int64_t col) {
      *at(to, row, col) = Element(
          *at<FactorElement>(from, from.transposed ? col : row, from.transposed ? row : col));
    });
  }
}

inline const char *copy_factors(const tilemlp_queue *queue, const tilemlp_factor_copy *list,
                                int count) {
  FactorCopies copies{{}, count};
  int64_t cols = 0;
  for (int i = 0; i < count; i++) {
    copies.list[i] = list[i];
    cols = std::max(cols, list[i].to.cols);
  }
  return launch(over_matrix(queue, LAYER_MAX_RANK, cols), copy_factors_kernel, copies);
}

} // namespace
