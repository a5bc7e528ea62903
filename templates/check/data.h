/* The spec's number format, and random normal tensors in it.
 *
 * An element is a function of its index, so the host holds no copy of a tensor: the upload and the
 * reference each draw the elements they need, on any thread and in any order. */
#ifndef TILEMLP_CHECK_DATA_H
#define TILEMLP_CHECK_DATA_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#if LAYER_FP32
typedef uint32_t encoded;
enum { FRACTION_BITS = 23, EXPONENT_BIAS = 127 };
#elif LAYER_BF16
typedef uint16_t encoded;
enum { FRACTION_BITS = 7, EXPONENT_BIAS = 127 };
#else
typedef uint16_t encoded;
enum { FRACTION_BITS = 10, EXPONENT_BIAS = 15 };
#endif

#define ENCODED_BYTES ((int64_t)sizeof(encoded))
#define SIGN_MASK (1U << ((8 * sizeof(encoded)) - 1))
#define EXPONENT_MASK (((2U * EXPONENT_BIAS) + 1U) << FRACTION_BITS)

/* The largest relative error of one rounding. */
#define ROUNDOFF (1.0 / (2 << FRACTION_BITS))

static bool is_finite(encoded bits) {
  return (bits & EXPONENT_MASK) != EXPONENT_MASK;
}

/* Both are for finite values only. */
static double decode(encoded bits) {
  const int exponent = (int)((bits & EXPONENT_MASK) >> FRACTION_BITS);
  const double fraction = bits & ((1U << FRACTION_BITS) - 1);
  const double significand = exponent ? fraction + (1 << FRACTION_BITS) : 2 * fraction;
  const double size = ldexp(significand, exponent - EXPONENT_BIAS - FRACTION_BITS);
  return bits & SIGN_MASK ? -size : size;
}

static encoded encode(double value) {
  const int exponent = ilogb(fmax(fabs(value), ldexp(1, 1 - EXPONENT_BIAS)));
  const uint32_t significand = (uint32_t)lrint(ldexp(fabs(value), FRACTION_BITS - exponent));
  /* The significand's leading one carries into the exponent. */
  const uint32_t size = ((uint32_t)(exponent + EXPONENT_BIAS - 1) << FRACTION_BITS) + significand;
  return (encoded)(value < 0 ? size | SIGN_MASK : size);
}

/* The high bits are the well mixed ones. */
static uint64_t scramble(uint64_t counter) {
  const uint64_t spread = counter * UINT64_C(0x9e3779b97f4a7c15);
  const uint64_t mixed = (spread ^ (spread >> 32)) * UINT64_C(0xbf58476d1ce4e5b9);
  return (mixed ^ (mixed >> 29)) * UINT64_C(0x94d049bb133111eb);
}

/* In (0, 1). */
static double uniform(uint64_t counter) {
  return ldexp((double)(scramble(counter) >> 12) + 0.5, -52);
}

enum { PALETTE_BITS = 13, PALETTE = 1 << PALETTE_BITS };

/* Each element is one of a palette of normal variates, which is far quicker than a fresh one. */
typedef struct random_tensor {
  uint64_t seed;
  encoded bits[PALETTE];
  float values[PALETTE];
} random_tensor;

static void seed_tensor(random_tensor *tensor, int stream, double deviation) {
  tensor->seed = (uint64_t)(stream + 1) << 56;
  for (uint64_t i = 0; i < PALETTE; i++) {
    /* Box and Muller's transform, each variate with both signs so that the mean is zero. */
    const uint64_t counter = ~tensor->seed - (i / 2 * 2);
    const double normal = sqrt(-2 * log(uniform(counter))) * cos(acos(-1) * uniform(counter - 1));
    tensor->bits[i] = encode(deviation * (i % 2 ? -normal : normal));
    tensor->values[i] = (float)decode(tensor->bits[i]);
  }
}

static uint64_t palette_entry(const random_tensor *tensor, int64_t index) {
  return scramble(tensor->seed + (uint64_t)index) >> (64 - PALETTE_BITS);
}

static double value_at(const random_tensor *tensor, int64_t index) {
  return tensor->values[palette_entry(tensor, index)];
}

#endif
