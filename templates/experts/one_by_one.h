/* Grouped products as ordinary ones, expert after expert, for a host that knows the counts. */
#ifndef TILEMLP_EXPERTS_ONE_BY_ONE_H
#define TILEMLP_EXPERTS_ONE_BY_ONE_H

#include "experts/spans.h"

/* NOLINTNEXTLINE(misc-use-internal-linkage): C has no namespaces */
typedef struct dense_launchers {
  const char *(*multiply)(const tilemlp_queue *queue, const tilemlp_product *products, int count);
  const char *(*round_into)(const tilemlp_queue *queue, const tilemlp_sum *sum,
                            const tilemlp_matrix *in);

  /* Copies each routed row's token from `from` to the routing's space. */
  const char *(*gather)(const tilemlp_queue *queue, const tilemlp_routing *routing,
                        const void *from);
} dense_launchers;

static void *elements_on(const void *data, int64_t count) {
  return (char *)data + (count * ELEMENT_BYTES);
}

/* Some of the rows that a matrix is stored in. */
static tilemlp_matrix stored_rows(tilemlp_matrix matrix, int64_t first, int64_t count) {
  matrix.data = elements_on(matrix.data, first * matrix.stride);
  *(matrix.transposed ? &matrix.cols : &matrix.rows) = count;
  return matrix;
}

/* One carry slot will do here, since an expert closes before the next one opens. */
static tilemlp_product product_of_expert(tilemlp_product one, int expert, expert_span span) {
  const int64_t first = span.first - one.group.routing->rows.start;
  const bool sums_rows = one.left[0].transposed;
  for (int i = 0; i < one.terms; i++) {
    one.left[i] = stored_rows(one.left[i], first, span.count);
    if (sums_rows) {
      one.right[i] = stored_rows(one.right[i], first, span.count);
    } else {
      one.right[i].data = elements_on(one.right[i].data, expert * one.group.stride);
    }
  }
#if LAYER_BIAS
  if (one.bias) one.bias = elements_on(one.bias, expert * one.group.bias_stride);
#endif
  if (sums_rows) {
    one.sum = expert_sum(one.sum, &one.group, expert, span.opens, span.closes, 0);
  } else {
    one.sum.out = stored_rows(one.sum.out, first, span.count);
  }
  return one;
}

static const char *for_each_expert(const dense_launchers *dense, const tilemlp_queue *queue,
                                   const tilemlp_product *product, const int32_t *starts) {
  const tilemlp_matrix zeros = {NULL, 0, 0, 0, false};
  for (int expert = 0; expert < LAYER_EXPERTS; expert++) {
    const expert_span span = span_of(product->group.routing, starts, expert);
    if (!span.reached) continue;
    const tilemlp_product one = product_of_expert(*product, expert, span);
    if (span.count > 0) {
      TILEMLP_LAUNCH(dense->multiply(queue, &one, 1));
    } else if (one.left[0].transposed && !one.sum.add) {
      TILEMLP_LAUNCH(dense->round_into(queue, &one.sum, &zeros));
    }
  }
  return NULL;
}

static const char *multiply_one_by_one(const dense_launchers *dense, const tilemlp_queue *queue,
                                       const tilemlp_product *products, int count,
                                       const int32_t *starts) {
  const void *gathered = NULL;
  for (int i = 0; i < count; i++) {
    tilemlp_product product = products[i];
    const tilemlp_routing *routing = product.group.routing;
    if (product.group.gathers_left || product.group.gathers_right) {
      tilemlp_matrix *factor = product.group.gathers_left ? product.left : product.right;
      if (factor->data != gathered) TILEMLP_LAUNCH(dense->gather(queue, routing, factor->data));
      gathered = factor->data;
      factor->data = routing->space.data;
      factor->stride = routing->space.stride;
    }
    TILEMLP_LAUNCH(for_each_expert(dense, queue, &product, starts));
  }
  return NULL;
}

#endif
