/* The tensor cores' instructions, in the format of this layer's operands. */
#pragma once

#if LAYER_FP8
#include "cuda/sm90/fp8/format.cuh"
#else
#include "cuda/sm90/format.cuh"
#endif

namespace {
namespace ptx {

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/* Keeps the compiler from reading an accumulator before the wait that precedes this. */
DEVICE void pin(float &value) { asm volatile("" : "+f"(value)::"memory"); }

/* __byte_perm on accumulators. Casting them to integers instead makes the compiler copy them
 * between register types while a wgmma is in flight, which serialises the loop. */
template <uint32_t kPick> DEVICE uint32_t pick_bytes(float low, float high) {
  uint32_t picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "f"(low), "f"(high), "n"(kPick));
  return picked;
}

// clang-format off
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

#if LAYER_KERNEL_WIDTH == 128
DEFINE_WGMMA(128, "%64, %65", "%66", "%67, %68")
#elif LAYER_KERNEL_WIDTH == 192 || LAYER_ADDS_WIDTH
DEFINE_WGMMA(192, "%96, %97", "%98", "%99, %100")
#elif LAYER_KERNEL_WIDTH == 224
DEFINE_WGMMA(224, "%112, %113", "%114", "%115, %116")
#endif
DEFINE_WGMMA(256, "%128, %129", "%130", "%131, %132")
// clang-format on

} // namespace ptx
} // namespace
