/* One wrapper per PTX instruction. Shared memory is addressed by its 32-bit offset. */
#pragma once

#include "cuda/common/chunk.cuh"

#include <cuda.h>

namespace {

/* Under any other target the fused kernels are empty, and the host never launches them. */
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWgmma = true;
#else
constexpr bool kHasWgmma = false;
#endif

namespace ptx {

/* ---- Clusters and grids ---- */

DEVICE uint32_t cluster_rank() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

/* Volatile, so that addresses made from it are not hoisted out of a loop that has no registers to
 * spare for them. */
DEVICE int lane() {
  int index;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(index));
  __builtin_assume(index >= 0 && index < 32);
  return index;
}

/* True in one lane of the warp. Under it the compiler knows that a single thread runs, and feeds
 * TMA straight from uniform registers. */
DEVICE bool elect() {
  uint32_t elected;
  asm volatile("{\n"
               ".reg .pred elected;\n"
               "elect.sync _|elected, 0xffffffff;\n"
               "selp.u32 %0, 1, 0, elected;\n"
               "}"
               : "=r"(elected));
  return elected;
}

/* The same place in another block's shared memory. */
DEVICE uint32_t in_block(uint32_t address, uint32_t rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

/* Orders nothing by itself, so it does not wait for stores in flight. */
DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

DEVICE void wait_for_previous_grid() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void admit_next_grid() { asm volatile("griddepcontrol.launch_dependents;"); }

template <int kCount> DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount> DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

/* ---- Barriers ---- */
#if !LAYER_EXPERTS

/* Two warps meet at named barrier 1. */
DEVICE void wait_for_other_warp() { asm volatile("barrier.sync 1, 64;"); }
DEVICE void wake_other_warp() { asm volatile("barrier.arrive 1, 64;"); }
#endif

DEVICE void barrier_init(uint32_t barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

DEVICE void barrier_wait(uint32_t barrier, uint32_t parity) {
  asm volatile("{\n"
               ".reg .pred done;\n"
               "again:\n"
               "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
               "@!done bra again;\n"
               "}" ::"r"(barrier),
               "r"(parity)
               : "memory");
}

/* Predicated, since a branch between two wgmmas costs more than the arrival. */
DEVICE void remote_arrive_if(bool arrives, uint32_t barrier) {
  asm volatile("{\n"
               ".reg .pred arrives;\n"
               "setp.ne.u32 arrives, %1, 0;\n"
               "@arrives mbarrier.arrive.shared::cluster.b64 _, [%0];\n"
               "}" ::"r"(barrier),
               "r"(uint32_t{arrives})
               : "memory");
}

DEVICE void arrive_expecting(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

DEVICE void remote_arrive_expecting(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(barrier),
               "r"(bytes)
               : "memory");
}

/* ---- Moving data ---- */

DEVICE void remote_store(uint32_t to, uint4 value, uint32_t barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
               " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
               "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "r"(barrier)
               : "memory");
}

DEVICE void tma_load(uint32_t to, const CUtensorMap *map, int inner, int outer, uint32_t barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
               "l"(map), "r"(inner), "r"(outer), "r"(barrier)
               : "memory");
}

/* Lands in both blocks of the cluster, and counts on each one's barrier. */
DEVICE void tma_multicast(uint32_t to, const CUtensorMap *map, int inner, int outer,
                          uint32_t barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
               "l"(map), "r"(inner), "r"(outer), "r"(barrier), "h"(uint16_t{0b11})
               : "memory");
}

DEVICE void copy_16_bytes_async(uint32_t to, const void *from) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(to), "l"(from)
               : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending> DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

DEVICE void prefetch(const void *from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

#if LAYER_BIAS || LAYER_FP8
DEVICE uint32_t load_shared_word(uint32_t from) {
  uint32_t word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(from) : "memory");
  return word;
}
#endif

DEVICE uint4 load_shared(uint32_t from) {
  uint4 value;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "r"(from)
               : "memory");
  return value;
}

DEVICE void store_matrices(uint32_t row_address, uint4 fragments) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(fragments.x), "r"(fragments.y), "r"(fragments.z), "r"(fragments.w)
      : "memory");
}

/* Does not wait for the old values. */
DEVICE void add_to_global(float *to, float4 value) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(value.x),
               "f"(value.y), "f"(value.z), "f"(value.w)
               : "memory");
}

} // namespace ptx
} // namespace
