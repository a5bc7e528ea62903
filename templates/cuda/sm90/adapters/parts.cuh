/* Adds up the parts that a sweep's rectangles left in the staging, always in the same order. */
#pragma once

#include "cuda/common/sums.cuh"
#include "cuda/sm90/ptx.cuh"

namespace {

/* sum = scale * `count` dense fp32 matrices of its own shape, which lie one after another. */
struct Parts {
  static constexpr int kAtOnce = 4; /* elements for each thread, if `in_chunks` */

  tilemlp_sum sum;
  float *first;
  float scale;
  uint32_t count, floats_each;
  bool in_chunks;

  __host__ DEVICE uint32_t threads() const {
    return in_chunks ? floats_each / kAtOnce : floats_each;
  }

  template <int kCount> DEVICE void add_up(uint32_t thread) const {
    const uint32_t element = thread * kCount;
    float totals[kCount] = {};
#pragma unroll 8
    for (uint32_t nth = 0; nth < count; nth++) {
      const auto part = Vector<float, kCount>::of(first + ((nth * floats_each) + element));
#pragma unroll
      for (int i = 0; i < kCount; i++) totals[i] += part.at[i];
    }
#pragma unroll
    for (float &total : totals) total = __fmul_rn(total, scale);
    const auto cols = static_cast<uint32_t>(sum.out.cols);
    add_to_sum(sum, element / cols, element % cols, totals);
  }
};

struct AllParts {
  Parts list[TILEMLP_MAX_BATCH];
  int count;
};

constexpr int kPartsThreads = 512;

__global__ void __launch_bounds__(kPartsThreads, 2)
    parts_kernel(const __grid_constant__ AllParts all) {
  if constexpr (kHasWgmma) {
    ptx::wait_for_previous_grid();
    ptx::admit_next_grid();
    uint32_t thread = (blockIdx.x * kPartsThreads) + threadIdx.x;
#pragma unroll 1
    for (int nth = 0; nth < all.count; nth++) {
      const Parts &parts = all.list[nth];
#pragma unroll 1
      for (; thread < parts.threads(); thread += gridDim.x * kPartsThreads) {
        parts.in_chunks ? parts.add_up<Parts::kAtOnce>(thread) : parts.add_up<1>(thread);
      }
      thread -= parts.threads();
    }
  }
}

} // namespace
