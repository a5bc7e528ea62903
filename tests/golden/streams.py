"""The random numbers of tests/support/numbers.c."""

import math

import numpy as np


def random_bits(seed, count):
    z = np.arange(1, count + 1, dtype=np.uint64) + np.uint64(seed << 32)
    z *= np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def random_values(seed, count):
    return ((random_bits(seed, count) >> np.uint64(40)) * 2.0**-23 - 1) * math.sqrt(3)
