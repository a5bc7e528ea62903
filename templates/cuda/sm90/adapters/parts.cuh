/* Adds up the parts that a sweep's rectangles left in the staging, always in the same order. */
#pragma once

#include "cuda/common/sums.cuh"
#include "cuda/sm90/ptx.cuh"

namespace {

/* sum = `count` dense fp32 matrices of its own shape, one after another. */
struct Parts {
  tilemlp_sum sum;
  const float *first;
  uint32_t count, floats_each;

  DEVICE void add_up(uint32_t element) const {
    float total[] = {0};
#pragma unroll 8
    for (uint32_t nth = 0; nth < count; nth++) total[0] += first[(nth * floats_each) + element];
    const auto cols = static_cast<uint32_t>(sum.out.cols);
    add_to_sum(sum, element / cols, element % cols, total);
  }
};

struct AllParts {
  Parts list[TILEMLP_MAX_BATCH];
  int count;
};

constexpr int kPartsThreads = 512;

__global__ void __launch_bounds__(kPartsThreads, 4)
    parts_kernel(const __grid_constant__ AllParts all) {
  if constexpr (kHasWgmma) {
    ptx::wait_for_previous_grid();
    ptx::admit_next_grid();
    uint32_t element = (blockIdx.x * kPartsThreads) + threadIdx.x;
#pragma unroll 1
    for (int nth = 0; nth < all.count; nth++) {
      const Parts &parts = all.list[nth];
#pragma unroll 1
      for (; element < parts.floats_each; element += gridDim.x * kPartsThreads) {
        parts.add_up(element);
      }
      element -= parts.floats_each;
    }
  }
}

} // namespace
