#include "ranks/rounding.h"

#include "support/numbers.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

enum { LARGEST_CODE = 126, SIGN = 128 };

static double code_size(int code) {
  static double sizes[LARGEST_CODE + 1];
  for (int i = 0; sizes[LARGEST_CODE] == 0; i++) {
    sizes[i] = i < 8 ? ldexp(i / 8.0, -6) : ldexp(1 + (i % 8 / 8.0), (i / 8) - 7);
  }
  return sizes[code];
}

/* The nearest code, and of two the even one. */
static int find_code(double size) {
  int below = 0;
  for (int step = 64; step > 0; step /= 2) {
    below += below + step < LARGEST_CODE && code_size(below + step) <= size ? step : 0;
  }
  const double middle = (code_size(below) + code_size(below + 1)) / 2;
  return below + (size > middle || (size == middle && below % 2 == 1));
}

/* The elements first, first + step, ... that have one scale. */
static void round_together(const double *weight, int64_t first, int64_t step, int64_t count,
                           sharing how, rounded *out) {
  double largest = 0;
  for (int64_t i = first, left = count; left > 0; i += step, left--) {
    const double size = isnan(weight[i]) ? INFINITY : fabs(weight[i]);
    if (size > largest) largest = size;
  }
  const int power = isinf(largest) || largest < 0x1p-119 ? -127 : ilogb(largest) - 8;
  out->scale = how == WHOLE_TENSOR ? fmaxf((float)largest / 448, FLT_MIN) : ldexpf(1, power);
  if (isinf(largest)) out->scale = NAN;

  for (int64_t i = first, left = count; left > 0; i += step, left--) {
    const int code = isinf(largest) ? 0 : find_code(fabsf((float)weight[i] / out->scale));
    const bool negative = !isinf(largest) && signbit(weight[i]);
    out->codes[i] = (uint8_t)(negative ? SIGN + code : code);
    out->exponents[i] = (uint8_t)(isinf(largest) ? 255 : power + 127);
    out->values[i] = (float)(negative ? -code_size(code) : code_size(code)) * out->scale;
  }
}

rounded round_weight(const double *weight, tilemlp_shape shape, sharing how) {
  const int64_t count = shape.rows * shape.cols;
  rounded out = {.exponents = allocate(count, 1),
                 .codes = allocate(count, 1),
                 .values = allocate(count, sizeof(double))};
  if (how == WHOLE_TENSOR) round_together(weight, 0, 1, count, how, &out);
  const bool down = how == COLUMN_BLOCKS;
  for (int64_t row = 0; how != WHOLE_TENSOR && row < shape.rows; row += down ? 32 : 1) {
    for (int64_t col = 0; col < shape.cols; col += down ? 1 : 32) {
      const int64_t left = down ? shape.rows - row : shape.cols - col;
      round_together(weight, (row * shape.cols) + col, down ? shape.cols : 1, left < 32 ? left : 32,
                     how, &out);
    }
  }
  return out;
}

void free_rounded(rounded weight) {
  free(weight.exponents);
  free(weight.codes);
  free(weight.values);
}

/* Stated for weights that are stored outputs by inputs. STACKED has their transposes. */
sharing expected_sharing(layer_id which, int param, tilemlp_gather format, tilemlp_pass pass,
                         int64_t keep) {
  if (format == TILEMLP_GATHER_DTYPE || param >= TILEMLP_GATE_BIAS) return UNROUNDED;
  if (format == TILEMLP_GATHER_FP8) return WHOLE_TENSOR;
  const bool kept = keep == TILEMLP_KEEP_ALL || (keep == TILEMLP_KEEP_SPEC && which == THIN);
  const bool column_wise =
      pass == TILEMLP_BACKWARD && which != TIED && (param == TILEMLP_DOWN || kept);
  return column_wise == (which == STACKED) ? ROW_BLOCKS : COLUMN_BLOCKS;
}
