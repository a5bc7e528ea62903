/* A custom activation at inputs that normal data never reaches: exactly zero, and large enough to
 * overflow exp. Wherever the layer's value is finite there, its gradient must be finite too.
 *
 * The weights are zero but for those of unit 0, which take a token's first feature as the gate and
 * its last as up, and put the activation in the last feature of y. So a token tries one pair. */
#ifndef TILEMLP_CHECK_EXTREMES_H
#define TILEMLP_CHECK_EXTREMES_H

#include "check/report.h"

static const double EXTREMES[] = {0, 1, -1, 12, -12, 50, -50, 89, -89, 100, -100, 1000, -1000};
enum {
  EXTREME_COUNT = sizeof EXTREMES / sizeof *EXTREMES,
  EXTREME_TOKENS = EXTREME_COUNT * EXTREME_COUNT
};

static double extreme_up(int64_t token) { return EXTREMES[token % EXTREME_COUNT]; }

static double extreme_gate(int64_t token) {
  return LAYER_TIE_GATE || HIDDEN == 1 ? extreme_up(token) : EXTREMES[token / EXTREME_COUNT];
}

static void put(const void *tensor, int64_t index, double value) {
  const encoded bits = encode(value);
  device_copy((encoded *)tensor + index, &bits, ENCODED_BYTES);
}

static bool is_finite_at(const void *tensor, int64_t index) {
  encoded bits = 0;
  device_copy(&bits, (const encoded *)tensor + index, ENCODED_BYTES);
  return is_finite(bits);
}

/* `args` holds weights, x and dy that are all zero. */
static void put_extremes(const tilemlp_args *args) {
  for (role r = FIRST_ROLE; r < ROLES; r++) {
    const place at = place_of(r, 0);
    const int64_t feature = owner_of(r) == GATE ? 0 : HIDDEN - 1;
    put(args->weights[at.weight], at.start + (feature * at.step), 1);
  }
  for (int64_t token = 0; token < EXTREME_TOKENS; token++) {
    const int64_t last = ((token + 1) * HIDDEN) - 1;
    put(args->x, token * HIDDEN, extreme_gate(token));
    put(args->x, last, extreme_up(token));
    put(args->dy, last, 1);
  }
}

/* Whether a float64 result is finite and small enough that every type can hold it. */
static bool is_moderate(double exact) {
  return fabs(exact) * fmax(1, fabs(LAYER_OUTPUT_SCALE)) < 1e4;
}

static void print_extreme(const char *finding, int64_t token) {
  print_label("");
  printf("%-16s%s at ", "extremes", finding);
  if (LAYER_GATED) printf("gate = %g, ", extreme_gate(token));
  printf("up = %g\n", extreme_up(token));
}

/* Returns whether the gradients are right. A value that overflows is the formula's own fault, and
 * shows in training, so it is only pointed out. */
static bool judge_extremes(const tilemlp_args *args) {
  bool value_overflows = false;
  for (int64_t token = 0; token < EXTREME_TOKENS; token++) {
    const slopes exact = slopes_at(extreme_gate(token), extreme_up(token));
    const int64_t last = ((token + 1) * HIDDEN) - 1;
    if (!is_finite_at(args->y, last)) {
      if (value_overflows || !is_moderate(exact.value)) continue;
      print_extreme("note: the formula is finite in float64 but not in fp32", token);
      value_overflows = true;
    } else if (is_moderate(exact.by_gate) && is_moderate(exact.by_up) &&
               !is_finite_at(args->dx, last)) {
      print_extreme("WRONG: y is finite and dx is not", token);
      return false;
    }
  }
  print_label("");
  printf("%-16sdx is finite wherever y is\n", "extremes");
  return true;
}

#endif
