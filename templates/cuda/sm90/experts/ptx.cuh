/* The PTX instructions that only the experts' kernels use. */
#pragma once

#include "cuda/sm90/ptx.cuh"

namespace {
namespace ptx {

/* A box of one layer of a stack of matrices, for this block or for both. */
DEVICE void tma_load_layer(uint32_t to, const CUtensorMap *map, int inner, int outer, int layer,
                           uint32_t barrier, bool for_both) {
  if (for_both) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
                 "l"(map), "r"(inner), "r"(outer), "r"(layer), "r"(barrier), "h"(uint16_t{0b11})
                 : "memory");
  } else {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
                 "l"(map), "r"(inner), "r"(outer), "r"(layer), "r"(barrier)
                 : "memory");
  }
}

/* start + index * kBytes. Left to the compiler, that becomes a 64-bit product and a second shift.
 */
template <uint32_t kBytes> DEVICE const char *offset_by(const void *start, uint32_t index) {
  const char *address;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(index), "n"(kBytes), "l"(start));
  return address;
}

/* What does not exist is not read, and arrives as zeros. */
DEVICE void copy_16_bytes_or_zeros(uint32_t to, const void *from, bool exists) {
  asm volatile("{\n"
               ".reg .pred missing;\n"
               "setp.eq.u32 missing, %2, 0;\n"
               "cp.async.cg.shared.global.L2::256B [%0], [%1], 16, missing;\n"
               "}" ::"r"(to),
               "l"(from), "r"(uint32_t{exists})
               : "memory");
}

/* Makes this thread's arrival once its copies have landed, without waiting for them. */
DEVICE void arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

DEVICE void store_matrices_transposed(uint32_t row_address, uint4 fragments) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(fragments.x), "r"(fragments.y), "r"(fragments.z), "r"(fragments.w)
      : "memory");
}

} // namespace ptx
} // namespace
