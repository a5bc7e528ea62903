/* The tests' own number formats and random numbers, so that they share nothing with a bundle. */
#ifndef TESTS_NUMBERS_H
#define TESTS_NUMBERS_H

#include "tilemlp.h"

int64_t element_bytes(tilemlp_dtype dtype);

/* The largest relative error of one rounding. */
double unit_roundoff(tilemlp_dtype dtype);

double load_element(const void *data, tilemlp_dtype dtype, int64_t index);

/* Rounds to float and then to `dtype`, as PyTorch does. `value` must be in the type's range. */
void store_element(void *data, tilemlp_dtype dtype, int64_t index, double value);

/* Element `index` of the stream `seed`. tests/golden/make_fixtures.py repeats both. */
uint64_t random_bits(uint64_t seed, int64_t index);
double random_value(uint64_t seed, int64_t index); /* uniform, with mean 0 and variance 1 */

/* Zeroed, and never NULL. */
void *allocate(int64_t count, int64_t size);

#endif
