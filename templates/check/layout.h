/* Where the spec's layout and ties put each weight and bias, worked out from the spec alone. */
#ifndef TILEMLP_CHECK_LAYOUT_H
#define TILEMLP_CHECK_LAYOUT_H

#include "tilemlp.h"

#define HIDDEN ((int64_t)LAYER_HIDDEN)
#define UNITS ((int64_t)LAYER_INTERMEDIATE)

/* Each unit of the intermediate dimension has one vector of HIDDEN weights in each role. */
typedef enum role { GATE, UP, DOWN, ROLES } role;
#define FIRST_ROLE (LAYER_GATED ? GATE : UP)

/* The role whose tensor this one uses. */
static role owner_of(role user) {
  const bool tied = user == GATE ? LAYER_TIE_GATE : (user == DOWN && LAYER_TIE_DOWN);
  return tied ? UP : user;
}

/* A unit's weights are elements start, start + step, ... of `weight`. */
typedef struct place {
  tilemlp_param weight, bias;
  int64_t start, step;
  int64_t bias_index; /* not for DOWN, whose bias belongs to no unit */
} place;

static place place_of(role user, int64_t unit) {
  const role owner = owner_of(user);
  if (owner == DOWN) {
    return LAYER_IN_OUT ? (place){.weight = TILEMLP_DOWN, .start = unit * HIDDEN, .step = 1}
                        : (place){.weight = TILEMLP_DOWN, .start = unit, .step = UNITS};
  }
#if LAYER_STACKED || LAYER_INTERLEAVED
  const int64_t outputs = 2 * UNITS;
  const int64_t half = owner == UP;
  const int64_t output = LAYER_STACKED ? (half * UNITS) + unit : (2 * unit) + half;
  place found = {.weight = TILEMLP_GATE_UP, .bias = TILEMLP_GATE_UP_BIAS};
#else
  const int64_t outputs = UNITS;
  const int64_t output = unit;
  place found = owner == UP ? (place){.weight = TILEMLP_UP, .bias = TILEMLP_UP_BIAS}
                            : (place){.weight = TILEMLP_GATE, .bias = TILEMLP_GATE_BIAS};
#endif
  found.start = LAYER_IN_OUT ? output : output * HIDDEN;
  found.step = LAYER_IN_OUT ? outputs : 1;
  found.bias_index = output;
  return found;
}

#endif
