/* Passes over the routed rows that only the library path makes: it copies their tokens out of x or
 * dy, and takes the activation's derivative. The fused kernels do both as they multiply. */
#pragma once

#include "cuda/common/activate.cuh"
#include "cuda/experts/warps.cuh"

namespace {

/* A Piece is a chunk, or one element where the rows are not aligned. */
template <class Piece>
__global__ void __launch_bounds__(kPointwiseThreads)
    gather_kernel(const tilemlp_routing routing, const Element *source) {
  constexpr int kPieces = LAYER_HIDDEN * sizeof(Element) / sizeof(Piece);
  for_my_rows(routing.rows.count, [&](int row, int lane) {
    const int64_t token = token_of(routing.choices[routing.rows.start + row]);
    const auto *__restrict__ from =
        reinterpret_cast<const Piece *>(source + (token * LAYER_HIDDEN));
    auto *__restrict__ to = reinterpret_cast<Piece *>(at(routing.space, row, 0));
#pragma unroll 4
    for (int i = lane; i < kPieces; i += kLanes) to[i] = from[i];
  });
}

inline const char *gather(const tilemlp_queue *queue, const tilemlp_routing *routing,
                          const void *from) {
  const bool in_chunks = moves_in_chunks(from);
  return launch(over_rows(queue, routing->rows.count),
                in_chunks ? gather_kernel<Chunk> : gather_kernel<Element>, *routing,
                static_cast<const Element *>(from));
}

/* Leaves a row's whole dot product in its first part. */
__global__ void __launch_bounds__(kPointwiseThreads)
    weighted_grad_kernel(const tilemlp_pointwise p) {
  for_my_rows(p.rows, [&](int row, int lane) {
    Weighing weighing{p.row_weights[row]};
    for (int64_t unit = int64_t{lane} * kChunk; unit < p.units; unit += int64_t{kLanes} * kChunk) {
      Pre pre;
      pre.load(p.pre, row, unit, p.units - unit);
      const Chunk value_grad = load_chunk(at(p.value_grad, row, unit));
      weighing.units = static_cast<int>(min(p.units - unit, int64_t{kChunk}));
      store_activation_grad(p, row, unit, pre, value_grad, weighing);
    }
    const float dot = sum_of_lanes(weighing.dot);
    if (p.dots.data && lane == 0) *at<float>(p.dots, row, 0) = dot;
  });
}

inline const char *weighted_activate_grad(const tilemlp_queue *queue, const tilemlp_pointwise *p) {
  return launch(over_rows(queue, p->rows), weighted_grad_kernel, *p);
}

} // namespace
