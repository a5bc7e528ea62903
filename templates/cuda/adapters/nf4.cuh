/* Widening NF4 weights into the workspace. */
#pragma once

#include "cuda/common/pointwise.cuh"

static DEVICE float exact_product(float a, float b) { return __fmul_rn(a, b); }

static DEVICE float exact_sum(float a, float b) { return __fadd_rn(a, b); }

#include "adapters/nf4.h"

namespace {

__constant__ const float kNf4Levels[] = NF4_LEVELS;

/* For any matrix: an element at a time. */
__global__ void __launch_bounds__(kPointwiseThreads, 2)
    widen_elements_kernel(const tilemlp_nf4_widening job) {
  for_my_elements(job.to.rows, job.to.cols, [&](int64_t row, int64_t col) {
    const uint64_t index = job.from.first + (row * job.from.stride) + col;
    const float level = kNf4Levels[nf4_code(&job.from, index)];
    *at(job.to, row, col) = Element(exact_product(level, nf4_scale(&job.from, index)));
  });
}

/* A scale is two dependent loads away, so a thread has several rows' loads in flight together. */
constexpr int kWidenRows = 4;

/* For a matrix in which each chunk's codes are one aligned word, and so have one scale. */
__global__ void __launch_bounds__(kPointwiseThreads, 2)
    widen_chunks_kernel(const tilemlp_nf4_widening job) {
  __shared__ float levels[16]; /* where threads can read different ones at once */
  const unsigned thread = (threadIdx.y * blockDim.x) + threadIdx.x;
  if (thread < 16) levels[thread] = kNf4Levels[thread];
  __syncthreads();

  const tilemlp_matrix &to = job.to;
  const auto widen = [&](int64_t nth, int64_t chunk) {
    const int64_t top = nth * kWidenRows;
    uint32_t codes[kWidenRows];
    float scales[kWidenRows];
#pragma unroll
    for (int r = 0; r < kWidenRows; r++) {
      const uint64_t index =
          job.from.first + (min(top + r, to.rows - 1) * job.from.stride) + (chunk * kChunk);
      codes[r] = *reinterpret_cast<const uint32_t *>(job.from.codes + (index / 2));
      scales[r] = nf4_scale(&job.from, index);
    }
#pragma unroll
    for (int r = 0; r < kWidenRows; r++) {
      const auto value = [&](int shift) {
        return exact_product(levels[(codes[r] >> shift) & 15], scales[r]);
      };
      Chunk values;
#pragma unroll
      for (int i = 0; i < kChunk; i += 2) values.set_pair(i, value((4 * i) + 4), value(4 * i));
      if (top + r < to.rows) store_chunk(at(to, top + r, chunk * kChunk), values);
    }
  };
  for_my_elements(ceil_div<int64_t>(to.rows, kWidenRows), to.cols / kChunk, widen);
}

inline const char *load_nf4_kernels() {
  TRY(load(widen_elements_kernel));
  return load(widen_chunks_kernel);
}

inline const char *widen_nf4(const tilemlp_queue *queue, const tilemlp_nf4_widening *job) {
  /* A fused kernel that overlaps the one before it reads the weights without waiting. */
  state_of(queue).fused_launches = 0;

  const tilemlp_matrix &to = job->to;
  const bool in_words = (job->from.first | job->from.stride | to.cols) % kChunk == 0 &&
                        reinterpret_cast<uintptr_t>(job->from.codes) % sizeof(uint32_t) == 0;
  if (!in_words) return launch(over_matrix(queue, to.rows, to.cols), widen_elements_kernel, *job);
  return launch(over_matrix(queue, ceil_div<int64_t>(to.rows, kWidenRows), to.cols / kChunk),
                widen_chunks_kernel, *job);
}

} // namespace
