#include "support/adapters.h"

#include "support/numbers.h"

#include <math.h>
#include <stdlib.h>

void declare_adapters(problem *p, uint64_t seed) {
  const variant *layer = p->layer;
  p->adapter.seed = ~seed;
  p->adapter.first_token = (INT64_C(1) << 32) - 100;
  for (int weight = 0; weight <= TILEMLP_DOWN; ++weight) {
    const int64_t rank = layer->ranks[weight];
    if (rank == 0) continue;
    const int64_t units = weight == TILEMLP_GATE_UP ? 2 * p->intermediate : p->intermediate;
    const bool down = weight == TILEMLP_DOWN;
    p->shapes[a_slot(weight)] = (tilemlp_shape){rank, down ? units : layer->hidden};
    p->shapes[b_slot(weight)] = (tilemlp_shape){down ? layer->hidden : units, rank};
    p->adapter.scales[weight] = 0.75F + 0.25F * (float)weight;
    p->adapter.dropouts[weight] = layer->dropouts[weight];
  }
}

/* The weight whose adapter a projection would use. */
static int adapted_weight(const problem *p, projection which) {
  const variant *layer = p->layer;
  const bool own_gate = which == GATE && !layer->ungated && !layer->tie_gate;
  int weight = own_gate ? TILEMLP_GATE : TILEMLP_UP;
  if (layer->ranks[TILEMLP_GATE_UP]) weight = TILEMLP_GATE_UP;
  if (which == DOWN) weight = TILEMLP_DOWN;
  return weight;
}

static uint64_t split_mix(uint64_t state) {
  uint64_t z = state + UINT64_C(0x9e3779b97f4a7c15);
  z = (z ^ z >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
  z = (z ^ z >> 27) * UINT64_C(0x94d049bb133111eb);
  return z ^ z >> 31;
}

bool is_dropped(const tilemlp_adapter_args *adapter, int weight, int64_t row, int64_t col) {
  const uint64_t token = (uint64_t)(adapter->first_token + row);
  const uint64_t key = split_mix(split_mix(adapter->seed) + 4 * token + (uint64_t)weight);
  uint32_t h = (uint32_t)(key + (uint64_t)(col / 2) * 0x9e3779b9U);
  h = (h ^ h >> 16) * 0x21f0aaadU;
  h = (h ^ h >> 15 ^ (uint32_t)(key >> 32)) * 0x735a2d97U;
  h ^= h >> 15;
  return (col % 2 ? h >> 16 : h % 65536) < round(65536.0 * adapter->dropouts[weight]);
}

/* Where B has an output of the projection: in gate_up's, where a packed bias would. */
static int64_t b_index(const problem *p, projection which, int64_t output, int64_t k) {
  const int weight = adapted_weight(p, which);
  const int64_t row = weight == TILEMLP_GATE_UP ? bias_place(p, which, output).index : output;
  return row * p->layer->ranks[weight] + k;
}

typedef struct adapter_pass {
  const problem *p;
  int weight;
  thin_precision precision;
  double scale; /* with dropout's */
  matrix a, b, dropped, low;
} adapter_pass;

static void drop(const adapter_pass *pass, matrix m) {
  const tilemlp_adapter_args *adapter = &pass->p->adapter;
  for (int64_t i = 0; adapter->dropouts[pass->weight] > 0 && i < m.rows * m.cols; ++i) {
    if (is_dropped(adapter, pass->weight, i / m.cols, i % m.cols)) m.at[i] = 0;
  }
}

static void scale_and_round(const adapter_pass *pass, matrix m, double scale) {
  for (int64_t i = 0; i < m.rows * m.cols; ++i) {
    m.at[i] *= scale;
    if (pass->precision == EXACT) continue;
    uint16_t rounded = 0;
    store_element(&rounded, pass->p->layer->dtype, 0, m.at[i]);
    m.at[i] = load_element(&rounded, pass->p->layer->dtype, 0);
  }
}

static adapter_pass begin_pass(const problem *p, projection which, thin_precision precision,
                               matrix in) {
  const int weight = adapted_weight(p, which);
  const int64_t rank = p->layer->ranks[weight];
  const int64_t outputs = which == DOWN ? p->layer->hidden : p->intermediate;
  const tilemlp_dtype dtype = input_dtype(p, a_slot(weight));
  const adapter_pass pass = {.p = p,
                             .weight = weight,
                             .precision = precision,
                             .scale = p->adapter.scales[weight] /
                                      (1 - (double)p->adapter.dropouts[weight]),
                             .a = zeros(rank, in.cols),
                             .b = zeros(outputs, rank),
                             .dropped = zeros(in.rows, in.cols),
                             .low = zeros(in.rows, rank)};
  for (int64_t i = 0; i < rank * in.cols; ++i) {
    pass.a.at[i] = load_element(p->inputs[a_slot(weight)], dtype, i);
  }
  for (int64_t i = 0; i < outputs * rank; ++i) {
    pass.b.at[i] =
        load_element(p->inputs[b_slot(weight)], dtype, b_index(p, which, i / rank, i % rank));
  }
  scale_and_round(&pass, pass.a, 1);
  scale_and_round(&pass, pass.b, 1);
  for (int64_t i = 0; i < in.rows * in.cols; ++i) pass.dropped.at[i] = in.at[i];
  drop(&pass, pass.dropped);
  add_product(pass.low, pass.dropped, false, pass.a, true);
  scale_and_round(&pass, pass.low, pass.scale);
  return pass;
}

static void end_pass(const adapter_pass *pass) {
  free(pass->a.at);
  free(pass->b.at);
  free(pass->dropped.at);
  free(pass->low.at);
}

void add_adapter(const problem *p, projection which, thin_precision precision, matrix in,
                 matrix out) {
  if (!p->layer->ranks[adapted_weight(p, which)]) return;
  const adapter_pass pass = begin_pass(p, which, precision, in);
  add_product(out, pass.low, false, pass.b, true);
  end_pass(&pass);
}

void add_adapter_grads(const problem *p, projection which, thin_precision precision, matrix in,
                       matrix out_grad, matrix in_grad, double *const *grads) {
  if (!p->layer->ranks[adapted_weight(p, which)]) return;
  const adapter_pass pass = begin_pass(p, which, precision, in);
  const int64_t rank = pass.low.cols;
  const matrix low_grad = zeros(in.rows, rank), term = zeros(in.rows, in.cols);
  add_product(low_grad, out_grad, false, pass.b, false);
  scale_and_round(&pass, low_grad, pass.scale);
  add_product(term, low_grad, false, pass.a, false);
  drop(&pass, term);
  for (int64_t i = 0; i < in.rows * in.cols; ++i) in_grad.at[i] += term.at[i];

  if (grads) {
    const matrix a_grad = {grads[a_slot(pass.weight)], rank, in.cols};
    const matrix b_grad = zeros(out_grad.cols, rank);
    add_product(a_grad, low_grad, true, pass.dropped, false);
    add_product(b_grad, out_grad, true, pass.low, false);
    for (int64_t i = 0; i < b_grad.rows * rank; ++i) {
      grads[b_slot(pass.weight)][b_index(p, which, i / rank, i % rank)] += b_grad.at[i];
    }
    free(b_grad.at);
  }
  free(term.at);
  free(low_grad.at);
  end_pass(&pass);
}

void adapt_norms(const problem *p, projection which, double *norms) {
  if (!p->layer->ranks[adapted_weight(p, which)]) return;
  const int64_t hidden = p->layer->hidden, units = p->intermediate;
  const matrix none = {.cols = which == DOWN ? units : hidden};
  const adapter_pass pass = begin_pass(p, which, AS_THE_LAYER, none);
  const int64_t rank = pass.a.rows;
  for (int64_t k = 0; k < rank; ++k) {
    double length = 0;
    for (int64_t h = 0; h < hidden; ++h) {
      length = hypot(length, which == DOWN ? pass.b.at[h * rank + k] : pass.a.at[k * hidden + h]);
    }
    for (int64_t u = 0; u < units; ++u) {
      const double own = which == DOWN ? pass.a.at[k * units + u] : pass.b.at[u * rank + k];
      norms[u] = hypot(norms[u], pass.scale * own * length);
    }
  }
  end_pass(&pass);
}
