/* A layer's inputs, and what the untiled layer makes of them in float64. */
#ifndef TESTS_PROBLEM_H
#define TESTS_PROBLEM_H

#include "support/matrix.h"
#include "support/nf4.h"
#include "support/variant.h"

/* A slot pairs an input with the result of the same shape: a parameter with its gradient, x with
 * dx, and dy with y. The parameters' slots are their tilemlp_param. */
enum { PARAM_SLOTS = TILEMLP_MAX_PARAMS, SLOT_X = PARAM_SLOTS, SLOT_Y, SLOTS };

typedef struct fp8_model fp8_model;

/* Each is [tokens, top_k]. */
typedef struct routing {
  int32_t *indices;
  float *weights;
  double *grad;         /* NULL until solved */
  double grad_variance; /* what to expect of it, from the sizes of its terms */
} routing;

typedef struct problem {
  const variant *layer;
  int64_t tokens, intermediate;
  tilemlp_shape shapes[SLOTS]; /* 0 x 0 where the layer has no such parameter */
  void *inputs[SLOTS];         /* in input_dtype(); of an NF4 weight, its values */
  double *expected[SLOTS];     /* NULL until solved */
  fp8_model *model;            /* likewise; only for an FP8 layer */
  routing routing;             /* only with experts */
  double *dy_weights;          /* only in one expert's part of a problem: each row's weight */
  tilemlp_adapter_args adapter;
  nf4_weight packed[TILEMLP_MAX_WEIGHTS];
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

/* Multiplies elements of an input, before the problem is solved. */
void scale_input(problem *p, int slot, int64_t first, int64_t count, double factor);

void problem_free(problem *p);

/* The weight that joins an intermediate unit to a hidden feature. */
place weight_place(const problem *p, projection which, int64_t unit, int64_t feature);

/* `column` is a unit, or for DOWN a hidden feature. A layer without biases has the value 0. */
place bias_place(const problem *p, projection which, int64_t column);
double bias_value(const problem *p, projection which, int64_t column);

matrix read_tokens(const problem *p, int slot);

/* As [unit, feature], whatever its storage. */
matrix read_weight(const problem *p, projection which);

static inline bool has_slot(const problem *p, int slot) { return p->shapes[slot].cols > 0; }

static inline int64_t slot_count(const problem *p, int slot) {
  return p->shapes[slot].rows * p->shapes[slot].cols;
}

static inline bool is_factor(int slot) { return slot >= TILEMLP_GATE_A && slot < PARAM_SLOTS; }

static inline bool is_packed(const problem *p, int slot) {
  return p->layer->nf4 && slot <= TILEMLP_DOWN;
}

/* Whether a call can ask for the slot's result. */
static inline bool has_result(const problem *p, int slot) {
  return has_slot(p, slot) && !is_packed(p, slot);
}

static inline tilemlp_dtype input_dtype(const problem *p, int slot) {
  return is_factor(slot) && p->layer->fp32_factors ? TILEMLP_FP32 : p->layer->dtype;
}

const char *result_name(int slot);

#endif
