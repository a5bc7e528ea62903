#include "support/fp8_model.h"

#include "support/adapters.h"
#include "support/numbers.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static const double last_code = 448, spread = 4, headroom = 256;

/* ---- Rounding --------------------------------------------------------------------------- */

/* To `bits` significant bits, or to a multiple of `least_step` if that is coarser. */
static double round_to(double value, int bits, double least_step) {
  uint64_t exponent = 0;
  double leading = 0;
  memcpy(&exponent, &value, sizeof value);
  exponent &= UINT64_C(0x7ff) << 52;
  memcpy(&leading, &exponent, sizeof leading);
  const double step = leading / (1 << (bits - 1));
  const double shift = 0x1.8p52 * (step > least_step ? step : least_step);
  return (value + shift) - shift;
}

static double e4m3(double value) {
  return fabs(value) > last_code ? copysign(last_code, value) : round_to(value, 4, 0x1p-9);
}

static double inverse(double scale) { return scale < FLT_MIN ? 0 : 1 / scale; }

/* A 16-bit value often scales to halfway between two codes, so this follows a target's fp32. */
static double code_of(double value, double scale) {
  return e4m3((float)value * (float)inverse(scale));
}

static double scale_of(double largest) { return (float)((float)largest / last_code); }

/* ---- Factors ---------------------------------------------------------------------------- */

/* Element (i, j) stands for codes(i, j) * scales[i]. */
typedef struct cast_rows {
  matrix codes;
  double *scales, *norms;
} cast_rows;

static cast_rows cast_each_row(matrix m) {
  const cast_rows cast = {zeros(m.rows, m.cols), zeros(m.rows, 1).at, zeros(m.rows, 1).at};
  for (int64_t row = 0; row < m.rows; ++row) {
    const double *values = m.at + row * m.cols;
    double largest = 0, squares = 0;
    for (int64_t i = 0; i < m.cols; ++i) {
      largest = fmax(largest, fabs(values[i]));
      squares += values[i] * values[i];
    }
    cast.scales[row] = scale_of(largest);
    cast.norms[row] = sqrt(squares);
    for (int64_t i = 0; i < m.cols; ++i) {
      cast.codes.at[row * m.cols + i] = code_of(values[i], cast.scales[row]);
    }
  }
  return cast;
}

static void free_cast(cast_rows cast) {
  free(cast.codes.at);
  free(cast.scales);
  free(cast.norms);
}

/* Some rows of an input, each times its `fold`, to be summed down the columns. */
typedef struct folded {
  matrix values;
  const double *fold;
} folded;

/* What each of `count` inputs is worth once cast, where they share one scale for each column. */
static void cast_columns(const folded *inputs, int count, matrix *worth) {
  const int64_t rows = inputs->values.rows, cols = inputs->values.cols;
  double *scales = zeros(1, cols).at;
  for (int n = 0; n < count; ++n) {
    worth[n] = zeros(rows, cols);
    for (int64_t row = 0, i = 0; row < rows; ++row) {
      for (int64_t col = 0; col < cols; ++col, ++i) {
        worth[n].at[i] = inputs[n].values.at[i] * (float)inputs[n].fold[row];
        if (fabs(worth[n].at[i]) > scales[col]) scales[col] = fabs(worth[n].at[i]);
      }
    }
  }
  for (int64_t col = 0; col < cols; ++col) scales[col] = scale_of(scales[col]);
  for (int n = 0; n < count; ++n) {
    for (int64_t row = 0, i = 0; row < rows; ++row) {
      for (int64_t col = 0; col < cols; ++col, ++i) {
        worth[n].at[i] = code_of(worth[n].at[i], scales[col]) * scales[col];
      }
    }
  }
  free(scales);
}

/* G, U or dA, which passes through bf16: as a plain sum of codes, unless the layer has adapters. */
static matrix project(const problem *p, projection which, matrix in, cast_rows tokens,
                      cast_rows units) {
  const bool adapted = has_adapters(p->layer);
  const matrix out = zeros(tokens.codes.rows, units.codes.rows);
  add_product(out, tokens.codes, false, units.codes, true);
  for (int64_t i = 0; i < out.rows * out.cols; ++i) {
    const double sum = adapted ? out.at[i] : round_to(out.at[i], 8, 0);
    out.at[i] = sum * tokens.scales[i / out.cols] * units.scales[i % out.cols];
  }
  if (which == DOWN) {
    add_adapter_grads(p, DOWN, AS_THE_LAYER, out, in, out, NULL);
  } else {
    add_adapter(p, which, AS_THE_LAYER, in, out);
  }
  for (int64_t i = 0; adapted && i < out.rows * out.cols; ++i)
    out.at[i] = round_to(out.at[i], 8, 0);
  return out;
}

/* ---- The scales of dG, dU and A --------------------------------------------------------- */

/* One number for each projection: for GATE of dG, for UP of dU, and for DOWN of A. */
typedef struct triple {
  double of[3];
} triple;

static bool has_one_projection(const variant *layer) { return layer->ungated || layer->tie_gate; }

/* A lone projection is called up. */
static triple activate(const variant *layer, double gate, double up, double value_grad) {
  const double scale = layer->output_scale != 0 ? layer->output_scale : 1;
  const bool lone = has_one_projection(layer);
  activation_result f = layer->activation(lone ? up : gate, layer->ungated ? 1 : up);
  if (lone) f = (activation_result){f.value, 0, f.by_gate + (layer->ungated ? 0 : f.by_up)};
  return (triple){{scale * value_grad * f.by_gate, scale * value_grad * f.by_up, scale * f.value}};
}

typedef struct unit {
  double norms[3], biases[3];
} unit;

static triple sampled_limits(const variant *layer, double reach, double x_norm, const unit *u) {
  double points[2][5];
  for (projection which = GATE; which <= UP; ++which) {
    const double end = reach * x_norm * u->norms[which] + fabs(u->biases[which]);
    memcpy(points[which], (double[]){-end, -fmin(end, 1), 0, fmin(end, 1), end}, sizeof *points);
  }
  triple most = {0};
  for (int i = 0; i < (has_one_projection(layer) ? 5 : 25); ++i) {
    const triple one =
        activate(layer, points[GATE][i / 5], points[UP][i % 5], reach * u->norms[DOWN]);
    for (int k = 0; k < 3; ++k) most.of[k] = fmax(most.of[k], fabs(one.of[k]));
  }
  return most;
}

static triple limits(const variant *layer, double x_norm, const unit *u) {
  triple bound = sampled_limits(layer, 1, x_norm, u);
  const triple usual =
      sampled_limits(layer, fmin(spread / sqrt((double)layer->hidden), 1), x_norm, u);
  for (int k = 0; k < 3; ++k) {
    if (usual.of[k] > 0) bound.of[k] = fmin(fmax(bound.of[k], usual.of[k]), headroom * usual.of[k]);
  }
  return bound;
}

/* dG and dU have one limit for each token. */
static triple token_limits(const variant *layer, double x_norm, const unit *largest) {
  triple most = limits(layer, x_norm, largest);
  most.of[GATE] = most.of[UP] = fmax(most.of[GATE], most.of[UP]);
  return most;
}

/* Element (t, u) stands for codes(t, u) * by_token[t] * by_unit[u]. */
typedef struct made {
  matrix codes;
  double *by_token, *by_unit;
} made;

static void choose_unit_factors(const problem *p, const unit *units, const unit *largest,
                                made *out) {
  const double per_norm = inverse(fmax(largest->norms[GATE], largest->norms[UP]));
  for (int rung = 0; rung < 16; ++rung) {
    const double x_norm = rung ? pow(4, rung - 10) * sqrt((double)p->layer->hidden) * per_norm : 0;
    const triple whole = token_limits(p->layer, x_norm, largest);
    for (int64_t u = 0; u < p->intermediate; ++u) {
      const triple own = limits(p->layer, x_norm, &units[u]);
      for (int k = 0; k < 3; ++k) {
        if (whole.of[k] == 0) continue;
        out[k].by_unit[u] = fmax(out[k].by_unit[u], fmin(own.of[k] / whole.of[k], 1));
      }
    }
  }
}

/* ---- The layer -------------------------------------------------------------------------- */

struct fp8_model {
  matrix x, dy, y, dx;
  made made[3];
  double *factor_grads[PARAM_SLOTS];
};

static void round_made(const made *m, matrix values) {
  for (int64_t i = 0; i < values.rows * values.cols; ++i) {
    m->codes.at[i] = e4m3(values.at[i] * inverse(m->by_token[i / values.cols]) *
                          inverse(m->by_unit[i % values.cols]));
  }
}

static matrix worth_of(const made *m) {
  const matrix worth = zeros(m->codes.rows, m->codes.cols);
  for (int64_t i = 0; i < worth.rows * worth.cols; ++i) {
    worth.at[i] = m->codes.at[i] * m->by_token[i / worth.cols] * m->by_unit[i % worth.cols];
  }
  return worth;
}

/* Thin products read x and dy as they are, and dG, dU and A from their codes. */
static void add_thin_gradients(const problem *p, fp8_model *model) {
  for (int slot = TILEMLP_GATE_A; slot < PARAM_SLOTS; ++slot) {
    model->factor_grads[slot] = zeros(slot_count(p, slot), 1).at;
  }
  for (projection which = GATE; which <= DOWN; ++which) {
    const matrix worth = worth_of(&model->made[which]);
    const bool down = which == DOWN; /* whose input's gradient is in dA already */
    add_adapter_grads(p, which, AS_THE_LAYER, down ? worth : model->x, down ? model->dy : worth,
                      down ? worth : model->dx, model->factor_grads);
    free(worth.at);
  }
}

/* Chooses the scales in `out`, and returns the values that they are for in `values`. */
static void run_activation(const problem *p, const fp8_model *model, const matrix *weights,
                           made *out, matrix *values) {
  const cast_rows x = cast_each_row(model->x), dy = cast_each_row(model->dy);
  unit *units = allocate(p->intermediate, sizeof *units), largest = {0};
  for (projection which = GATE; which <= DOWN; ++which) {
    const cast_rows weight = cast_each_row(weights[which]);
    values[which] =
        project(p, which, which == DOWN ? model->dy : model->x, which == DOWN ? dy : x, weight);
    adapt_norms(p, which, weight.norms);
    for (int64_t u = 0; u < p->intermediate; ++u) {
      units[u].norms[which] = weight.norms[u];
      if (which != DOWN) units[u].biases[which] = bias_value(p, which, u);
      largest.norms[which] = fmax(largest.norms[which], weight.norms[u]);
      largest.biases[which] = fmax(largest.biases[which], fabs(units[u].biases[which]));
    }
    free_cast(weight);
  }
  choose_unit_factors(p, units, &largest, out);
  for (int64_t t = 0, i = 0; t < p->tokens; ++t) {
    const triple most = token_limits(p->layer, x.norms[t], &largest);
    for (int k = 0; k < 3; ++k) {
      out[k].by_token[t] = most.of[k] / last_code * (k == DOWN ? 1 : dy.norms[t]);
    }
    for (const unit *u = units; u < units + p->intermediate; ++u, ++i) {
      const triple one = activate(p->layer, values[GATE].at[i] + u->biases[GATE],
                                  values[UP].at[i] + u->biases[UP], values[DOWN].at[i]);
      for (int k = 0; k < 3; ++k) values[k].at[i] = one.of[k];
    }
  }
  free(units);
  free_cast(x);
  free_cast(dy);
}

/* y or dx: the sum over units of `count` of dG, dU and A, each times its weight. */
static matrix sum_over_units(const made *left, const matrix *weights, int count) {
  const matrix out = zeros(left->codes.rows, weights->cols);
  folded inputs[2];
  matrix worth[2];
  for (int n = 0; n < count; ++n) inputs[n] = (folded){weights[n], left[n].by_unit};
  cast_columns(inputs, count, worth);
  for (int n = 0; n < count; ++n) {
    add_product(out, left[n].codes, false, worth[n], false);
    free(worth[n].at);
  }
  for (int64_t i = 0; i < out.rows * out.cols; ++i) out.at[i] *= left->by_token[i / out.cols];
  return out;
}

fp8_model *fp8_model_new(const problem *p) {
  fp8_model *model = allocate(1, sizeof *model);
  model->x = read_tokens(p, SLOT_X);
  model->dy = read_tokens(p, SLOT_Y);
  made *m = model->made;
  matrix weights[3], values[3];
  for (projection which = GATE; which <= DOWN; ++which) {
    weights[which] = read_weight(p, which);
    m[which] = (made){zeros(p->tokens, p->intermediate), zeros(p->tokens, 1).at,
                      zeros(p->intermediate, 1).at};
  }
  run_activation(p, model, weights, m, values);
  round_made(&m[DOWN], values[DOWN]);
  model->y = sum_over_units(&m[DOWN], &weights[DOWN], 1);
  const matrix value = worth_of(&m[DOWN]);
  add_adapter(p, DOWN, AS_THE_LAYER, value, model->y);
  free(value.at);

  /* In backward, A and dU are terms of one sum if down is tied. */
  for (int64_t u = 0; p->layer->tie_down && u < p->intermediate; ++u) {
    m[UP].by_unit[u] = m[DOWN].by_unit[u] = fmax(m[UP].by_unit[u], m[DOWN].by_unit[u]);
  }
  for (int k = 0; k < 3; ++k) round_made(&m[k], values[k]);
  model->dx = sum_over_units(m, weights, 2); /* a lone projection's dG is zero, as are its scales */
  add_thin_gradients(p, model);
  for (int k = 0; k < 3; ++k) {
    free(weights[k].at);
    free(values[k].at);
  }
  return model;
}

void fp8_model_free(fp8_model *model) {
  if (!model) return;
  for (int k = 0; k < 3; ++k) {
    free(model->made[k].codes.at);
    free(model->made[k].by_token);
    free(model->made[k].by_unit);
  }
  for (int slot = 0; slot < PARAM_SLOTS; ++slot) free(model->factor_grads[slot]);
  free(model->x.at);
  free(model->dy.at);
  free(model->y.at);
  free(model->dx.at);
  free(model);
}

static matrix some_rows(matrix m, int64_t first, int64_t count) {
  return (matrix){m.at + first * m.cols, count, m.cols};
}

/* Each tile casts its own x and dy. A tied gradient sums both, so there they share scales. */
static void sum_over_tokens(const problem *p, int64_t tile_rows, bool share, matrix *grads) {
  const made *m = p->model->made;
  for (int64_t first = 0; first < p->tokens; first += tile_rows) {
    const int64_t rows = p->tokens - first < tile_rows ? p->tokens - first : tile_rows;
    const folded inputs[] = {{some_rows(p->model->x, first, rows), m[UP].by_token + first},
                             {some_rows(p->model->dy, first, rows), m[DOWN].by_token + first}};
    matrix worth[2];
    cast_columns(inputs, share ? 2 : 1, worth);
    if (!share) cast_columns(inputs + 1, 1, worth + 1);
    for (int k = 0; k < 3; ++k) {
      add_product(grads[k], some_rows(m[k].codes, first, rows), true, worth[k == DOWN], false);
    }
    free(worth[0].at);
    free(worth[1].at);
  }
}

static void add_biases(const problem *p, double *results[SLOTS]) {
  const double scale = p->layer->output_scale != 0 ? p->layer->output_scale : 1;
  const int64_t hidden = p->layer->hidden;
  for (int64_t t = 0; t < p->tokens; ++t) {
    for (int64_t h = 0; h < hidden; ++h) {
      results[SLOT_Y][t * hidden + h] += scale * bias_value(p, DOWN, h);
      results[TILEMLP_DOWN_BIAS][h] += scale * p->model->dy.at[t * hidden + h];
    }
    for (projection which = GATE; which <= UP; ++which) {
      const made *m = &p->model->made[which];
      for (int64_t u = 0; u < p->intermediate; ++u) {
        const place at = bias_place(p, which, u);
        results[at.slot][at.index] +=
            m->codes.at[t * p->intermediate + u] * m->by_token[t] * m->by_unit[u];
      }
    }
  }
}

void fp8_model_solve(const problem *p, const tilemlp_plan_options *options, int64_t tile_rows,
                     double *results[SLOTS]) {
  const int64_t hidden = p->layer->hidden;
  for (int slot = 0; slot < SLOTS; ++slot) results[slot] = zeros(slot_count(p, slot), 1).at;
  memcpy(results[SLOT_Y], p->model->y.at, (size_t)(p->tokens * hidden) * sizeof(double));
  memcpy(results[SLOT_X], p->model->dx.at, (size_t)(p->tokens * hidden) * sizeof(double));
  for (int slot = TILEMLP_GATE_A; slot < PARAM_SLOTS; ++slot) {
    memcpy(results[slot], p->model->factor_grads[slot],
           (size_t)slot_count(p, slot) * sizeof(double));
  }
  if (p->layer->bias) add_biases(p, results);

  matrix grads[3];
  for (int k = 0; k < 3; ++k) grads[k] = zeros(p->intermediate, hidden);
  sum_over_tokens(p, tile_rows, p->layer->tie_down && options->grads[TILEMLP_UP], grads);
  for (projection which = GATE; which <= DOWN; ++which) {
    for (int64_t u = 0; u < p->intermediate; ++u) {
      const place first = weight_place(p, which, u, 0);
      const int64_t step = weight_place(p, which, u, 1).index - first.index;
      for (int64_t h = 0; h < hidden; ++h) {
        results[first.slot][first.index + h * step] +=
            grads[which].at[u * hidden + h] * p->model->made[which].by_unit[u];
      }
    }
    free(grads[which].at);
  }
}
