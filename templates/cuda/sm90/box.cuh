/* A box is what one TMA load brings to shared memory: 64 rows of 128 bytes.
 *
 * How an operand lies in memory and in a box is a trait named Format, of which a bundle has one. */
#pragma once

#include "cuda/sm90/ptx.cuh"

namespace {

constexpr int kBox = 64, kBoxBytes = kBox * 128;

/* A matrix as TMA sees it. Pairs give the contiguous direction first. */
struct TensorLayout {
  CUtensorMapDataType type;
  CUtensorMapSwizzle swizzle;
  cuuint64_t extents[2], stride_bytes;
  cuuint32_t box[2];
};

} // namespace
