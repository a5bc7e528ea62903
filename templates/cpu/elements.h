/* The spec's element type, and strips of it to and from fp32. */
#ifndef TILEMLP_CPU_ELEMENTS_H
#define TILEMLP_CPU_ELEMENTS_H

#include "bundle/kernels.h"
#include "cpu/primitives.h"

#if LAYER_BF16 || LAYER_FP8
TILEMLP_INLINE float widen_bf16(uint16_t value) {
  return tilemlp_bits_float((uint32_t)value << 16);
}

/* Like every narrow(), it rounds to nearest, ties to even. */
TILEMLP_INLINE uint16_t narrow_bf16(float value) {
  const uint32_t bits = tilemlp_float_bits(value);
  return (uint16_t)((is_nan(value) ? NAN_BITS : bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16);
}
#endif

#if LAYER_FP32
typedef float element;

TILEMLP_INLINE float widen(element value) { return value; }

TILEMLP_INLINE element narrow(float value) { return value; }
#elif LAYER_BF16
typedef uint16_t element;

TILEMLP_INLINE float widen(element value) { return widen_bf16(value); }

TILEMLP_INLINE element narrow(float value) { return narrow_bf16(value); }
#else
typedef uint16_t element;

/* The difference between the exponent biases of fp32 and fp16. */
#define REBIAS ((127U - 15U) << 23)

/* Neither direction passes through a subnormal float, so flush-to-zero changes nothing. */
TILEMLP_INLINE float widen(element value) {
  const int32_t size = value & 0x7fff;
  const uint32_t normal = ((uint32_t)size << 13) + (size >= 0x7c00 ? 2 * REBIAS : REBIAS);
  const uint32_t subnormal = tilemlp_float_bits((float)size * 0x1p-24F);
  return tilemlp_bits_float((size < 0x400 ? subnormal : normal) |
                            (((uint32_t)value << 16) & SIGN_BIT));
}

TILEMLP_INLINE element narrow(float value) {
  const float size = magnitude(value);
  const uint32_t bits = tilemlp_float_bits(size);
  const uint32_t normal = (bits - REBIAS + 0xfffU + ((bits >> 13) & 1U)) >> 13;
  /* The last place of 0.5 in fp32 is that of a subnormal in fp16. */
  const uint32_t subnormal = tilemlp_float_bits(size + 0.5F) - tilemlp_float_bits(0.5F);
  const uint32_t finite = size < 0x1p-14F ? subnormal : normal;
  const uint32_t number = size < 0x1p16F ? finite : 0x7c00U;
  const uint32_t sign = (tilemlp_float_bits(value) & SIGN_BIT) >> 16;
  return (element)((is_nan(value) ? 0x7e00U : number) | sign);
}
#endif

/* `row` and `col` count along the matrix as it is stored. */
TILEMLP_INLINE element *element_at(const tilemlp_matrix *matrix, int64_t row, int64_t col) {
  return (element *)matrix->data + (row * matrix->stride) + col;
}

TILEMLP_INLINE float *float_at(const tilemlp_matrix *matrix, int64_t row, int64_t col) {
  return (float *)matrix->data + (row * matrix->stride) + col;
}

/* Takes every `stride`th element. */
TILEMLP_INLINE void widen_strip(float *to, const element *from, int64_t stride, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; i++) to[i] = widen(from[i * stride]);
}

TILEMLP_INLINE void narrow_strip(element *to, const float *from, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; i++) to[i] = narrow(from[i]);
}

#endif
