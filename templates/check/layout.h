/* Where the spec's layout and ties put each weight, bias and factor, from the spec alone. */
#ifndef TILEMLP_CHECK_LAYOUT_H
#define TILEMLP_CHECK_LAYOUT_H

#include "tilemlp.h"

#define HIDDEN ((int64_t)LAYER_HIDDEN)
#define UNITS ((int64_t)LAYER_INTERMEDIATE)

/* Units are numbered on through all experts. */
enum { EXPERTS = LAYER_EXPERTS ? LAYER_EXPERTS : 1, TOP_K = LAYER_TOP_K };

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

static place place_of(role user, int64_t any_unit) {
  const int64_t expert = any_unit / UNITS;
  const int64_t unit = any_unit % UNITS;
  const role owner = owner_of(user);
  if (owner == DOWN) {
    return (place){.weight = TILEMLP_DOWN,
                   .start = (expert * UNITS * HIDDEN) + (LAYER_IN_OUT ? unit * HIDDEN : unit),
                   .step = LAYER_IN_OUT ? 1 : UNITS};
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
  found.start = (expert * outputs * HIDDEN) + (LAYER_IN_OUT ? output : output * HIDDEN);
  found.step = LAYER_IN_OUT ? outputs : 1;
  found.bias_index = (expert * outputs) + output;
  return found;
}

#define ADAPTER_SCALE 1.5F

static bool is_factor(int param) { return param >= TILEMLP_GATE_A; }

/* One of an adapter's factors runs along hidden, and all units share it: A, or for DOWN its B. In
 * the other, a unit has `rank` elements of its own: start, start + step, ... */
typedef struct adapter_place {
  int64_t rank; /* 0 without an adapter */
  tilemlp_param shared, own;
  int64_t shared_by_rank, shared_by_hidden, start, step;
} adapter_place;

static adapter_place adapter_of(role user, int64_t unit) {
  if (user == DOWN) {
    const int64_t rank = LAYER_DOWN_RANK;
    return (adapter_place){rank, TILEMLP_DOWN_B, TILEMLP_DOWN_A, 1, rank, unit, UNITS};
  }
  adapter_place found = {LAYER_UP_RANK, TILEMLP_UP_A, TILEMLP_UP_B, HIDDEN, 1, unit, 1};
  if (LAYER_GATE_UP_RANK) {
    found.rank = LAYER_GATE_UP_RANK, found.shared = TILEMLP_GATE_UP_A,
    found.own = TILEMLP_GATE_UP_B;
    found.start = place_of(user, unit).bias_index;
  } else if (owner_of(user) == GATE) {
    found.rank = LAYER_GATE_RANK, found.shared = TILEMLP_GATE_A, found.own = TILEMLP_GATE_B;
  }
  found.start *= found.rank;
  return found;
}

static int64_t rank_of(role user) { return adapter_of(user, 0).rank; }

static bool is_shared_factor(int param) {
  return param == TILEMLP_DOWN_B || (is_factor(param) && param < TILEMLP_DOWN_A && param % 2 == 0);
}

#endif
