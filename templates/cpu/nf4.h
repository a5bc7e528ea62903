/* Widening NF4 weights into the workspace. */
#ifndef TILEMLP_CPU_NF4_H
#define TILEMLP_CPU_NF4_H

#include "cpu/elements.h"
#include "cpu/pool.h"

TILEMLP_INLINE float exact_product(float a, float b) { return a * b; }

TILEMLP_INLINE float exact_sum(float a, float b) { return a + b; }

#include "adapters/nf4.h"

/* A block has only 16 values, so each is rounded once, and looked up. Blocks run on across rows. */
TILEMLP_INLINE void widen_nf4_row(const tilemlp_nf4_widening *job, int64_t row) {
  static const float levels[] = NF4_LEVELS;
  const tilemlp_nf4_matrix from = job->from;
  element *to = element_at(&job->to, row, 0);
  int64_t index = from.first + (row * from.stride);
  for (const int64_t end = index + job->to.cols; index < end;) {
    const float scale = nf4_scale(&from, (uint64_t)index);
    element values[16];
    for (int code = 0; code < 16; code++) values[code] = narrow(levels[code] * scale);
    const int64_t stop = least(end, ((index / TILEMLP_NF4_BLOCK) + 1) * TILEMLP_NF4_BLOCK);
    for (; index < stop; index++) *to++ = values[nf4_code(&from, (uint64_t)index)];
  }
}
SIMD_TASK(widen_nf4_rows, widen_nf4_row)

static const char *widen_nf4(const tilemlp_queue *queue, const tilemlp_nf4_widening *widening) {
  pool_run(queue->state, widen_nf4_rows, widening, widening->to.rows, widening->to.cols);
  return NULL;
}

#endif
