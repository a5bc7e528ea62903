/* One call of CBLAS, and how a product is cut into such calls. */
#ifndef TILEMLP_CPU_BLAS_H
#define TILEMLP_CPU_BLAS_H

#include "bundle/kernels.h"
#include "cpu/environment.h"

#include <cblas.h>

/* The size of the fewest equal parts, none above `most`, that cover `size`. */
static int64_t even_part(int64_t size, int64_t most) {
  const int64_t parts = (size + most - 1) / most;
  return (size + parts - 1) / parts;
}

static void sgemm(const tilemlp_matrix *left, const tilemlp_matrix *right,
                  const tilemlp_matrix *out, bool add) {
  const fenv_t callers = enter_default_environment();
  cblas_sgemm(CblasRowMajor, left->transposed ? CblasTrans : CblasNoTrans,
              right->transposed ? CblasTrans : CblasNoTrans, (int)out->rows, (int)out->cols,
              (int)left->cols, 1.0F, left->data, (int)left->stride, right->data, (int)right->stride,
              add ? 1.0F : 0.0F, out->data, (int)out->stride);
  leave_default_environment(&callers);
}

#endif
