/* The spec's number format, and random normal tensors in it.
 *
 * An element is a function of its index, so the host holds no copy of a tensor: the upload and the
 * reference each draw the elements they need, on any thread and in any order. */
#ifndef TILEMLP_CHECK_DATA_H
#define TILEMLP_CHECK_DATA_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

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

static bool is_finite(encoded bits) { return (bits & EXPONENT_MASK) != EXPONENT_MASK; }

/* By its bits, since -ffast-math assumes that every number is finite. */
static bool is_finite_float(const float *value) {
  uint32_t bits = 0;
  memcpy(&bits, value, sizeof bits);
  return (bits & 0x7f800000U) != 0x7f800000U;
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
  float nf4_size; /* of an NF4 weight: its blocks' mean scale. Otherwise 0. */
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

/* An NF4 weight's palette is the 16 codes under each of 512 scales. A block draws a byte, and
 * groups of blocks take turns between two scales for their bytes. */
enum { NF4_CODES = 16, NF4_BLOCK = 64, NF4_GROUP = 256 };

static int64_t nf4_scale_entry(const random_tensor *tensor, int64_t block) {
  return (int64_t)(scramble(~tensor->seed - (uint64_t)block) >> 56) + (block & NF4_GROUP);
}

static float nf4_byte_level(const random_tensor *tensor, int64_t byte) {
  (void)tensor;
  return ((float)byte - 127.5F) / 128;
}

static float nf4_group_scale(const random_tensor *tensor, int64_t group) {
  return tensor->nf4_size * (group % 2 ? 0.2F : 0.4F);
}

static float nf4_offset(const random_tensor *tensor, int64_t unused) {
  (void)unused;
  return tensor->nf4_size;
}

static float nf4_scale(const random_tensor *tensor, int64_t entry) {
  return (nf4_byte_level(tensor, entry % NF4_GROUP) * nf4_group_scale(tensor, entry / NF4_GROUP)) +
         nf4_offset(tensor, 0);
}

static void make_nf4(random_tensor *tensor, double deviation) {
  static const double levels[NF4_CODES] = {
      -1,         -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0,
      0.07958030, 0.16093020,  0.24611230,  0.33791524,  0.44070983,  0.56261700,  0.72295684,  1};
  tensor->nf4_size = (float)(1.9 * deviation);
  for (int i = 0; i < PALETTE; i++) {
    const float value = (float)levels[i % NF4_CODES] * nf4_scale(tensor, i / NF4_CODES);
    tensor->values[i] = (float)decode(encode(value));
  }
}

static uint64_t palette_entry(const random_tensor *tensor, int64_t index) {
  const uint64_t entry = scramble(tensor->seed + (uint64_t)index) >> (64 - PALETTE_BITS);
  if (!LAYER_NF4 || tensor->nf4_size == 0) return entry;
  return ((uint64_t)nf4_scale_entry(tensor, index / NF4_BLOCK) * NF4_CODES) + (entry % NF4_CODES);
}

static double value_at(const random_tensor *tensor, int64_t index) {
  return tensor->values[palette_entry(tensor, index)];
}

#endif
