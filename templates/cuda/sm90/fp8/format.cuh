/* FP8 operands: a box is 64 x 128 codes, in pieces that already lie as wgmma wants them.
 *
 * A piece is 8 rows by 16 codes. A slab is 8 rows of a copy, as one piece after another. */
#pragma once

#include "cuda/sm90/box.cuh"

#define WGMMA_TYPES "k32.f32.e4m3.e4m3"
#define WGMMA_TRANSPOSES(operands) /* FP8 has none */

namespace {

constexpr int kAlignment = TILEMLP_FP8_ALIGNMENT, kSlab = TILEMLP_FP8_SLAB;

struct Format {
  static constexpr int kStepDepth = 2 * kBox; /* the terms of a sum in one box */

  /* The shared memory for the scales of each of an item's columns, and rows. */
  static constexpr int kBytesPerCol = 4, kBytesPerRow = 4;

  /* The fields of wgmma's descriptor, and the distance between the four parts of a step. */
  static constexpr uint32_t kSwizzle = 0;
  static DEVICE constexpr uint32_t leading_bytes(bool /*k_major*/) { return 128; }
  static DEVICE constexpr uint32_t part_bytes(bool /*k_major*/) { return 256; }

  /* TMA sees a slab as one row, and in words, since a box may be only 256 elements wide. */
  static constexpr int kWordsPerTerm = kSlab / 4;

  static TensorLayout layout(cuuint64_t inner, cuuint64_t outer, cuuint64_t stride) {
    const cuuint64_t depth = ceil_div<cuuint64_t>(inner, kAlignment) * kAlignment;
    return {CU_TENSOR_MAP_DATA_TYPE_UINT32,
            CU_TENSOR_MAP_SWIZZLE_NONE,
            {depth * kWordsPerTerm, ceil_div<cuuint64_t>(outer, kSlab)},
            stride * kSlab,
            {kStepDepth * kWordsPerTerm, kBox / kSlab}};
  }

  /* TMA's coordinates of the box that starts at term `k` of row `across`. */
  static DEVICE int inner(bool /*k_major*/, int k, int /*across*/) { return k * kWordsPerTerm; }
  static DEVICE int outer(bool /*k_major*/, int /*k*/, int across) { return across / kSlab; }
};

} // namespace
