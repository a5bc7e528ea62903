/* What a gather in FP8 makes of the weights. The ranks get the unrounded ones and the reference the
 * rounded ones, so the check keeps its limit, and it fails if the gather does not round. */
#ifndef TILEMLP_CHECK_ROUNDING_H
#define TILEMLP_CHECK_ROUNDING_H

#include "check/reference.h"
#include "ranks/tilemlp_ranks.h"

/* E4M3 has three bits of fraction, and turns subnormal below 2^-6. */
static double round_to_e4m3(double value) {
  const double step = ldexp(1, ilogb(fmax(fabs(value), 0x1p-6)) - 3);
  return fmax(-448, fmin(448, rint(value / step) * step));
}

static float largest_in_palette(const random_tensor *tensor) {
  float largest = 0;
  for (int i = 0; i < PALETTE; i++) largest = fmaxf(largest, fabsf(tensor->values[i]));
  return largest;
}

/* A small tensor may never draw the palette's largest value. */
static float tensor_scale(const random_tensor *tensor, int64_t size) {
  const float bound = largest_in_palette(tensor);
  float largest = 0;
  for (int64_t i = 0; i < size && largest < bound; i++) {
    largest = fmaxf(largest, fabsf((float)value_at(tensor, i)));
  }
  return largest / 448;
}

/* A block's scale is a power of two, so it matters only to a value that it saturates or makes
 * subnormal. Without those, an element is rounded alike in any block of either orientation. */
static float block_scale(random_tensor *tensor) {
  const int top = ilogb(largest_in_palette(tensor));
  for (int i = 0; i < PALETTE; i++) {
    const double size = fmax(fabsf(tensor->values[i]), ldexp(1, top - 13));
    const double unsaturated = fmin(size, ldexp(1.8, ilogb(size)));
    tensor->bits[i] = encode(copysign(unsaturated, tensor->values[i]));
    tensor->values[i] = (float)decode(tensor->bits[i]);
  }
  return ldexpf(1, top - 8);
}

static void round_weights(problem *inputs, const tilemlp_shape *shapes, tilemlp_gather format) {
  for (int param = 0; param < TILEMLP_GATE_BIAS; param++) {
    random_tensor *tensor = &inputs->params[param];
    const int64_t size = shapes[param].rows * shapes[param].cols;
    if (size == 0) continue;
    const float scale =
        format == TILEMLP_GATHER_FP8 ? tensor_scale(tensor, size) : block_scale(tensor);
    for (int i = 0; i < PALETTE; i++) {
      const float widened = (float)round_to_e4m3(tensor->values[i] / scale) * scale;
      tensor->values[i] = (float)decode(encode(widened));
    }
  }
}

#endif
