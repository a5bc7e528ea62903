/* The routing of a problem with experts, and its reference: a dense problem for each expert. */
#ifndef TESTS_ROUTING_H
#define TESTS_ROUTING_H

#include "support/problem.h"

typedef enum routing_kind {
  UNEVEN_ROUTING, /* the later an expert, the fewer rows; repeats and indices out of range too */
  EVEN_ROUTING,
  ALL_TO_FIRST,
  ALL_TO_LAST,
  ALL_TO_MIDDLE,
  FEW_IN_RANGE, /* as on one rank of eight under expert parallelism */
  NONE_IN_RANGE,
  ROUTING_KINDS
} routing_kind;

/* What the tile loop cuts: the tokens, or with experts their routed rows. */
static inline int64_t loop_rows(const problem *p) {
  return p->tokens * (p->layer->experts ? p->layer->top_k : 1);
}

/* Replaces the routing, before the problem is solved. problem_draw() starts with an uneven one. */
void draw_routing(problem *p, routing_kind kind, uint64_t seed);

/* For problem_solve(). */
void solve_experts(problem *p);

#endif
