#include "support/matrix.h"

#include "support/numbers.h"

#include <cblas.h>

matrix zeros(int64_t rows, int64_t cols) {
  return (matrix){allocate(rows * cols, sizeof(double)), rows, cols};
}

void add_product(matrix out, matrix left, bool left_t, matrix right, bool right_t) {
  const int64_t depth = left_t ? left.rows : left.cols;
  if (out.rows == 0 || depth == 0) return;
  cblas_dgemm(CblasRowMajor, left_t ? CblasTrans : CblasNoTrans,
              right_t ? CblasTrans : CblasNoTrans, (int)out.rows, (int)out.cols, (int)depth, 1,
              left.at, (int)left.cols, right.at, (int)right.cols, 1, out.at, (int)out.cols);
}
