/* Whom each token goes to. A dense layer counts as one expert, which every token goes to. */
#ifndef TILEMLP_CHECK_ROUTING_H
#define TILEMLP_CHECK_ROUTING_H

#include "check/data.h"
#include "check/layout.h"

typedef enum routing_kind { TO_FIRST_EXPERT, EVEN_ROUTING, UNEVEN_ROUTING } routing_kind;

typedef struct route {
  int32_t experts[TOP_K];
  float weights[TOP_K];
} route;

/* The sum of the weights that a route gives an expert. It is 0 only if it has none. */
static double weight_for(const route *way, int64_t expert) {
  double total = 0;
  for (int k = 0; k < TOP_K; k++) total += way->experts[k] == expert ? way->weights[k] : 0;
  return total;
}

/* Like a router, it picks no expert twice while there are others. An uneven routing sends the first
 * expert many times its share, and the last eighth of them nothing. */
static route draw_route(routing_kind kind, int64_t token) {
  route way = {.weights = {1}};
  if (kind == TO_FIRST_EXPERT || !LAYER_EXPERTS) return way;
  const int range = kind == EVEN_ROUTING ? EXPERTS : EXPERTS - (EXPERTS / 8);
  uint64_t counter = (uint64_t)token << 20;
  way.weights[0] = 0;
  for (int k = 0; k < TOP_K; k++) {
    do {
      const double spread = pow(uniform(counter++), kind == EVEN_ROUTING ? 1 : 2);
      way.experts[k] = (int32_t)(spread * range);
    } while (k < range && weight_for(&way, way.experts[k]) > 0);
    way.weights[k] = (float)((0.5 + uniform(counter++)) / TOP_K);
  }
  return way;
}

#endif
