/* The adapters' part of the float64 reference. */
#ifndef TESTS_ADAPTERS_H
#define TESTS_ADAPTERS_H

#include "support/problem.h"

/* Gives a problem its factors' shapes, and its scales, dropout rates and seed. */
void declare_adapters(problem *p, uint64_t seed);

static inline int a_slot(int weight) { return TILEMLP_GATE_A + 2 * weight; }

static inline int b_slot(int weight) { return TILEMLP_GATE_B + 2 * weight; }

/* The mask, as docs/adapters.md states it. */
bool is_dropped(const tilemlp_adapter_args *adapter, int weight, int64_t row, int64_t col);

/* The model of FP8 rounds the factors and what is as narrow as the rank, as the layer does. */
typedef enum thin_precision { EXACT, AS_THE_LAYER } thin_precision;

/* The three below do nothing for a projection without an adapter.
 * out += scale * dropout(in) A^T B^T */
void add_adapter(const problem *p, projection which, thin_precision precision, matrix in,
                 matrix out);

/* Adds to the gradient of `in`, and to those of the factors, by slot, unless `grads` is NULL. */
void add_adapter_grads(const problem *p, projection which, thin_precision precision, matrix in,
                       matrix out_grad, matrix in_grad, double *const *grads);

/* Makes each unit's norm what FP8's recipe takes for that of its weights with the adapter. */
void adapt_norms(const problem *p, projection which, double *norms);

#endif
