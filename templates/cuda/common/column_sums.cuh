/* The sums of a matrix's columns, which are a bias's gradient.
 *
 * A block adds up a strip of columns. A tall, narrow matrix has too few strips to fill the card, so
 * its rows are dealt into bands, whose sums go to the staging and are added up by a second launch.
 * Sizes alone fix the order of the additions. */
#pragma once

#include "cuda/common/sums.cuh"

namespace {

constexpr int kStripChunks = 8, kStripRows = 64, kStripCols = kStripChunks * kChunk;

/* Two blocks this large keep a multiprocessor's loads busy, and cards have about 128 of those. */
constexpr int kEnoughStrips = 256;

/* The fused kernels have counters at the start of the staging. */
constexpr int64_t kBandsOffset = 256;

/* Adds every `step`th row from `row` on to `totals`, for the chunk at `col`, while there are
 * kAtOnce of them left. Those are all loaded before the first is used. */
template <class T, int kAtOnce>
DEVICE void add_chunks(const tilemlp_matrix &in, int64_t &row, int64_t step, int64_t col,
                       float (&totals)[kChunk]) {
  for (; row + ((kAtOnce - 1) * step) < in.rows; row += kAtOnce * step) {
    Vector<T, kChunk> chunks[kAtOnce];
#pragma unroll
    for (int n = 0; n < kAtOnce; n++) {
      chunks[n] = Vector<T, kChunk>::of(at<T>(in, row + (n * step), col));
    }
#pragma unroll
    for (int n = 0; n < kAtOnce; n++) {
      for (int i = 0; i < kChunk; i++) totals[i] += float(chunks[n].at[i]);
    }
  }
}

/* Likewise for all those rows, with the same order of additions, wherever they lie and end. */
template <class T>
DEVICE void add_elements(const tilemlp_matrix &in, int64_t row, int64_t step, int64_t col,
                         float (&totals)[kChunk]) {
  for (; row < in.rows; row += step) {
    for (int i = 0; i < kChunk; i++) {
      if (col + i < in.cols) totals[i] += float(*at<T>(in, row, col + i));
    }
  }
}

/* Each row of `sum` takes one band of `in`, whose elements are of type T. A thread has up to
 * kBytes on their way. */
template <class T, int kBytes>
DEVICE void sum_strips(const tilemlp_sum &sum, const tilemlp_matrix &in, float scale, bool whole) {
  __shared__ float partial[kStripRows][kStripCols + 1];
  const int64_t bands = sum.out.rows;
  const auto strips = ceil_div<int64_t>(in.cols, kStripCols);
  for (int64_t item = blockIdx.x; item < bands * strips; item += gridDim.x) {
    const int64_t band = item / strips;
    const int64_t left = item % strips * kStripCols;
    int64_t row = (band * kStripRows) + threadIdx.y;
    const int64_t col = left + (int64_t{threadIdx.x} * kChunk);
    float totals[kChunk] = {};
    if (whole && col < in.cols) {
      add_chunks<T, kBytes / sizeof(Vector<T, kChunk>)>(in, row, bands * kStripRows, col, totals);
      add_chunks<T, 2>(in, row, bands * kStripRows, col, totals);
    }
    add_elements<T>(in, row, bands * kStripRows, col, totals);
    for (int i = 0; i < kChunk; i++) partial[threadIdx.y][(threadIdx.x * kChunk) + i] = totals[i];
    __syncthreads();

    const unsigned mine = (threadIdx.y * kStripChunks) + threadIdx.x;
    if (mine < kStripCols && left + mine < in.cols) {
      float total[1] = {};
      for (const auto &one_row : partial) total[0] += one_row[mine];
      total[0] *= scale;
      add_to_sum(sum, band, left + mine, total);
    }
    __syncthreads();
  }
}

template <class T>
__global__ void __launch_bounds__(kStripChunks *kStripRows, 2)
    sum_columns_kernel(const tilemlp_sum sum, const tilemlp_matrix in, float scale, bool whole) {
  sum_strips<T, 128>(sum, in, scale, whole);
}

template <class T>
const char *sum_bands(const tilemlp_queue *queue, const tilemlp_sum &sum, const tilemlp_matrix &in,
                      float scale) {
  const int64_t items = sum.out.rows * ceil_div<int64_t>(in.cols, kStripCols);
  return launch({queue, dim3(blocks_allowed(queue, items)), dim3(kStripChunks, kStripRows)},
                sum_columns_kernel<T>, sum, in, scale, lies_in_chunks(in.data, in.stride, in.cols));
}

inline const char *sum_columns(const tilemlp_queue *queue, const tilemlp_column_sum *job) {
  const tilemlp_matrix &in = job->in;
  const int64_t room = (queue->staging_bytes - kBandsOffset) / int64_t{sizeof(float)};
  const int64_t bands = std::min({kEnoughStrips / ceil_div<int64_t>(in.cols, kStripCols),
                                  in.rows / (int64_t{8} * kStripRows), room / in.cols});
  if (bands < 2) return sum_bands<Element>(queue, job->sum, in, job->scale);
  tilemlp_sum staged{};
  staged.out = {static_cast<char *>(queue->staging) + kBandsOffset, bands, in.cols, in.cols, false};
  staged.fp32 = true;
  TRY(sum_bands<Element>(queue, staged, in, 1));
  return sum_bands<float>(queue, job->sum, staged.out, job->scale);
}

} // namespace
