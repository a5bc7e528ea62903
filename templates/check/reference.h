/* The layer in float64, one token and one unit at a time.
 *
 * A few tokens against every unit give whole rows of y and dx, and a few units against every token
 * give whole slices of the weights' gradients. So the check stays quick at any size. With experts
 * a token meets only the units of its own, times their routing weight.
 *
 * The gradient of a factor that all units share sums over every token and every unit. So it is
 * checked in a second step, in which only those few tokens have a dy. */
#ifndef TILEMLP_CHECK_REFERENCE_H
#define TILEMLP_CHECK_REFERENCE_H

#include "check/host.h"
#include "check/routing.h"
#include "check/slopes.h"

enum { MIN_SAMPLES = 4, MAX_SAMPLES = 256, ROUNDED_LENGTH = LAYER_FP8 ? LAYER_HIDDEN : 1 };
enum { MOST_RANK = LAYER_ADAPTER ? LAYER_MAX_RANK : 1 };

typedef double hidden_vector[LAYER_HIDDEN];

typedef struct problem {
  int64_t tokens;
  routing_kind routing;
  random_tensor x, dy, params[TILEMLP_MAX_PARAMS];
  bool *left_out;               /* per token: it came near a kink, so its row of dy is zero */
  hidden_vector *shared[ROLES]; /* the adapters' shared factors times their scale, by rank */
} problem;

/* A token's inputs, or its results: y in `forward` and dx in `backward`. */
typedef struct token_rows {
  double forward[LAYER_HIDDEN], backward[LAYER_HIDDEN];
  double rounded[ROUNDED_LENGTH]; /* x as FP8 has it, where kinks need that */

  /* Of the inputs: x or dy times the shared factor. Of the results: sums of the units' own. */
  double low[ROLES][MOST_RANK], low_squares[ROLES];

  route way;                                   /* of the inputs */
  double routing_grad[TOP_K], routing_squares; /* of the results, with the size of its terms */
} token_rows;

/* A unit's parameters, or their gradients. */
typedef struct unit_slices {
  double weights[ROLES][LAYER_HIDDEN], biases[ROLES];
  double rounded[DOWN][ROUNDED_LENGTH]; /* likewise gate and up */
  double own[ROLES][MOST_RANK];
} unit_slices;

typedef struct samples {
  int64_t count, indices[MAX_SAMPLES];
} samples;

typedef struct reference {
  problem *inputs;
  samples tokens, units;
  token_rows *token_inputs, *token_results; /* per sampled token */
  unit_slices *unit_params, *unit_grads;    /* per sampled unit; a tie's terms are its owner's */
  hidden_vector *down_bias_grad;            /* per expert */

  /* Of the second step. A gradient may have few terms, which cancel more than their errors do. */
  bool *unsampled; /* per token: its row of dy is zero */
  hidden_vector *shared_grads[ROLES];
  double least_size_squared[ROLES];
} reference;

/* As many of `size` indices as about half a second allows when each meets `partners` others: the
 * first, the last, and one from each equal stretch between. */
static samples choose_samples(int64_t size, int64_t partners) {
  const double affordable = 2e8 * thread_count() / ((double)(partners + 1) * (HIDDEN + 64));
  samples chosen = {.count = clamp(size, 0, clamp((int64_t)affordable, MIN_SAMPLES, MAX_SAMPLES))};
  for (int64_t i = 1; i < chosen.count; i++) {
    const int64_t begin = size * i / chosen.count;
    const int64_t length = (size * (i + 1) / chosen.count) - begin;
    const int64_t anywhere = begin + (int64_t)(uniform((uint64_t)i) * (double)length);
    chosen.indices[i] = i + 1 < chosen.count ? anywhere : size - 1;
  }
  return chosen;
}

static bool follows_rounding(void) { return LAYER_FP8 && may_have_kinks(); }

/* E4M3 has four significant bits and a least step of 2^-9, and a row's largest value becomes 448.
 * Ties are common, so the scaling is in fp32, as the layer's is. */
static void round_row(double *rounded, const double *row) {
  double largest = 0;
  for (int64_t h = 0; h < ROUNDED_LENGTH; h++) largest = fmax(largest, fabs(row[h]));
  const float scale = (float)largest / 448;
  for (int64_t h = 0; h < ROUNDED_LENGTH; h++) {
    const double code = (float)row[h] * (1 / scale);
    const double step = ldexp(1, ilogb(fmax(fabs(code), 0x1p-6)) - 3);
    rounded[h] = rint(code / step) * step * scale;
  }
}

static double dot(const double *a, const double *b) {
  enum { LANES = 8 }; /* independent sums, which the compiler may vectorise */
  double lanes[LANES] = {0};
  const int64_t whole = HIDDEN - (HIDDEN % LANES);
  for (int64_t h = 0; h < whole; h += LANES) {
    for (int lane = 0; lane < LANES; lane++) lanes[lane] += a[h + lane] * b[h + lane];
  }
  double total = 0;
  for (int lane = 0; lane < HIDDEN % LANES; lane++) total += a[whole + lane] * b[whole + lane];
  for (int lane = 0; lane < LANES; lane++) total += lanes[lane];
  return total;
}

static void add_scaled(double *restrict sum, double scale, const double *restrict term) {
  for (int64_t h = 0; h < HIDDEN; h++) sum[h] += scale * term[h];
}

/* What a role's weights are multiplied with. */
static const double *input_of(const token_rows *token, role r) {
  return r == DOWN ? token->backward : token->forward;
}

static void draw_token(const problem *inputs, int64_t token, token_rows *rows) {
  for (int64_t h = 0; h < HIDDEN; h++) {
    rows->forward[h] = value_at(&inputs->x, (token * HIDDEN) + h);
    rows->backward[h] = value_at(&inputs->dy, (token * HIDDEN) + h);
  }
  rows->way = draw_route(inputs->routing, token);
  if (follows_rounding()) round_row(rows->rounded, rows->forward);
  for (role r = FIRST_ROLE; r < ROLES; r++) {
    for (int64_t k = 0; k < rank_of(r); k++) {
      rows->low[r][k] = dot(input_of(rows, r), inputs->shared[r][k]);
    }
  }
}

static void draw_unit(const problem *inputs, int64_t unit, unit_slices *slices) {
  for (role r = FIRST_ROLE; r < ROLES; r++) {
    const place at = place_of(r, unit);
    for (int64_t h = 0; h < HIDDEN; h++) {
      slices->weights[r][h] = value_at(&inputs->params[at.weight], at.start + (h * at.step));
    }
    if (LAYER_BIAS && r != DOWN) {
      slices->biases[r] = value_at(&inputs->params[at.bias], at.bias_index);
    }
    if (follows_rounding() && r != DOWN) round_row(slices->rounded[r], slices->weights[r]);
    const adapter_place its = adapter_of(r, unit);
    for (int64_t k = 0; k < its.rank; k++) {
      slices->own[r][k] = value_at(&inputs->params[its.own], its.start + (k * its.step));
    }
  }
}

/* Where a token meets a unit: dG, dU and, for DOWN, A times the output scale. All three
 * are times the routing weight. */
typedef struct meeting {
  double factors[ROLES];
  bool near_kink;
  double routing_grad;
} meeting;

static double adapt(const token_rows *token, const unit_slices *unit, role r) {
  double total = 0;
  for (int64_t k = 0; k < rank_of(r); k++) total += token->low[r][k] * unit->own[r][k];
  return total;
}

static double project(const token_rows *token, const unit_slices *unit, role r, bool rounded) {
  if (r == GATE && !LAYER_GATED) return 0;
  return unit->biases[r] + adapt(token, unit, r) +
         (rounded ? dot(token->rounded, unit->rounded[r])
                  : dot(input_of(token, r), unit->weights[r]));
}

static meeting meet(const token_rows *token, const unit_slices *unit, double weight) {
  const double gate = project(token, unit, GATE, false);
  const double up = project(token, unit, UP, false);
  const double grad = LAYER_OUTPUT_SCALE * project(token, unit, DOWN, false);
  const slopes here = follows_rounding()
                          ? slopes_on_side(gate, up, project(token, unit, GATE, true),
                                           project(token, unit, UP, true))
                          : slopes_at(gate, up);
  return (meeting){{weight * grad * here.by_gate, weight * grad * here.by_up,
                    weight * LAYER_OUTPUT_SCALE * here.value},
                   !LAYER_FP8 && near_kink(gate, up, here),
                   grad * here.value};
}

static void add_routing_term(token_rows *sums, const route *way, int64_t expert, double term) {
  for (int k = 0; k < TOP_K; k++) {
    if (way->experts[k] != expert) continue;
    sums->routing_grad[k] += term;
    sums->routing_squares += term * term;
  }
}

/* The sampled tokens, against a share of all units. */
static void sum_over_units(const share *part) {
  reference *exact = part->job;
  const int64_t count = exact->tokens.count;
  unit_slices *unit = allocate_zeros(1, sizeof *unit);
  token_rows *sums = allocate_zeros(count, sizeof *sums);
  bool kinked[MAX_SAMPLES] = {0};
  for (int64_t index = part->begin; index < part->end; index++) {
    bool drawn = false;
    for (int64_t i = 0; i < count; i++) {
      const token_rows *token = &exact->token_inputs[i];
      const double weight = weight_for(&token->way, index / UNITS);
      if (weight == 0) continue;
      if (!drawn) draw_unit(exact->inputs, index, unit);
      drawn = true;
      const meeting met = meet(token, unit, weight);
      add_routing_term(&sums[i], &token->way, index / UNITS, met.routing_grad);
      kinked[i] |= met.near_kink;
      for (role r = FIRST_ROLE; r < ROLES; r++) {
        add_scaled(r == DOWN ? sums[i].forward : sums[i].backward, met.factors[r],
                   unit->weights[r]);
        for (int64_t k = 0; k < rank_of(r); k++) {
          sums[i].low[r][k] += met.factors[r] * unit->own[r][k];
          sums[i].low_squares[r] += pow(met.factors[r] * unit->own[r][k], 2);
        }
      }
    }
  }
  pthread_mutex_lock(part->lock);
  for (int64_t i = 0; i < count; i++) {
    token_rows *results = &exact->token_results[i];
    add_scaled(results->forward, 1, sums[i].forward);
    add_scaled(results->backward, 1, sums[i].backward);
    for (role r = FIRST_ROLE; r < ROLES; r++) {
      for (int64_t k = 0; k < rank_of(r); k++) results->low[r][k] += sums[i].low[r][k];
      results->low_squares[r] += sums[i].low_squares[r];
    }
    for (int k = 0; k < TOP_K; k++) results->routing_grad[k] += sums[i].routing_grad[k];
    results->routing_squares += sums[i].routing_squares;
    exact->inputs->left_out[exact->tokens.indices[i]] |= kinked[i];
  }
  pthread_mutex_unlock(part->lock);
  free(sums);
  free(unit);
}

static void add_token_terms(unit_slices *grads, const token_rows *token, const meeting *met) {
  for (role r = FIRST_ROLE; r < ROLES; r++) {
    const role owner = owner_of(r);
    add_scaled(grads->weights[owner], met->factors[r], input_of(token, r));
    if (r != DOWN) grads->biases[owner] += met->factors[r];
    for (int64_t k = 0; k < rank_of(r); k++) {
      grads->own[r == DOWN ? DOWN : owner][k] += met->factors[r] * token->low[r][k];
    }
  }
}

/* The sampled units, against a share of all tokens. */
static void sum_over_tokens(const share *part) {
  reference *exact = part->job;
  const int64_t count = exact->units.count;
  bool *left_out = exact->inputs->left_out;
  token_rows *token = allocate_zeros(1, sizeof *token);
  unit_slices *sums = allocate_zeros(count, sizeof *sums);
  hidden_vector *dy_sums = allocate_zeros(EXPERTS, sizeof *dy_sums);
  for (int64_t index = part->begin; index < part->end; index++) {
    meeting met[MAX_SAMPLES];
    int64_t met_units[MAX_SAMPLES];
    int64_t meetings = 0;
    draw_token(exact->inputs, index, token);
    for (int64_t i = 0; i < count; i++) {
      const double weight = weight_for(&token->way, exact->units.indices[i] / UNITS);
      if (weight == 0) continue;
      met[meetings] = meet(token, &exact->unit_params[i], weight);
      left_out[index] |= met[meetings].near_kink;
      met_units[meetings++] = i;
    }
    if (left_out[index]) continue;
    for (int64_t i = 0; i < meetings; i++) add_token_terms(&sums[met_units[i]], token, &met[i]);
    for (int k = 0; k < TOP_K; k++) {
      add_scaled(dy_sums[token->way.experts[k]], token->way.weights[k], token->backward);
    }
  }
  pthread_mutex_lock(part->lock);
  for (int64_t i = 0; i < count; i++) {
    for (role r = FIRST_ROLE; r < ROLES; r++) {
      add_scaled(exact->unit_grads[i].weights[r], 1, sums[i].weights[r]);
      exact->unit_grads[i].biases[r] += sums[i].biases[r];
      for (int64_t k = 0; k < rank_of(r); k++) exact->unit_grads[i].own[r][k] += sums[i].own[r][k];
    }
  }
  for (int expert = 0; expert < EXPERTS; expert++) {
    add_scaled(exact->down_bias_grad[expert], LAYER_OUTPUT_SCALE, dy_sums[expert]);
  }
  pthread_mutex_unlock(part->lock);
  free(dy_sums);
  free(sums);
  free(token);
}

static void draw_shared_factors(problem *inputs) {
  for (role r = FIRST_ROLE; r < ROLES; r++) {
    const adapter_place at = adapter_of(r, 0);
    inputs->shared[r] = allocate_zeros(at.rank, sizeof(hidden_vector));
    for (int64_t k = 0; k < at.rank; k++) {
      for (int64_t h = 0; h < HIDDEN; h++) {
        const int64_t index = (k * at.shared_by_rank) + (h * at.shared_by_hidden);
        inputs->shared[r][k][h] = ADAPTER_SCALE * value_at(&inputs->params[at.shared], index);
      }
    }
  }
}

/* Takes a sampled token's sums over the units on through the shared factors. */
static void add_shared_terms(reference *exact, int64_t sample) {
  const int64_t token = exact->tokens.indices[sample];
  token_rows *results = &exact->token_results[sample];
  exact->unsampled[token] = exact->inputs->left_out[token];
  for (role r = FIRST_ROLE; r < ROLES; r++) {
    const role holder = adapter_of(r, 0).shared == adapter_of(UP, 0).shared ? UP : r;
    const double *input = input_of(&exact->token_inputs[sample], r);
    const double scale = exact->unsampled[token] ? 0 : ADAPTER_SCALE;
    for (int64_t k = 0; k < rank_of(r); k++) {
      add_scaled(r == DOWN ? results->forward : results->backward, results->low[r][k],
                 exact->inputs->shared[r][k]);
      add_scaled(exact->shared_grads[holder][k], scale * results->low[r][k], input);
    }
    exact->least_size_squared[holder] +=
        scale * scale * results->low_squares[r] * dot(input, input);
  }
}

static void add_down_bias(const problem *inputs, const token_rows *token, token_rows *results) {
  for (int k = 0; k < TOP_K; k++) {
    for (int64_t h = 0; h < HIDDEN; h++) {
      const int64_t index = (token->way.experts[k] * HIDDEN) + h;
      const double bias = LAYER_OUTPUT_SCALE * value_at(&inputs->params[TILEMLP_DOWN_BIAS], index);
      results->forward[h] += token->way.weights[k] * bias;
      results->routing_grad[k] += token->backward[h] * bias;
    }
  }
}

/* Also fills inputs->left_out, so it comes before dy is uploaded. */
static reference *compute_reference(problem *inputs) {
  reference *exact = allocate_zeros(1, sizeof *exact);
  exact->inputs = inputs;
  draw_shared_factors(inputs);
  exact->unsampled =
      memset(allocate_zeros(inputs->tokens, sizeof(bool)), 1, (size_t)inputs->tokens);
  for (role r = FIRST_ROLE; r < ROLES; r++) {
    exact->shared_grads[r] = allocate_zeros(rank_of(r), sizeof(hidden_vector));
  }
  exact->tokens = choose_samples(inputs->tokens, TOP_K * UNITS);
  exact->units = choose_samples(EXPERTS * UNITS, inputs->tokens * TOP_K / EXPERTS);
  exact->down_bias_grad = allocate_zeros(EXPERTS, sizeof(hidden_vector));
  exact->token_inputs = allocate_zeros(exact->tokens.count, sizeof(token_rows));
  exact->token_results = allocate_zeros(exact->tokens.count, sizeof(token_rows));
  exact->unit_params = allocate_zeros(exact->units.count, sizeof(unit_slices));
  exact->unit_grads = allocate_zeros(exact->units.count, sizeof(unit_slices));
  for (int64_t i = 0; i < exact->tokens.count; i++) {
    draw_token(inputs, exact->tokens.indices[i], &exact->token_inputs[i]);
  }
  for (int64_t i = 0; i < exact->units.count; i++) {
    draw_unit(inputs, exact->units.indices[i], &exact->unit_params[i]);
  }

  in_parallel(sum_over_units, exact, EXPERTS * UNITS);
  in_parallel(sum_over_tokens, exact, inputs->tokens);

  for (int64_t i = 0; i < exact->tokens.count; i++) {
    token_rows *results = &exact->token_results[i];
    add_shared_terms(exact, i);
    if (LAYER_BIAS) add_down_bias(inputs, &exact->token_inputs[i], results);
    if (!inputs->left_out[exact->tokens.indices[i]]) continue;
    memset(results->backward, 0, sizeof results->backward);
    memset(results->routing_grad, 0, sizeof results->routing_grad);
    results->routing_squares = 0;
  }
  return exact;
}

static void free_reference(reference *exact) {
  for (role r = FIRST_ROLE; r < ROLES; r++) {
    free(exact->inputs->shared[r]);
    free(exact->shared_grads[r]);
  }
  free(exact->unsampled);
  free(exact->down_bias_grad);
  free(exact->token_inputs);
  free(exact->token_results);
  free(exact->unit_params);
  free(exact->unit_grads);
  free(exact);
}

#endif
