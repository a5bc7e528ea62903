/* 16-bit operands: a box is 64 x 64 elements under the 128-byte swizzle, whichever way it lies. An
 * operand is K-major if the direction that is summed over is the contiguous one. */
#pragma once

#include "cuda/sm90/box.cuh"

namespace {

#if LAYER_BF16
#define WGMMA_TYPES "k16.f32.bf16.bf16"
#else
#define WGMMA_TYPES "k16.f32.f16.f16"
#endif
#define WGMMA_TRANSPOSES(operands) ", " operands

struct Format {
  static constexpr int kStepDepth = kBox; /* the terms of a sum in one box */

  /* The shared memory that an epilogue may use for each of an item's columns, and rows. */
  static constexpr int kBytesPerCol = 2, kBytesPerRow = 0;

  /* The fields of wgmma's descriptor, and the distance between the four parts of a step. */
  static constexpr uint32_t kSwizzle = 1U << 30;
  static DEVICE constexpr uint32_t leading_bytes(bool k_major) { return k_major ? 16 : kBoxBytes; }
  static DEVICE constexpr uint32_t part_bytes(bool k_major) { return k_major ? 32 : 2048; }

  static TensorLayout layout(cuuint64_t inner, cuuint64_t outer, cuuint64_t stride) {
    return {CU_TENSOR_MAP_DATA_TYPE_UINT16,
            CU_TENSOR_MAP_SWIZZLE_128B,
            {inner, outer},
            stride * sizeof(Element),
            {kBox, kBox}};
  }

  /* TMA's coordinates of the box that starts at term `k` of row or column `across`. */
  static DEVICE int inner(bool k_major, int k, int across) { return k_major ? k : across; }
  static DEVICE int outer(bool k_major, int k, int across) { return k_major ? across : k; }
};

} // namespace
