/* What each test spec means, stated again without the generator. */
#ifndef TESTS_VARIANT_H
#define TESTS_VARIANT_H

#include "tilemlp.h"

typedef struct activation_result {
  double value, by_gate, by_up;
} activation_result;

typedef enum weight_layout { SEPARATE, STACKED, INTERLEAVED } weight_layout;

typedef struct variant {
  const char *name;
  int64_t hidden, intermediate;
  tilemlp_dtype dtype;

  /* The value and its derivatives. An ungated layer is given up = 1, and its projection as gate. */
  activation_result (*activation)(double gate, double up);

  bool ungated, bias, in_out, tie_gate, tie_down, fp8;
  weight_layout layout;
  double output_scale; /* 0 for none */
  int64_t tile_rows;   /* the spec's tile.rows, if any */
  bool keeps_all;
  int32_t experts, top_k;           /* 0 for a dense layer */
  bool huge;                        /* its weights fit only the tests that are meant for it */
  int ranks[TILEMLP_DOWN + 1];      /* of each weight's adapter; 0 for none */
  float dropouts[TILEMLP_DOWN + 1]; /* that its tests pass, unless they say otherwise */
  bool fp32_factors, nf4;
} variant;

static inline bool has_adapters(const variant *layer) {
  return layer->ranks[0] || layer->ranks[1] || layer->ranks[2] || layer->ranks[3];
}

/* NULL if there is none. */
const variant *find_variant(const char *name);

/* Whether the activation stops growing with its arguments. */
bool is_clamped(const variant *layer);

/* Whether rounding could carry these values across a point where the derivative jumps. */
bool near_kink(const variant *layer, double gate, double up);

#endif
