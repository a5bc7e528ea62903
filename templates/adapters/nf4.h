/* What NF4's codes are worth, for C and CUDA alike. Each step rounds as bitsandbytes' does.
 *
 * The includer brings exact_product() and exact_sum(), which no compiler may fuse. */
#ifndef TILEMLP_ADAPTERS_NF4_H
#define TILEMLP_ADAPTERS_NF4_H

#include "bundle/kernels.h"
#include "tilemlp_carry.h"

/* The 16 levels of the format: quantiles of a normal distribution, scaled to reach -1 and 1. */
#define NF4_LEVELS                                                                                 \
  {-1.0F,                                                                                          \
   -0.6961928009986877F,                                                                           \
   -0.5250730514526367F,                                                                           \
   -0.39491748809814453F,                                                                          \
   -0.28444138169288635F,                                                                          \
   -0.18477343022823334F,                                                                          \
   -0.09105003625154495F,                                                                          \
   0.0F,                                                                                           \
   0.07958029955625534F,                                                                           \
   0.16093020141124725F,                                                                           \
   0.24611230194568634F,                                                                           \
   0.33791524171829224F,                                                                           \
   0.44070982933044434F,                                                                           \
   0.5626170039176941F,                                                                            \
   0.7229568362236023F,                                                                            \
   1.0F}

/* Both take the number of an element in the whole weight. */
TILEMLP_INLINE int nf4_code(const tilemlp_nf4_matrix *weight, uint64_t index) {
  return (weight->codes[index / 2] >> (index % 2 ? 0 : 4)) & 15;
}

TILEMLP_INLINE float nf4_scale(const tilemlp_nf4_matrix *weight, uint64_t index) {
  const tilemlp_nf4_scales *scales = &weight->scales;
  const uint64_t block = index / TILEMLP_NF4_BLOCK;
  if (!scales->nested_block) return ((const float *)scales->absmax)[block];
  const float level = scales->nested_code[((const uint8_t *)scales->absmax)[block]];
  return exact_sum(exact_product(level, scales->nested_absmax[block / TILEMLP_NF4_NESTED_BLOCK]),
                   *scales->offset);
}

#endif
