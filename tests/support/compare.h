/* How far a result is from float64. */
#ifndef TESTS_COMPARE_H
#define TESTS_COMPARE_H

#include "tilemlp.h"

/* The relative L2 error that a layer of this type may have on random inputs: in the 16-bit types,
 * about twice that of PyTorch's untiled layer. The golden tests hold the tighter line. */
double usual_limit(tilemlp_dtype dtype);

/* An FP8 layer's, against float64. */
#define FP8_LIMIT 0.12

/* And against the model of its recipe. Sums that differ in their last bits flip a few codes, and
 * Hopper's FP8 tensor cores keep only about 14 bits of theirs. */
double model_limit(void);

double root_mean_square(const double *values, int64_t count);

typedef struct deviation {
  double error;        /* relative L2; NaN if any element is */
  double worst;        /* the largest error of an element, relative to its size plus the RMS */
  int64_t worst_index; /* the first NaN, if there is one */
} deviation;

deviation measure(const void *actual, tilemlp_dtype dtype, const double *expected, int64_t count);

/* The root mean square of the rows' relative L2 errors, or of the columns' if that is larger, so
 * that the small ones count as much as the large. */
double balanced_error(const float *actual, const double *expected, tilemlp_shape shape);

/* Complains if the error is above `limit`, or if one element is far enough off to be a fault
 * that the norm would hide. Returns the relative L2 error. */
double expect_close(const char *name, const void *actual, tilemlp_dtype dtype,
                    const double *expected, tilemlp_shape shape, double limit);

#endif
