/* The activation and its derivative on eight units of one token. The fused epilogues and the
 * library path's pointwise kernels both come here. */
#pragma once

#include "cuda/common/chunk.cuh"

namespace {

/* How many values a unit has before the activation. */
#if LAYER_PROJECTIONS == 2 || LAYER_PAIRED
constexpr int kSides = 2;
#else
constexpr int kSides = 1;
#endif

/* The activation's inputs for eight units, or their gradients. set_pair sets units i and i + 1. */
struct Pre {
  Chunk chunks[kSides];

#if LAYER_PAIRED
  /* Gate and up alternate, as they do in memory. */
  DEVICE float gate(int i) const { return chunks[i / 4][i % 4 * 2]; }
  DEVICE float up(int i) const { return chunks[i / 4][(i % 4 * 2) + 1]; }

  DEVICE void set_pair(int i, const float (&gate)[2], const float (&up)[2]) {
    chunks[i / 4].set_pair(i % 4 * 2, gate[0], up[0]);
    chunks[i / 4].set_pair((i % 4 * 2) + 2, gate[1], up[1]);
  }
#elif LAYER_PROJECTIONS == 2
  DEVICE float gate(int i) const { return chunks[0][i]; }
  DEVICE float up(int i) const { return chunks[1][i]; }

  DEVICE void set_pair(int i, const float (&gate)[2], const float (&up)[2]) {
    chunks[0].set_pair(i, gate[0], gate[1]);
    chunks[1].set_pair(i, up[0], up[1]);
  }
#else
  static DEVICE float gate(int /*i*/) { return 0.0F; }
  DEVICE float up(int i) const { return chunks[0][i]; }

  DEVICE void set_pair(int i, const float (& /*gate*/)[2], const float (&up)[2]) {
    chunks[0].set_pair(i, up[0], up[1]);
  }
#endif

  static DEVICE Element *address(const tilemlp_matrix *m, int side, int64_t row, int64_t unit) {
#if LAYER_PAIRED
    return at(m[0], row, (2 * unit) + (side * kChunk));
#else
    return at(m[side], row, unit);
#endif
  }

  /* Reads no more than `left` units: what was kept may end with them. */
  DEVICE void load(const tilemlp_matrix *m, int64_t row, int64_t unit, int64_t left) {
#pragma unroll
    for (int side = 0; side < kSides; side++) {
#if LAYER_PAIRED
      const int64_t count = (2 * left) - (int64_t{side} * kChunk);
      chunks[side] = load_unaligned(address(m, side, row, unit), count);
#else
      chunks[side] = load_unaligned(address(m, side, row, unit), left);
#endif
    }
  }

  DEVICE void store(const tilemlp_matrix *m, int64_t row, int64_t unit) const {
#pragma unroll
    for (int side = 0; side < kSides; side++)
      store_chunk(address(m, side, row, unit), chunks[side]);
  }
};

DEVICE Chunk activate(const Pre &pre) {
  Chunk value;
#pragma unroll
  for (int i = 0; i < kChunk; i += 2) {
    value.set_pair(i, activation(pre.gate(i), pre.up(i)),
                   activation(pre.gate(i + 1), pre.up(i + 1)));
  }
  return value;
}

#if LAYER_EXPERTS
/* A routed row's results all come out times its weight. */
struct Weighing {
  float weight = 0;
  float dot = 0;      /* value . value_grad so far, which is the weight's gradient */
  int units = kChunk; /* of the chunk that count */
};

DEVICE void store_activation_grad(const tilemlp_pointwise &to, int64_t row, int64_t unit,
                                  const Pre &pre, const Chunk &value_grad, Weighing &weighing) {
#else
DEVICE void store_activation_grad(const tilemlp_pointwise &to, int64_t row, int64_t unit,
                                  const Pre &pre, const Chunk &value_grad) {
#endif
  Chunk value;
  Pre pre_grad;
#pragma unroll
  for (int i = 0; i < kChunk; i += 2) {
    float values[2];
    float gate_grads[2];
    float up_grads[2];
#pragma unroll
    for (int j = 0; j < 2; j++) {
#if LAYER_EXPERTS
      activation_grad(pre.gate(i + j), pre.up(i + j), weighing.weight * value_grad[i + j],
                      &values[j], &gate_grads[j], &up_grads[j]);
      if (i + j < weighing.units) weighing.dot += values[j] * value_grad[i + j];
      values[j] *= weighing.weight;
#else
      activation_grad(pre.gate(i + j), pre.up(i + j), value_grad[i + j], &values[j], &gate_grads[j],
                      &up_grads[j]);
#endif
    }
    value.set_pair(i, values[0], values[1]);
    pre_grad.set_pair(i, gate_grads, up_grads);
  }
#if LAYER_EXPERTS
  pre_grad.store(to.pre_grad, row, unit); /* first, or the dot product's terms would spill */
  if (to.value.data) store_chunk(at(to.value, row, unit), value);
#else
  if (to.value.data) store_chunk(at(to.value, row, unit), value);
  pre_grad.store(to.pre_grad, row, unit);
#endif
}

} // namespace
