/* What experts add to a call: the routing, and its weights' gradient. */
#ifndef TILEMLP_CHECK_EXPERTS_H
#define TILEMLP_CHECK_EXPERTS_H

#include "check/adapters.h"

/* For `tokens` tokens from `first` on. */
static void give_routing(tilemlp_args *args, routing_kind kind, int64_t first, int64_t tokens) {
  if (!LAYER_EXPERTS) return;
  int32_t *indices = allocate_zeros(tokens * TOP_K, sizeof *indices);
  float *weights = allocate_zeros(tokens * TOP_K, sizeof *weights);
  for (int64_t i = 0; i < tokens; i++) {
    const route way = draw_route(kind, first + i);
    memcpy(indices + (i * TOP_K), way.experts, sizeof way.experts);
    memcpy(weights + (i * TOP_K), way.weights, sizeof way.weights);
  }
  const int64_t bytes = tokens * TOP_K * (int64_t)sizeof(float);
  args->routing_indices = upload_and_free(indices, bytes);
  args->routing_weights = upload_and_free(weights, bytes);
  args->routing_grad = device_allocate(bytes);
}

static void free_routing(const tilemlp_args *args) {
  device_free((void *)args->routing_indices);
  device_free((void *)args->routing_weights);
  device_free(args->routing_grad);
}

static expectation expect_routing_gradient(const reference *exact) {
  expectation all = {0};
  for (int64_t i = 0; i < exact->tokens.count; i++) {
    const token_rows *rows = &exact->token_results[i];
    expect(&all, (expected_slice){exact->tokens.indices[i] * TOP_K, 1, TOP_K, rows->routing_grad});
    all.least_size_squared += rows->routing_squares;
  }
  return all;
}

#endif
