/* The kernels without a product: the library path's activation, and sums on both paths. */
#pragma once

#include "cuda/common/activate.cuh"
#include "cuda/common/launch.cuh"

#include <algorithm>

namespace {

constexpr int kPointwiseThreads = 256;

/* Threads in x take a column each; those in y share the rows, and step over them. */
inline cudaLaunchConfig_t over_matrix(const tilemlp_queue *queue, int64_t rows, int64_t cols) {
  int64_t width = kPointwiseThreads;
  while (width / 2 >= cols) width /= 2;
  const int64_t height = kPointwiseThreads / width;
  const int64_t across = ceil_div(cols, width);
  const int64_t enough = ceil_div(int64_t{64} * state_of(queue).multiprocessors, across);
  return launch_config(queue, dim3(across, std::min(ceil_div(rows, height), enough)),
                       dim3(width, height));
}

template <class Body> DEVICE void for_my_rows(int64_t rows, int64_t cols, Body body) {
  const int64_t col = (int64_t{blockIdx.x} * blockDim.x) + threadIdx.x;
  if (col >= cols) return;
  const int64_t step = int64_t{gridDim.y} * blockDim.y;
  for (int64_t row = (blockIdx.y * blockDim.y) + threadIdx.y; row < rows; row += step)
    body(row, col);
}

/* Rows in the workspace are padded to whole chunks, so a ragged last chunk is stored whole. */
template <bool kBackward> __global__ void activate_kernel(const tilemlp_pointwise p) {
  for_my_rows(p.rows, ceil_div<int64_t>(p.units, kChunk), [&](int64_t row, int64_t chunk) {
    const int64_t unit = chunk * kChunk;
    Pre pre;
    pre.load(p.pre, row, unit, p.units - unit);
    if constexpr (kBackward) {
      store_activation_grad(p, row, unit, pre, load_chunk(at(p.value_grad, row, unit)));
    } else {
      store_chunk(at(p.value, row, unit), activate(pre));
    }
  });
}

template <bool kBackward>
const char *activate_pointwise(const tilemlp_queue *queue, const tilemlp_pointwise *p) {
  return launch(over_matrix(queue, p->rows, ceil_div<int64_t>(p->units, kChunk)),
                activate_kernel<kBackward>, *p);
}

DEVICE void add_to_sum(const tilemlp_sum &sum, int64_t row, int64_t col, float value) {
  if (sum.fp32) {
    float *out = at<float>(sum.out, row, col);
    *out = sum.add ? *out + value : value;
    return;
  }
  Element *out = at(sum.out, row, col);
  const int64_t carry = (row * sum.carry_stride) + col;
  if (sum.add) {
    value += tilemlp_carry_join(float(*out), sum.read_carry ? sum.carry[carry] : 0, LAYER_DTYPE);
  }
  const Element rounded(value);
  *out = rounded;
  if (sum.write_carry) sum.carry[carry] = tilemlp_carry_split(value, float(rounded), LAYER_DTYPE);
}

/* sum = in + bias_scale * bias, where either may be missing. */
__global__ void merge_kernel(const tilemlp_sum sum, const tilemlp_matrix in, const Element *bias,
                             float bias_scale) {
  for_my_rows(sum.out.rows, sum.out.cols, [&](int64_t row, int64_t col) {
    const float value = in.data ? *at<float>(in, row, col) : 0.0F;
    add_to_sum(sum, row, col, bias ? value + (bias_scale * float(bias[col])) : value);
  });
}

inline const char *merge(const tilemlp_queue *queue, const tilemlp_sum &sum,
                         const tilemlp_matrix &in, const void *bias, float bias_scale) {
  return launch(over_matrix(queue, sum.out.rows, sum.out.cols), merge_kernel, sum, in,
                static_cast<const Element *>(bias), bias_scale);
}

inline const char *settle(const tilemlp_queue *queue, const tilemlp_sum *sum,
                          const tilemlp_matrix *in) {
  return merge(queue, *sum, *in, nullptr, 0);
}

/* A block owns a strip of columns from top to bottom, so the order of additions is fixed. */
constexpr int kStripChunks = 2, kStripRows = 512, kStripCols = kStripChunks * kChunk;

__global__ void __launch_bounds__(kStripChunks *kStripRows)
    sum_columns_kernel(const tilemlp_sum sum, const tilemlp_matrix in, float scale) {
  __shared__ float partial[kStripRows][kStripCols + 1];
  const int64_t first = int64_t{blockIdx.x} * kStripCols;
  const int64_t col = first + (int64_t{threadIdx.x} * kChunk);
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
    add_to_sum(sum, 0, col + i, scale * mine[i]);
  }
}

inline const char *sum_columns(const tilemlp_queue *queue, const tilemlp_sum *sum,
                               const tilemlp_matrix *in, float scale) {
  const dim3 grid(ceil_div<int64_t>(in->cols, kStripCols));
  return launch(launch_config(queue, grid, dim3(kStripChunks, kStripRows)), sum_columns_kernel,
                *sum, *in, scale);
}

} // namespace
