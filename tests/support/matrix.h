/* Dense row-major matrices in float64, for the references. */
#ifndef TESTS_MATRIX_H
#define TESTS_MATRIX_H

#include <stdbool.h>
#include <stdint.h>

typedef struct matrix {
  double *at; /* for the holder to free */
  int64_t rows, cols;
} matrix;

matrix zeros(int64_t rows, int64_t cols);

/* out += left * right, each transposed where its flag says so. */
void add_product(matrix out, matrix left, bool left_t, matrix right, bool right_t);

#endif
