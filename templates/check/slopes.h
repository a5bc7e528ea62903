/* The activation and its slopes in float64, owing nothing to the compiler's derivative: written by
 * hand for the built-ins, and by central differences of the spec's formula otherwise. */
#ifndef TILEMLP_CHECK_SLOPES_H
#define TILEMLP_CHECK_SLOPES_H

#include "check/data.h"

#include <string.h>

typedef struct tangent {
  double value, slope;
} tangent;

/* x sigmoid(z), where z has the slope `rate`. */
static tangent times_sigmoid(double x, double z, double rate) {
  const double sigmoid = 1 / (1 + exp(-z));
  return (tangent){x * sigmoid, sigmoid + (x * sigmoid * (1 - sigmoid) * rate)};
}

static bool activation_is(const char *name) { return strcmp(name, LAYER_ACTIVATION_NAME) == 0; }

static tangent built_in(double x) {
  const double root_two_pi = sqrt(2 * acos(-1));
  if (activation_is("silu")) return times_sigmoid(x, x, 1);
  if (activation_is("quick_gelu")) return times_sigmoid(x, 1.702 * x, 1.702);
  if (activation_is("gelu_tanh")) { /* (1 + tanh z) / 2 = sigmoid 2z */
    const double scale = 4 / root_two_pi;
    return times_sigmoid(x, scale * (x + (0.044715 * x * x * x)),
                         scale * (1 + (3 * 0.044715 * x * x)));
  }
  if (activation_is("gelu")) {
    const double below = erfc(-x / sqrt(2)) / 2;
    return (tangent){x * below, below + (x * exp(-x * x / 2) / root_two_pi)};
  }
  if (activation_is("softplus") || activation_is("mish")) {
    const tangent soft = {fmax(x, 0) + log1p(exp(-fabs(x))), 1 / (1 + exp(-x))};
    if (activation_is("softplus")) return soft;
    const double squashed = tanh(soft.value);
    return (tangent){x * squashed, squashed + (x * (1 - (squashed * squashed)) * soft.slope)};
  }
  if (x <= 0) return (tangent){0, 0};
  return activation_is("relu2") ? (tangent){x * x, 2 * x} : (tangent){x, 1};
}

typedef struct slopes {
  double value, by_gate, by_up;
} slopes;

static slopes slopes_at(double gate, double up) {
  if (activation_is("custom")) {
    const double step = 1e-6;
    return (slopes){
        layer_formula(gate, up),
        (layer_formula(gate + step, up) - layer_formula(gate - step, up)) / (2 * step),
        (layer_formula(gate, up + step) - layer_formula(gate, up - step)) / (2 * step),
    };
  }
  const tangent curve = built_in(LAYER_GATED ? gate : up);
  return LAYER_GATED ? (slopes){curve.value * up, curve.slope * up, curve.value}
                     : (slopes){curve.value, 0, curve.slope};
}

/* How far correct code may put a pre-activation from its exact value: one rounding, after a sum in
 * fp32 of terms whose total has unit variance. */
static double rounding_reach(double value) { return (ROUNDOFF * fabs(value)) + 2e-5; }

/* Whether a slope jumps within the given reach. A smooth one's second difference is of the order
 * of the reach squared. */
static bool jumps_within(double gate, double up, slopes here, double gate_reach, double up_reach) {
  const slopes before = slopes_at(gate - gate_reach, up - up_reach);
  const slopes after = slopes_at(gate + gate_reach, up + up_reach);
  const double bend = fabs(before.by_gate - (2 * here.by_gate) + after.by_gate) +
                      fabs(before.by_up - (2 * here.by_up) + after.by_up);
  const double size = 1 + fabs(here.value) + fabs(here.by_gate) + fabs(here.by_up);
  const double reach = fabs(gate_reach) + fabs(up_reach);
  return bend > size * ((100 * reach * reach) + 1e-7);
}

static bool may_have_kinks(void) { return activation_is("relu") || activation_is("custom"); }

/* At a kink (relu, min, max, clamp) correct code may take the other side from float64. */
static bool near_kink(double gate, double up, slopes here) {
  if (!may_have_kinks()) return false;
  return jumps_within(gate, up, here, 0, rounding_reach(up)) ||
         (LAYER_GATED && jumps_within(gate, up, here, rounding_reach(gate), 0));
}

/* FP8 carries some unit of nearly every token across a kink, so no token can be left out for it.
 * Instead the slopes are those of the side that the rounded gate and up are on. */
static slopes slopes_on_side(double gate, double up, double rounded_gate, double rounded_up) {
  slopes here = slopes_at(gate, up);
  const double gate_reach = (rounded_gate - gate) / 2;
  const double up_reach = (rounded_up - up) / 2;
  const slopes middle = slopes_at(gate + gate_reach, up + up_reach);
  if (jumps_within(gate + gate_reach, up + up_reach, middle, gate_reach, up_reach)) {
    const slopes there = slopes_at(rounded_gate, rounded_up);
    here.by_gate = there.by_gate;
    here.by_up = there.by_up;
  }
  return here;
}

#endif
