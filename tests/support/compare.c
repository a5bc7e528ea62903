#include "support/compare.h"

#include "support/device.h"
#include "support/numbers.h"
#include "support/report.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

/* Errors have long tails: the worst among millions of elements is many times the typical one. */
static const double element_allowance = 24;

double usual_limit(tilemlp_dtype dtype) {
  return dtype == TILEMLP_FP32 ? 1e-5 : 2 * unit_roundoff(dtype);
}

double model_limit(void) { return device_is_gpu() ? 0.035 : 0.01; }

double root_mean_square(const double *values, int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += values[i] * values[i];
  return count ? sqrt(sum / (double)count) : 0;
}

deviation measure(const void *actual, tilemlp_dtype dtype, const double *expected, int64_t count) {
  const double typical = root_mean_square(expected, count) + DBL_MIN;
  deviation d = {0};
  for (int64_t i = 0; i < count; ++i) {
    const double off = fabs(load_element(actual, dtype, i) - expected[i]);
    if (isnan(off)) return (deviation){NAN, NAN, i};
    const double size = fabs(expected[i]) + typical;
    if (off > d.worst * size) {
      d.worst = off / size;
      d.worst_index = i;
    }
    d.error += off * off;
  }
  if (count) d.error = sqrt(d.error / (double)count) / typical;
  return d;
}

/* The rows of a matrix, or its columns. */
typedef struct lines {
  int64_t count, step;
} lines;

/* Elements count relative to the lines that cross them. Otherwise one code that rounds the other
 * way in the largest row would set the error of every column. */
static double error_of_lines(const float *actual, const double *expected, lines along,
                             lines across) {
  double *weights = allocate(across.count, sizeof *weights);
  for (int64_t n = 0; n < across.count; ++n) {
    double size = 0;
    for (int64_t line = 0, i = n * across.step; line < along.count; ++line, i += along.step) {
      size += expected[i] * expected[i];
    }
    weights[n] = along.count > 1 && size > 0 ? 1 / size : 1;
  }
  double total = 0;
  for (int64_t line = 0; line < along.count; ++line) {
    double off = 0, size = DBL_MIN;
    for (int64_t n = 0, i = line * along.step; n < across.count; ++n, i += across.step) {
      off += weights[n] * (actual[i] - expected[i]) * (actual[i] - expected[i]);
      size += weights[n] * expected[i] * expected[i];
    }
    total += off / size;
  }
  free(weights);
  return sqrt(total / (double)along.count);
}

double balanced_error(const float *actual, const double *expected, tilemlp_shape shape) {
  const lines rows = {shape.rows, shape.cols}, cols = {shape.cols, 1};
  const double of_rows = error_of_lines(actual, expected, rows, cols);
  if (shape.rows == 1) return of_rows;
  const double of_cols = error_of_lines(actual, expected, cols, rows);
  return of_cols > of_rows ? of_cols : of_rows;
}

/* The box around the wrong elements tells an edge or a tile from a wrong formula. */
static void complain_where(const char *name, const void *actual, tilemlp_dtype dtype,
                           const double *expected, tilemlp_shape shape, double limit, deviation d) {
  const double typical = root_mean_square(expected, shape.rows * shape.cols);
  int64_t wrong = 0, top = -1, bottom = -1, left = -1, right = -1;
  for (int64_t i = 0; i < shape.rows * shape.cols; ++i) {
    const double off = fabs(load_element(actual, dtype, i) - expected[i]);
    if (off <= element_allowance * limit * (fabs(expected[i]) + typical)) continue;
    const int64_t col = i % shape.cols;
    bottom = i / shape.cols;
    if (wrong++ == 0) top = bottom;
    if (left < 0 || col < left) left = col;
    if (col > right) right = col;
  }
  complain("%s: error %.3g, limit %.3g; [%" PRId64 ",%" PRId64 "] is %g, not %g; %" PRId64
           " of %" PRId64 "x%" PRId64 " far off, in [%" PRId64 "..%" PRId64 ",%" PRId64 "..%" PRId64
           "]",
           name, d.error, limit, d.worst_index / shape.cols, d.worst_index % shape.cols,
           load_element(actual, dtype, d.worst_index), expected[d.worst_index], wrong, shape.rows,
           shape.cols, top, bottom, left, right);
}

double expect_close(const char *name, const void *actual, tilemlp_dtype dtype,
                    const double *expected, tilemlp_shape shape, double limit) {
  const deviation d = measure(actual, dtype, expected, shape.rows * shape.cols);
  const bool close = d.error <= limit && d.worst <= element_allowance * limit; /* NaN is not */
  if (!close) complain_where(name, actual, dtype, expected, shape, limit, d);
  return d.error;
}
