/* The adapters' part of the float64 reference. */
#ifndef TESTS_ADAPTERS_H
#define TESTS_ADAPTERS_H

#include "support/problem.h"

/* Gives a problem its factors' shapes, and its scales, dropout rates and seed. */
void declare_adapters(problem *p, uint64_t seed);

static inline int a_slot(int weight) {
  return TILEMLP_GATE_A + 2 * weight;
}

static inline int b_slot(int weight) {
  return TILEMLP_GATE_B + 2 * weight;
}

/* The mask, as docs/adapters.md states it. */
bool is_dropped(const tilemlp_adapter_args *adapter, int weight, int64_t row, int64_t col);

/* out += scale * dropout(in) A^T B^T, if the projection has an adapter. */
void add_adapter(const problem *p, projection which, matrix in, matrix out);

/* Adds to the gradients of its factors and of `in`. */
void add_adapter_grads(problem *p, projection which, matrix in, matrix out_grad, matrix in_grad);

#endif
