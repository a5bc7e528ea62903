/* The library path's activation, as a pass of its own. */
#pragma once

#include "cuda/common/activate.cuh"
#include "cuda/common/pointwise.cuh"

namespace {

/* Rows in the workspace are padded to whole chunks, so a ragged last chunk is stored whole. */
template <bool kBackward>
__global__ void __launch_bounds__(kPointwiseThreads) activate_kernel(const tilemlp_pointwise p) {
  for_my_elements(p.rows, ceil_div<int64_t>(p.units, kChunk), [&](int64_t row, int64_t chunk) {
    const int64_t unit = chunk * kChunk;
    Pre pre;
    pre.load(p.pre, row, unit, p.units - unit);
    if constexpr (kBackward) {
#if !LAYER_EXPERTS
      store_activation_grad(p, row, unit, pre, load_chunk(at(p.value_grad, row, unit)));
#endif
    } else {
      store_chunk(at(p.value, row, unit), activate(pre));
    }
  });
}

template <bool kBackward>
const char *activate_pointwise(const tilemlp_queue *queue, const tilemlp_pointwise *p) {
  return launch(over_matrix(queue, p->rows, ceil_div<int64_t>(p->units, kChunk), true),
                activate_kernel<kBackward>, *p);
}

} // namespace
