#include "support/problem.h"

#include "support/adapters.h"
#include "support/fp8_model.h"
#include "support/numbers.h"
#include "support/routing.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

const char *result_name(int slot) {
  static const char *const names[SLOTS] = {
      "gate",         "up",        "gate_up", "down",   "gate_bias", "up_bias",
      "gate_up_bias", "down_bias", "gate_a",  "gate_b", "up_a",      "up_b",
      "gate_up_a",    "gate_up_b", "down_a",  "down_b", "dx",        "y"};
  return names[slot];
}

/* ---- Where things are stored ------------------------------------------------------------ */

/* The weight's slot, and the unit's position along that weight's output axis. */
static place input_side(const problem *p, projection which, int64_t unit) {
  const variant *layer = p->layer;
  if (layer->layout == STACKED) return (place){TILEMLP_GATE_UP, which * p->intermediate + unit};
  if (layer->layout == INTERLEAVED) return (place){TILEMLP_GATE_UP, 2 * unit + which};
  const bool own_gate = which == GATE && !layer->ungated && !layer->tie_gate;
  return (place){own_gate ? TILEMLP_GATE : TILEMLP_UP, unit};
}

static int bias_slot(int weight_slot) { return weight_slot - TILEMLP_GATE + TILEMLP_GATE_BIAS; }

static place element(const problem *p, int slot, int64_t out, int64_t in) {
  const int64_t cols = p->shapes[slot].cols;
  return (place){slot, p->layer->in_out ? in * cols + out : out * cols + in};
}

place weight_place(const problem *p, projection which, int64_t unit, int64_t feature) {
  if (which == DOWN && !p->layer->tie_down) return element(p, TILEMLP_DOWN, feature, unit);
  const place row = input_side(p, which == DOWN ? UP : which, unit);
  return element(p, row.slot, row.index, feature);
}

place bias_place(const problem *p, projection which, int64_t column) {
  if (which == DOWN) return (place){TILEMLP_DOWN_BIAS, column};
  const place row = input_side(p, which, column);
  return (place){bias_slot(row.slot), row.index};
}

static void declare_linear(problem *p, int slot, int64_t out, int64_t in) {
  p->shapes[slot] = p->layer->in_out ? (tilemlp_shape){in, out} : (tilemlp_shape){out, in};
  if (p->layer->bias) p->shapes[bias_slot(slot)] = (tilemlp_shape){1, out};
}

/* ---- Inputs ----------------------------------------------------------------------------- */

static double input_scale(const problem *p, int slot) {
  if (slot >= PARAM_SLOTS) return 1;
  if (is_factor(slot)) return (slot % 2 ? 0.5 : 1) / sqrt((double)p->shapes[slot].cols);
  if (slot >= TILEMLP_GATE_BIAS) return 0.25;
  return 1 / sqrt((double)(slot == TILEMLP_DOWN ? p->intermediate : p->layer->hidden));
}

/* Ten for each seed, and eight more far off for the factors. */
static uint64_t stream_of(uint64_t seed, int slot) {
  return 10 * seed + (slot < TILEMLP_GATE_A ? slot : slot - 8) + (is_factor(slot) ? 1 << 24 : 0);
}

problem problem_draw(const variant *layer, int64_t tokens, int64_t intermediate, uint64_t seed) {
  const int64_t units = intermediate ? intermediate : layer->intermediate;
  problem p = {.layer = layer, .tokens = tokens, .intermediate = units};
  const int64_t outputs = layer->layout == SEPARATE ? units : 2 * units;
  declare_linear(&p, input_side(&p, GATE, 0).slot, outputs, layer->hidden);
  declare_linear(&p, input_side(&p, UP, 0).slot, outputs, layer->hidden);
  declare_linear(&p, TILEMLP_DOWN, layer->hidden, units);
  if (layer->tie_down) p.shapes[TILEMLP_DOWN] = (tilemlp_shape){0, 0};
  p.shapes[SLOT_X] = p.shapes[SLOT_Y] = (tilemlp_shape){tokens, layer->hidden};
  declare_adapters(&p, seed);
  if (layer->experts) {
    for (int slot = 0; slot < PARAM_SLOTS; ++slot) p.shapes[slot].rows *= layer->experts;
    draw_routing(&p, UNEVEN_ROUTING, seed);
  }

  for (int slot = 0; slot < SLOTS; ++slot) {
    const int64_t count = slot_count(&p, slot);
    const double scale = input_scale(&p, slot);
    const uint64_t stream = stream_of(seed, slot);
    const bool packed = is_packed(&p, slot) && count > 0;
    if (packed) p.packed[slot] = nf4_draw(count, scale, (seed + slot) % 2 == 0, stream);
    p.inputs[slot] = allocate(count, element_bytes(input_dtype(&p, slot)));
    for (int64_t i = 0; i < count; ++i) {
      store_element(p.inputs[slot], input_dtype(&p, slot), i,
                    packed ? nf4_value(&p.packed[slot], i) : random_value(stream, i) * scale);
    }
  }
  return p;
}

void scale_input(problem *p, int slot, int64_t first, int64_t count, double factor) {
  const tilemlp_dtype dtype = input_dtype(p, slot);
  for (int64_t i = first; i < first + count; ++i) {
    store_element(p->inputs[slot], dtype, i, factor * load_element(p->inputs[slot], dtype, i));
  }
}

void problem_free(problem *p) {
  for (int slot = 0; slot < SLOTS; ++slot) {
    free(p->inputs[slot]);
    free(p->expected[slot]);
  }
  for (int slot = 0; slot <= TILEMLP_DOWN; ++slot) nf4_free(&p->packed[slot]);
  fp8_model_free(p->model);
  free(p->routing.indices);
  free(p->routing.weights);
  free(p->routing.grad);
  free(p->dy_weights);
}

/* ---- The reference ---------------------------------------------------------------------- */

static double input_at(const problem *p, place at) {
  return load_element(p->inputs[at.slot], p->layer->dtype, at.index);
}

double bias_value(const problem *p, projection which, int64_t column) {
  return p->layer->bias ? input_at(p, bias_place(p, which, column)) : 0;
}

matrix read_tokens(const problem *p, int slot) {
  const matrix m = zeros(p->tokens, p->layer->hidden);
  for (int64_t i = 0; i < m.rows * m.cols; ++i) m.at[i] = input_at(p, (place){slot, i});
  return m;
}

matrix read_weight(const problem *p, projection which) {
  const matrix m = zeros(p->intermediate, p->layer->hidden);
  for (int64_t unit = 0; unit < m.rows; ++unit) {
    for (int64_t feature = 0; feature < m.cols; ++feature) {
      m.at[unit * m.cols + feature] = input_at(p, weight_place(p, which, unit, feature));
    }
  }
  return m;
}

static matrix linear(const problem *p, projection which, matrix in, matrix weight) {
  const matrix out = zeros(p->tokens, which == DOWN ? weight.cols : weight.rows);
  for (int64_t i = 0; p->layer->bias && i < out.rows * out.cols; ++i) {
    out.at[i] = input_at(p, bias_place(p, which, i % out.cols));
  }
  add_product(out, in, false, weight, which != DOWN);
  add_adapter(p, which, EXACT, in, out);
  return out;
}

/* Adds to the gradients of the weight, of its bias and of `in`. Ties need no more than that. */
static void linear_grad(problem *p, projection which, matrix in, matrix weight, matrix out_grad,
                        matrix in_grad) {
  const matrix grad = zeros(weight.rows, weight.cols);
  add_product(grad, which == DOWN ? in : out_grad, true, which == DOWN ? out_grad : in, false);
  for (int64_t unit = 0; unit < grad.rows; ++unit) {
    for (int64_t feature = 0; feature < grad.cols; ++feature) {
      const place at = weight_place(p, which, unit, feature);
      p->expected[at.slot][at.index] += grad.at[unit * grad.cols + feature];
    }
  }
  for (int64_t i = 0; p->layer->bias && i < out_grad.rows * out_grad.cols; ++i) {
    const place at = bias_place(p, which, i % out_grad.cols);
    p->expected[at.slot][at.index] += out_grad.at[i];
  }
  add_product(in_grad, out_grad, false, weight, which == DOWN);
  add_adapter_grads(p, which, EXACT, in, out_grad, in_grad, p->expected);
  free(grad.at);
}

/* Returns the activation, and replaces gate and up by its derivatives. */
static matrix activate(problem *p, matrix gate, matrix up) {
  const variant *layer = p->layer;
  const int64_t row_bytes = layer->hidden * element_bytes(layer->dtype);
  const matrix value = zeros(gate.rows, gate.cols);
  for (int64_t i = 0; i < value.rows * value.cols; ++i) {
    if (near_kink(layer, gate.at[i], up.at[i])) {
      memset((char *)p->inputs[SLOT_Y] + i / value.cols * row_bytes, 0, (size_t)row_bytes);
    }
    const activation_result f = layer->activation(gate.at[i], layer->ungated ? 1 : up.at[i]);
    value.at[i] = f.value;
    gate.at[i] = f.by_gate;
    up.at[i] = layer->ungated ? 0 : f.by_up;
  }
  return value;
}

void problem_solve(problem *p) {
  if (p->layer->experts) {
    solve_experts(p);
    return;
  }
  for (int slot = 0; slot < SLOT_Y; ++slot) {
    p->expected[slot] = allocate(slot_count(p, slot), sizeof(double));
  }
  const matrix x = read_tokens(p, SLOT_X);
  const matrix weights[] = {read_weight(p, GATE), read_weight(p, UP), read_weight(p, DOWN)};
  const matrix pre[] = {linear(p, GATE, x, weights[GATE]), linear(p, UP, x, weights[UP])};
  const matrix value = activate(p, pre[GATE], pre[UP]);
  const matrix y = linear(p, DOWN, value, weights[DOWN]);
  p->expected[SLOT_Y] = y.at;

  const matrix dy = read_tokens(p, SLOT_Y);
  for (int64_t i = 0; p->layer->output_scale != 0 && i < y.rows * y.cols; ++i) {
    y.at[i] *= p->layer->output_scale;
    dy.at[i] *= p->layer->output_scale;
  }
  for (int64_t i = 0; p->dy_weights && i < dy.rows * dy.cols; ++i) {
    dy.at[i] *= p->dy_weights[i / dy.cols];
  }
  const matrix value_grad = zeros(value.rows, value.cols);
  const matrix dx = {p->expected[SLOT_X], x.rows, x.cols};
  linear_grad(p, DOWN, value, weights[DOWN], dy, value_grad);
  for (projection which = GATE; which <= UP; ++which) {
    for (int64_t i = 0; i < value.rows * value.cols; ++i) pre[which].at[i] *= value_grad.at[i];
    linear_grad(p, which, x, weights[which], pre[which], dx);
  }

  const matrix done[] = {x,       weights[GATE], weights[UP], weights[DOWN], pre[GATE],
                         pre[UP], value,         dy,          value_grad};
  for (size_t i = 0; i < sizeof done / sizeof *done; ++i) free(done[i].at);
  if (p->layer->fp8) p->model = fp8_model_new(p);
}
