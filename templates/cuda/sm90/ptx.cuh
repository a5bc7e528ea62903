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

DEVICE void ordering_cluster_sync() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

DEVICE void wait_for_previous_grid() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}
DEVICE void admit_next_grid() {
  asm volatile("griddepcontrol.launch_dependents;");
}

template <int kCount> DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount> DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

/* ---- Barriers ---- */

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

DEVICE void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int kPending> DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

DEVICE void prefetch(const void *from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

DEVICE uint32_t load_shared_word(uint32_t from) {
  uint32_t word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(from) : "memory");
  return word;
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

/* Does not wait for the old values. */
DEVICE void add_to_global(float *to, float4 value) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(value.x),
               "f"(value.y), "f"(value.z), "f"(value.w)
               : "memory");
}

/* ---- FP8 ---- */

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

/* ---- Tensor cores ---- */

DEVICE void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/* Keeps the compiler from reading an accumulator before the wait that precedes this. */
DEVICE void pin(float &value) {
  asm volatile("" : "+f"(value)::"memory");
}

/* __byte_perm on accumulators. Casting them to integers instead makes the compiler copy them
 * between register types while a wgmma is in flight, which serialises the loop. */
template <uint32_t kPick> DEVICE uint32_t pick_bytes(float low, float high) {
  uint32_t picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "f"(low), "f"(high), "n"(kPick));
  return picked;
}

// clang-format off
#if LAYER_FP8
#define WGMMA_TYPES "k32.f32.e4m3.e4m3"
#define WGMMA_TRANSPOSES(operands) /* FP8 has none */
#elif LAYER_BF16
#define WGMMA_TYPES "k16.f32.bf16.bf16"
#define WGMMA_TRANSPOSES(operands) ", " operands
#else
#define WGMMA_TYPES "k16.f32.f16.f16"
#define WGMMA_TRANSPOSES(operands) ", " operands
#endif

#define NAMES_10(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define NAMES_128 NAMES_10() NAMES_10(1) NAMES_10(2) NAMES_10(3) NAMES_10(4) NAMES_10(5) "%60,%61,%62,%63"
#define NAMES_192 NAMES_128 ",%64,%65,%66,%67,%68,%69," NAMES_10(7) NAMES_10(8) "%90,%91,%92,%93,%94,%95"
#define NAMES_224 NAMES_192 ",%96,%97,%98,%99," NAMES_10(10) "%110,%111"
#define NAMES_256 NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

#define SUMS_4(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4((i) + 4), SUMS_4((i) + 8), SUMS_4((i) + 12)
#define SUMS_128 SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48)
#define SUMS_192 SUMS_128, SUMS_16(64), SUMS_16(80)
#define SUMS_224 SUMS_192, SUMS_16(96)
#define SUMS_256 SUMS_224, SUMS_16(112)

/* d (+)= left * right, 64 x n x 32 bytes. The other arguments number the operands that follow d's. */
#define DEFINE_WGMMA(n, descriptors, add_flag, transposes)                                         \
  template <bool kLeftKMajor, bool kRightKMajor>                                                   \
  DEVICE void wgmma(float (&d)[(n) / 2], uint64_t left, uint64_t right, bool add) {                \
    asm volatile("{\n.reg .pred add;\nsetp.ne.u32 add, " add_flag ", 0;\n"                         \
                 "wgmma.mma_async.sync.aligned.m64n" #n WGMMA_TYPES                                \
                 " {" NAMES_##n "}, " descriptors ", add, 1, 1" WGMMA_TRANSPOSES(transposes) ";\n}" \
                 : SUMS_##n                                                                        \
                 : "l"(left), "l"(right), "r"(uint32_t{add}), "n"(int{!kLeftKMajor}),              \
                   "n"(int{!kRightKMajor}));                                                       \
  }

DEFINE_WGMMA(128, "%64, %65", "%66", "%67, %68")
DEFINE_WGMMA(192, "%96, %97", "%98", "%99, %100")
DEFINE_WGMMA(224, "%112, %113", "%114", "%115, %116")
DEFINE_WGMMA(256, "%128, %129", "%130", "%131, %132")
// clang-format on

} // namespace ptx
} // namespace
