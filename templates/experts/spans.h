/* An expert's part in a tile of routed rows, and in its gradient. For C and CUDA alike. */
#ifndef TILEMLP_EXPERTS_SPANS_H
#define TILEMLP_EXPERTS_SPANS_H

#include "bundle/kernels.h"

#ifdef __CUDACC__
#define EVERYWHERE static __host__ __device__ __forceinline__
#else
#define EVERYWHERE static inline
#endif

#if LAYER_FP32
enum { ELEMENT_BYTES = 4 };
#else
enum { ELEMENT_BYTES = 2 };
#endif

/* An index out of range counts as one more expert, which has no weights. */
EVERYWHERE int bucket_of(int32_t index) {
  return index >= 0 && index < LAYER_EXPERTS ? index : LAYER_EXPERTS;
}

/* NOLINTNEXTLINE(misc-use-internal-linkage): C has no namespaces */
typedef struct expert_span {
  int first, count;   /* its rows in the tile */
  bool reached;       /* the tile writes its gradient */
  bool opens, closes; /* it has no rows before the tile, and none after */
} expert_span;

/* An expert without rows has a gradient too. The tile where its rows would start reaches it, or
 * else the last tile does. */
EVERYWHERE expert_span span_of(const tilemlp_routing *routing, const int32_t *starts, int expert) {
  const int top = (int)routing->rows.start;
  const int bottom = top + (int)routing->rows.count;
  const int begin = starts[expert];
  const int end = starts[expert + 1];
  expert_span span;
  span.opens = begin >= top;
  span.closes = end <= bottom;
  span.reached = (span.opens || end > top) && (begin < bottom || bottom == (int)routing->all_rows);
  span.first = span.opens ? begin : top;
  span.count = span.reached ? (span.closes ? end : bottom) - span.first : 0;
  return span;
}

/* What a span adds to, given the first expert's gradient as the caller has it. */
EVERYWHERE tilemlp_sum expert_sum(tilemlp_sum sum, const tilemlp_group *group, int expert,
                                  bool opens, bool closes, int carry_slot) {
  const int64_t offset = expert * group->stride;
  sum.out.data = (char *)sum.out.data + (offset * (sum.fp32 ? 4 : ELEMENT_BYTES));
  sum.add = sum.add || !opens;
  if (sum.carry) {
    sum.carry += offset;
    sum.read_carry = sum.add;
  } else if (!sum.fp32 && !(opens && closes)) {
    sum.carry_stride = group->carries.stride;
    sum.carry = (int8_t *)group->carries.data + (carry_slot * (sum.carry_stride / 2));
    sum.read_carry = !opens;
    sum.write_carry = !closes;
  }
  return sum;
}

/* What a tile adds to for one token, whose rows it `opens` or `closes`. */
EVERYWHERE tilemlp_sum token_sum(const tilemlp_combine *job, bool opens, bool closes) {
  tilemlp_sum sum = job->sum;
  const bool started = !(job->first && opens);
  sum.add = sum.add || started;
  sum.carry = job->carry;
  sum.carry_stride = LAYER_HIDDEN;
  sum.read_carry = started && !sum.fp32;
  sum.write_carry = !(job->last && closes) && !sum.fp32;
  return sum;
}

#endif
