/* The PTX instructions that only FP8 needs. */
#pragma once

#include "cuda/sm90/ptx.cuh"

namespace {
namespace ptx {

DEVICE void ordering_cluster_sync() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

/* These three are predicated, so that the arithmetic around them is scheduled as one block. */
DEVICE void copy_16_bytes_async_if(bool copies, uint32_t to, const void *from) {
  asm volatile("{\n"
               ".reg .pred copies;\n"
               "setp.ne.u32 copies, %2, 0;\n"
               "@copies cp.async.cg.shared.global.L2::256B [%0], [%1], 16;\n"
               "}" ::"r"(to),
               "l"(from), "r"(uint32_t{copies})
               : "memory");
}

DEVICE void store_if(bool stores, uint32_t *to, uint32_t value) {
  asm volatile("{\n"
               ".reg .pred stores;\n"
               "setp.ne.u32 stores, %2, 0;\n"
               "@stores st.global.b32 [%0], %1;\n"
               "}" ::"l"(to),
               "r"(value), "r"(uint32_t{stores}));
}

DEVICE void store_if(bool stores, uint4 *to, uint4 value) {
  asm volatile("{\n"
               ".reg .pred stores;\n"
               "setp.ne.u32 stores, %5, 0;\n"
               "@stores st.global.v4.b32 [%0], {%1, %2, %3, %4};\n"
               "}" ::"l"(to),
               "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "r"(uint32_t{stores}));
}

/* Adds its bytes to those that `barrier` expects. */
DEVICE void copy_bytes_async(uint32_t to, const void *from, uint32_t bytes, uint32_t barrier) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%3], %2;\n"
               "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(barrier)
               : "memory");
}

DEVICE float2 load_shared_floats(uint32_t from) {
  float2 two;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
               : "=f"(two.x), "=f"(two.y)
               : "r"(from)
               : "memory");
  return two;
}

DEVICE float load_from_block(const float *shared, uint32_t rank) {
  const uint32_t from = in_block(static_cast<uint32_t>(__cvta_generic_to_shared(shared)), rank);
  float value;
  asm volatile("ld.shared::cluster.f32 %0, [%1];" : "=f"(value) : "r"(from) : "memory");
  return value;
}

DEVICE uint4 load_matrices(uint32_t row_address) {
  uint4 fragments;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragments.x), "=r"(fragments.y), "=r"(fragments.z), "=r"(fragments.w)
               : "r"(row_address)
               : "memory");
  return fragments;
}

/* Of 8 x 8 halves of words, four lanes to a row. */
DEVICE uint32_t transpose(uint32_t halves) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(halves));
  return halves;
}

/* Four codes, the first in the lowest byte. Values beyond the range saturate. */
DEVICE uint32_t to_e4m3(float first, float second, float third, float fourth) {
  uint32_t codes;
  asm("{\n"
      ".reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high};\n"
      "}"
      : "=r"(codes)
      : "f"(first), "f"(second), "f"(third), "f"(fourth));
  return codes;
}

DEVICE float2 from_e4m3(uint16_t codes) {
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
  return __half22float2(bit_cast<__half2>(halves));
}

} // namespace ptx
} // namespace
