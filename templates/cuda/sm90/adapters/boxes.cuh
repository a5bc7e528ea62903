/* How adapters' operands reach the tensor cores. They have 16 bits even in an FP8 layer, so they
 * lie as sm90/format.cuh says, whatever the bundle's Format is.
 *
 * TMA reads zeros past the end of the rank, so no kernel needs to know it exactly. */
#pragma once

#include "adapters/mask.h"
#include "cuda/sm90/epilogue.cuh"

namespace {

/* A rank is taken in slices of this many indices, and each wgmma sums a part of 16. */
constexpr int kPartDepth = 16;
constexpr int kRankSlice = LAYER_MAX_RANK <= 16 ? 16 : (LAYER_MAX_RANK <= 32 ? 32 : 64);

/* A box of a factor has a row for each index of one slice. */
constexpr int kBoxRowBytes = kBoxBytes / kBox, kFactorBoxBytes = kRankSlice * kBoxRowBytes;

inline const char *map_16_bit(const tilemlp_queue *queue, const tilemlp_matrix &m, int box_rows,
                              CUtensorMap *map) {
  const cuuint64_t extents[] = {static_cast<cuuint64_t>(m.cols), static_cast<cuuint64_t>(m.rows)};
  const cuuint64_t stride_bytes = m.stride * sizeof(Element);
  const cuuint32_t box[] = {kBox, static_cast<cuuint32_t>(box_rows)};
  const cuuint32_t dense[] = {1, 1};
  const CUresult result = state_of(queue).encode_tensor_map(
      map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, m.data, extents, &stride_bytes, box, dense,
      CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? nullptr : "the driver refused an adapter's tensor map";
}

/* wgmma's name for one part of a box, or of a factor's boxes side by side. */
template <bool kKMajor> DEVICE uint64_t describe_16_bit(uint32_t box, int part) {
  constexpr uint32_t kHigh = (1U << 30) | (1024 >> 4);
  constexpr uint32_t kApart = kKMajor ? 16 : kFactorBoxBytes;
  constexpr uint32_t kPartBytes = kPartDepth * (kKMajor ? sizeof(Element) : kBoxRowBytes);
  const uint32_t low = ((box & 0x3ffff) >> 4) + ((kApart >> 4) << 16) + (part * (kPartBytes >> 4));
  return (uint64_t{kHigh} << 32) | low;
}

namespace ptx {

#if LAYER_BF16
#define THIN_TYPES "k16.f32.bf16.bf16"
#else
#define THIN_TYPES "k16.f32.f16.f16"
#endif

// clang-format off
#define NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define NAMES_32 NAMES_10() "%10,%11,%12,%13,%14,%15"
#define NAMES_64 NAMES_10() NAMES_10(1) NAMES_10(2) "%30,%31"

/* d (+)= left * right, 64 x n x 16. The other arguments are as for DEFINE_WGMMA. */
#define DEFINE_THIN_WGMMA(n, descriptors, add_flag, transposes, ...)                               \
  template <bool kLeftKMajor, bool kRightKMajor>                                                   \
  DEVICE void thin_wgmma(float (&d)[(n) / 2], uint64_t left, uint64_t right, bool add) {           \
    asm volatile("{\n.reg .pred add;\nsetp.ne.u32 add, " add_flag ", 0;\n"                         \
                 "wgmma.mma_async.sync.aligned.m64n" #n THIN_TYPES                                 \
                 " {" NAMES_##n "}, " descriptors ", add, 1, 1, " transposes ";\n}"                \
                 : __VA_ARGS__                                                                     \
                 : "l"(left), "l"(right), "r"(uint32_t{add}), "n"(int{!kLeftKMajor}),              \
                   "n"(int{!kRightKMajor}));                                                       \
  }

DEFINE_THIN_WGMMA(16, "%8, %9", "%10", "%11, %12", SUMS_4(0), SUMS_4(4))
DEFINE_THIN_WGMMA(32, "%16, %17", "%18", "%19, %20", SUMS_16(0))
DEFINE_THIN_WGMMA(64, "%32, %33", "%34", "%35, %36", SUMS_16(0), SUMS_16(16))
#if LAYER_KERNEL_WIDTH == 128
DEFINE_THIN_WGMMA(128, "%64, %65", "%66", "%67, %68", SUMS_128)
#elif LAYER_KERNEL_WIDTH == 192
DEFINE_THIN_WGMMA(192, "%96, %97", "%98", "%99, %100", SUMS_192)
#elif LAYER_KERNEL_WIDTH == 224
DEFINE_THIN_WGMMA(224, "%112, %113", "%114", "%115, %116", SUMS_224)
#endif
DEFINE_THIN_WGMMA(256, "%128, %129", "%130", "%131, %132", SUMS_256)
// clang-format on

} // namespace ptx

/* sums (+)= the first kParts parts of two boxes, multiplied. */
template <int kParts, bool kLeftKMajor, bool kRightKMajor, int kCount>
DEVICE void multiply_boxes(float (&sums)[kCount], uint32_t left, uint32_t right, bool add) {
#pragma unroll
  for (int part = 0; part < kParts; part++) {
    ptx::thin_wgmma<kLeftKMajor, kRightKMajor>(sums, describe_16_bit<kLeftKMajor>(left, part),
                                               describe_16_bit<kRightKMajor>(right, part),
                                               add || part > 0);
  }
}

template <int kCount> DEVICE void pin_all(float (&sums)[kCount]) {
#pragma unroll
  for (float &sum : sums) ptx::pin(sum);
}

/* Whether dropout keeps the first or the second column of a pair, given the pair's mask_bits(). */
DEVICE bool keeps(const tilemlp_mask &mask, uint32_t bits, int which) {
  return (which ? bits >> 16 : bits & 0xffffU) >= mask.threshold;
}

} // namespace
