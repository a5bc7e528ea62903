#include "support/routing.h"

#include "support/numbers.h"

#include <stdlib.h>
#include <string.h>

/* tests/golden/make_fixtures.py repeats the uneven kind, and the weights. */
static int32_t draw_index(routing_kind kind, int32_t experts, int64_t choice, uint64_t bits) {
  const int32_t strays[] = {experts, -1, INT32_MAX, INT32_MIN};
  const int32_t stray = strays[(bits >> 4) % 4];
  const int32_t one = (int32_t)((bits >> 16) % 65536) % experts;
  const int32_t other = (int32_t)(bits >> 48) % experts;
  const int32_t lesser = one < other ? one : other;
  switch (kind) {
  case UNEVEN_ROUTING:
    return bits % 16 == 0 ? stray : lesser;
  case EVEN_ROUTING:
    return (int32_t)(choice % experts);
  case ALL_TO_FIRST:
    return 0;
  case ALL_TO_LAST:
    return experts - 1;
  case ALL_TO_MIDDLE:
    return experts / 2;
  case FEW_IN_RANGE:
    return bits % 8 == 0 ? one : experts;
  default:
    return stray;
  }
}

void draw_routing(problem *p, routing_kind kind, uint64_t seed) {
  routing *r = &p->routing;
  if (!r->indices) r->indices = allocate(loop_rows(p), sizeof *r->indices);
  if (!r->weights) r->weights = allocate(loop_rows(p), sizeof *r->weights);
  for (int64_t i = 0; i < loop_rows(p); ++i) {
    r->indices[i] = draw_index(kind, p->layer->experts, i, random_bits(seed + 5000, i));
    r->weights[i] = (float)((1 + random_value(seed + 6000, i) / 2) / p->layer->top_k);
  }
}

/* One expert's rows as a dense problem. It borrows the expert's parameters. */
typedef struct part {
  variant layer;
  problem dense;
  int64_t *choices;
} part;

static int64_t row_bytes(const problem *p) {
  return p->layer->hidden * element_bytes(p->layer->dtype);
}

static char *row_of(const problem *p, int slot, int64_t row) {
  return (char *)p->inputs[slot] + row * row_bytes(p);
}

static void solve_part(part *one, const problem *p, int32_t expert) {
  problem *dense = &one->dense;
  one->layer = *p->layer;
  one->layer.experts = 0;
  *dense = (problem){.layer = &one->layer, .intermediate = p->intermediate};
  for (int64_t i = 0; i < loop_rows(p); ++i) {
    if (p->routing.indices[i] == expert) one->choices[dense->tokens++] = i;
  }
  for (int slot = 0; slot < PARAM_SLOTS; ++slot) {
    dense->shapes[slot] = p->shapes[slot];
    dense->shapes[slot].rows /= p->layer->experts;
    const int64_t bytes = slot_count(dense, slot) * element_bytes(p->layer->dtype);
    dense->inputs[slot] = (char *)p->inputs[slot] + expert * bytes;
  }
  dense->dy_weights = allocate(dense->tokens, sizeof(double));
  for (int slot = SLOT_X; slot <= SLOT_Y; ++slot) {
    dense->shapes[slot] = (tilemlp_shape){dense->tokens, p->layer->hidden};
    dense->inputs[slot] = allocate(dense->tokens, row_bytes(p));
    for (int64_t row = 0; row < dense->tokens; ++row) {
      const int64_t choice = one->choices[row];
      memcpy(row_of(dense, slot, row), row_of(p, slot, choice / p->layer->top_k),
             (size_t)row_bytes(p));
      dense->dy_weights[row] = p->routing.weights[choice];
    }
  }
  problem_solve(dense);
}

static void free_part(part *one) {
  for (int slot = 0; slot < PARAM_SLOTS; ++slot) one->dense.inputs[slot] = NULL;
  problem_free(&one->dense);
}

/* Returns whether the part has zeroed a token's dy, for a kink, which other experts must follow. */
static bool add_part(problem *p, const part *one, int32_t expert) {
  const problem *dense = &one->dense;
  const int64_t hidden = p->layer->hidden;
  for (int slot = 0; slot < PARAM_SLOTS; ++slot) {
    const int64_t count = slot_count(dense, slot);
    memcpy(p->expected[slot] + expert * count, dense->expected[slot],
           (size_t)count * sizeof(double));
  }
  bool kinked = false;
  for (int64_t row = 0; row < dense->tokens; ++row) {
    const int64_t choice = one->choices[row], token = choice / p->layer->top_k;
    for (int64_t h = 0; h < hidden; ++h) {
      const int64_t from = row * hidden + h, to = token * hidden + h;
      const double y = dense->expected[SLOT_Y][from];
      const double term = y * load_element(dense->inputs[SLOT_Y], p->layer->dtype, from);
      p->expected[SLOT_Y][to] += p->routing.weights[choice] * y;
      p->expected[SLOT_X][to] += dense->expected[SLOT_X][from];
      p->routing.grad[choice] += term;
      p->routing.grad_variance += term * term / (double)loop_rows(p);
    }
    char *dy = row_of(p, SLOT_Y, token);
    if (memcmp(dy, row_of(dense, SLOT_Y, row), (size_t)row_bytes(p)) == 0) continue;
    memset(dy, 0, (size_t)row_bytes(p));
    kinked = true;
  }
  return kinked;
}

void solve_experts(problem *p) {
  part one = {.choices = allocate(loop_rows(p), sizeof(int64_t))};
  for (bool kinked = true; kinked;) {
    for (int slot = 0; slot < SLOTS; ++slot) {
      free(p->expected[slot]);
      p->expected[slot] = allocate(slot_count(p, slot), sizeof(double));
    }
    free(p->routing.grad);
    p->routing.grad = allocate(loop_rows(p), sizeof(double));
    p->routing.grad_variance = 0;
    kinked = false;
    for (int32_t expert = 0; expert < p->layer->experts; ++expert) {
      solve_part(&one, p, expert);
      kinked |= add_part(p, &one, expert);
      free_part(&one);
    }
  }
  free(one.choices);
}
