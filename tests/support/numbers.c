#include "support/numbers.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int64_t element_bytes(tilemlp_dtype dtype) { return dtype == TILEMLP_FP32 ? 4 : 2; }

double unit_roundoff(tilemlp_dtype dtype) {
  if (dtype == TILEMLP_FP32) return 0x1p-24;
  return dtype == TILEMLP_FP16 ? 0x1p-11 : 0x1p-8;
}

static float from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static uint32_t to_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

/* Drops `count` bits, rounding to nearest with ties to even. */
static uint32_t round_off(uint32_t bits, int count) {
  return (bits + (1U << (count - 1)) - 1 + ((bits >> count) & 1)) >> count;
}

static float from_fp16(uint32_t bits) {
  const uint32_t sign = (bits & 0x8000) << 16, rest = bits & 0x7fff;
  if (rest >= 0x7c00) return from_bits(sign | 0x7f800000 | (rest << 13));
  if (rest < 0x400) return from_bits(sign | to_bits((float)rest * 0x1p-24F));
  return from_bits(sign | ((rest + (112 << 10)) << 13));
}

static uint32_t to_fp16(float value) {
  const uint32_t sign = (to_bits(value) >> 16) & 0x8000;
  const float size = fabsf(value);
  if (size < 0x1p-14F) return sign | (uint32_t)lrintf(size * 0x1p24F);
  return sign | (round_off(to_bits(size), 13) - (112 << 10));
}

double load_element(const void *data, tilemlp_dtype dtype, int64_t index) {
  if (dtype == TILEMLP_FP32) return ((const float *)data)[index];
  const uint32_t bits = ((const uint16_t *)data)[index];
  return dtype == TILEMLP_FP16 ? from_fp16(bits) : from_bits(bits << 16);
}

void store_element(void *data, tilemlp_dtype dtype, int64_t index, double value) {
  const float single = (float)value;
  if (dtype == TILEMLP_FP32) {
    ((float *)data)[index] = single;
  } else {
    ((uint16_t *)data)[index] =
        (uint16_t)(dtype == TILEMLP_FP16 ? to_fp16(single) : round_off(to_bits(single), 16));
  }
}

/* SplitMix64's output function, over a counter. */
uint64_t random_bits(uint64_t seed, int64_t index) {
  uint64_t z = ((seed << 32) + (uint64_t)index + 1) * UINT64_C(0x9e3779b97f4a7c15);
  z = (z ^ (z >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
  z = (z ^ (z >> 27)) * UINT64_C(0x94d049bb133111eb);
  return z ^ (z >> 31);
}

double random_value(uint64_t seed, int64_t index) {
  return ((double)(int64_t)(random_bits(seed, index) >> 40) * 0x1p-23 - 1) * sqrt(3);
}

void *allocate(int64_t count, int64_t size) {
  void *data = calloc(count ? (size_t)count : 1, (size_t)size);
  if (!data) {
    fputs("the tests ran out of host memory\n", stderr);
    abort();
  }
  return data;
}
