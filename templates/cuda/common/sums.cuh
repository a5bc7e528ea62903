/* Adds fp32 values to a tilemlp_sum, and rounds it. */
#pragma once

#include "cuda/common/pointwise.cuh"
#include "tilemlp_carry.h"

namespace {

/* Adds to column `col` of up to kRows rows. Loads come before any store and have no branch between
 * them, so that they are in flight together: past the last row they read that one again. */
template <int kRows>
DEVICE void add_to_sum(const tilemlp_sum &sum, int64_t top, int64_t col, float (&values)[kRows]) {
  const auto row = [&](int i) { return min(top + i, sum.out.rows - 1); };
  const auto carry = [&](int i) { return sum.carry + (row(i) * sum.carry_stride) + col; };
  const auto each = [](auto body) {
#pragma unroll
    for (int i = 0; i < kRows; i++) body(i);
  };
  if (sum.add && sum.fp32) {
    each([&](int i) { values[i] += *at<float>(sum.out, row(i), col); });
  } else if (sum.add && sum.read_carry) {
    each([&](int i) { values[i] += tilemlp_carry_join(*at(sum.out, row(i), col), *carry(i)); });
  } else if (sum.add) {
    each([&](int i) { values[i] += float(*at(sum.out, row(i), col)); });
  }
  each([&](int i) {
    if (top + i >= sum.out.rows) return;
    if (sum.fp32) {
      *at<float>(sum.out, row(i), col) = values[i];
      return;
    }
    const Element rounded(values[i]);
    *at(sum.out, row(i), col) = rounded;
    if (sum.write_carry) *carry(i) = tilemlp_carry_split(values[i], rounded);
  });
}

/* What is added to a sum: an fp32 matrix, or zeros where its data is null. */
struct Addend {
  tilemlp_matrix matrix;
#if LAYER_BIAS
  const Element *bias = nullptr; /* added to every row, times bias_scale */
  float bias_scale = 0;
#endif
};

constexpr int kMergeRows = 8;

__global__ void __launch_bounds__(kPointwiseThreads)
    merge_kernel(const tilemlp_sum sum, const Addend in) {
  const int64_t rows = sum.out.rows;
  for_my_elements(ceil_div<int64_t>(rows, kMergeRows), sum.out.cols, [&](int64_t nth, int64_t col) {
    const int64_t top = nth * kMergeRows;
    float values[kMergeRows] = {};
    if (in.matrix.data) {
#pragma unroll
      for (int i = 0; i < kMergeRows; i++) {
        values[i] = *at<float>(in.matrix, min(top + i, rows - 1), col);
      }
    }
#if LAYER_BIAS
    if (in.bias) {
#pragma unroll
      for (float &value : values) value += in.bias_scale * float(in.bias[col]);
    }
#endif
    add_to_sum(sum, top, col, values);
  });
}

inline const char *merge(const tilemlp_queue *queue, const tilemlp_sum &sum, const Addend &in) {
  return launch(over_matrix(queue, ceil_div<int64_t>(sum.out.rows, kMergeRows), sum.out.cols),
                merge_kernel, sum, in);
}

inline const char *round_into(const tilemlp_queue *queue, const tilemlp_sum *sum,
                              const tilemlp_matrix *in) {
  return merge(queue, *sum, Addend{*in});
}

} // namespace
