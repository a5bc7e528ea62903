/* Adds fp32 values to a tilemlp_sum, and rounds it. */
#pragma once

#include "cuda/common/pointwise.cuh"
#include "tilemlp_carry.h"

namespace {

/* Neighbours in a row that are loaded or stored together. */
template <class T, int kCount> struct alignas(std::min<size_t>(16, kCount * sizeof(T))) Vector {
  T at[kCount];

  static DEVICE Vector &of(T *first) { return *reinterpret_cast<Vector *>(first); }
};

/* Whether every row of a matrix can be read in whole chunks. */
inline bool lies_in_chunks(const void *data, int64_t stride, int64_t cols) {
  return reinterpret_cast<uintptr_t>(data) % 16 == 0 && stride % kChunk == 0 && cols % kChunk == 0;
}

/* Adds to kCount columns from `col`. More than one need a sum that lies in chunks. */
template <int kCount>
DEVICE void add_to_sum(const tilemlp_sum &sum, int64_t row, int64_t col, float (&values)[kCount]) {
  using Wide = Vector<float, kCount>;
  using Rounded = Vector<Element, kCount>;
  using Carries = Vector<int8_t, kCount>;
  if (sum.fp32) {
    Wide wide = sum.add ? Wide::of(at<float>(sum.out, row, col)) : Wide{};
    for (int i = 0; i < kCount; i++) wide.at[i] += values[i];
    Wide::of(at<float>(sum.out, row, col)) = wide;
    return;
  }
  const int64_t carry = (row * sum.carry_stride) + col;
  Rounded rounded = sum.add ? Rounded::of(at(sum.out, row, col)) : Rounded{};
  Carries carries = sum.add && sum.read_carry ? Carries::of(sum.carry + carry) : Carries{};
  for (int i = 0; i < kCount; i++) {
    const float total = values[i] + tilemlp_carry_join(rounded.at[i], carries.at[i]);
    rounded.at[i] = Element(total);
    carries.at[i] = tilemlp_carry_split(total, rounded.at[i]);
  }
  Rounded::of(at(sum.out, row, col)) = rounded;
  if (sum.write_carry) Carries::of(sum.carry + carry) = carries;
}

/* What is added to a sum: an fp32 matrix, or zeros where its data is null. */
struct Addend {
  tilemlp_matrix matrix;
#if LAYER_BIAS
  const Element *bias = nullptr; /* added to every row, times bias_scale */
  float bias_scale = 0;
#endif
};

template <int kCount>
__global__ void __launch_bounds__(kPointwiseThreads, 2)
    merge_kernel(const tilemlp_sum sum, const Addend in) {
  for_my_elements(sum.out.rows, sum.out.cols / kCount, [&](int64_t row, int64_t nth) {
    using Wide = Vector<float, kCount>;
    const int64_t col = nth * kCount;
    Wide values = in.matrix.data ? Wide::of(at<float>(in.matrix, row, col)) : Wide{};
#if LAYER_BIAS
    if (in.bias) {
      for (int i = 0; i < kCount; i++) values.at[i] += in.bias_scale * float(in.bias[col + i]);
    }
#endif
    add_to_sum(sum, row, col, values.at);
  });
}

inline const char *merge(const tilemlp_queue *queue, const tilemlp_sum &sum, const Addend &in) {
  const tilemlp_matrix &out = sum.out;
  const bool chunks = lies_in_chunks(out.data, out.stride, out.cols) &&
                      lies_in_chunks(sum.carry, sum.carry_stride, out.cols) &&
                      lies_in_chunks(in.matrix.data, in.matrix.stride, out.cols);
  return launch(over_matrix(queue, out.rows, chunks ? out.cols / kChunk : out.cols, true),
                chunks ? merge_kernel<kChunk> : merge_kernel<1>, sum, in);
}

inline const char *round_into(const tilemlp_queue *queue, const tilemlp_sum *sum,
                              const tilemlp_matrix *in) {
  return merge(queue, *sum, Addend{*in});
}

} // namespace
