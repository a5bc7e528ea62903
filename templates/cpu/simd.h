/* One loop, compiled for each instruction set and chosen at run time. */
#ifndef TILEMLP_CPU_SIMD_H
#define TILEMLP_CPU_SIMD_H

#include "tilemlp_carry.h"

/* A call left in a loop would keep it scalar, and on the baseline instruction set. */
#undef TILEMLP_INLINE
#define TILEMLP_INLINE static inline __attribute__((always_inline, unused))

/* Loops pass over a row in strips of this many fp32 values, which stay in L1. */
enum { STRIP = 256 };

TILEMLP_INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

#define SIMD_VERSION(name, loop)                                                                   \
  static void name(const void *job, int64_t begin, int64_t end) {                                  \
    for (int64_t item = begin; item < end; item++) loop(job, item);                                \
  }

/* Defines `task(job, begin, end)`, which calls the inline `loop(job, item)` for each item. This is
 * target_clones by hand: its ifuncs work neither on musl nor under ThreadSanitizer. */
#ifdef __x86_64__
#define SIMD_TASK(task, loop)                                                                      \
  SIMD_VERSION(task##_baseline, loop)                                                              \
  __attribute__((target("avx2"))) SIMD_VERSION(task##_avx2, loop)                                  \
      __attribute__((target("avx512bw,avx512vl"))) SIMD_VERSION(                                   \
          task##_avx512, loop) static void task(const void *job, int64_t begin, int64_t end) {     \
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {                \
      task##_avx512(job, begin, end);                                                              \
    } else if (__builtin_cpu_supports("avx2")) {                                                   \
      task##_avx2(job, begin, end);                                                                \
    } else {                                                                                       \
      task##_baseline(job, begin, end);                                                            \
    }                                                                                              \
  }
#else
#define SIMD_TASK(task, loop) SIMD_VERSION(task, loop)
#endif

#endif
