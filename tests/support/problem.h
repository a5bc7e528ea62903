/* A layer's inputs, and what the untiled layer makes of them in float64. */
#ifndef TESTS_PROBLEM_H
#define TESTS_PROBLEM_H

#include "support/variant.h"

/* A slot pairs an input with the result of the same shape: a parameter with its gradient, x with
 * dx, and dy with y. The parameters' slots are their tilemlp_param. */
enum { PARAM_SLOTS = TILEMLP_DOWN_BIAS + 1, SLOT_X = PARAM_SLOTS, SLOT_Y, SLOTS };

typedef struct problem {
  const variant *layer;
  int64_t tokens, intermediate;
  tilemlp_shape shapes[SLOTS]; /* 0 x 0 where the layer has no such parameter */
  void *inputs[SLOTS];         /* in the layer's type */
  double *expected[SLOTS];     /* NULL until solved */
} problem;

typedef enum projection { GATE, UP, DOWN } projection;

/* Where the checkpoint keeps an element. */
typedef struct place {
  int slot;
  int64_t index;
} place;

/* Random inputs, scaled so that gate and up have unit variance. `intermediate` may be 0. */
problem problem_draw(const variant *layer, int64_t tokens, int64_t intermediate, uint64_t seed);

/* Fills `expected`, after zeroing dy in rows near a kink, where right answers differ. */
void problem_solve(problem *p);

void problem_free(problem *p);

/* The weight that joins an intermediate unit to a hidden feature. */
place weight_place(const problem *p, projection which, int64_t unit, int64_t feature);

static inline bool has_slot(const problem *p, int slot) {
  return p->shapes[slot].cols > 0;
}

static inline int64_t slot_count(const problem *p, int slot) {
  return p->shapes[slot].rows * p->shapes[slot].cols;
}

const char *result_name(int slot);

#endif
