/* A self-check's arguments, and the random problem that they ask for. */
#ifndef TILEMLP_CHECK_SETUP_H
#define TILEMLP_CHECK_SETUP_H

#include "check/experts.h"
#include "check/report.h"

static _Noreturn void refuse(const char *argument, const char *why) {
  const char *usage = "check [--tokens N] [--path auto|fused|library] [--seconds S]"
                      " [--routing even|uneven]";
  (void)fprintf(stderr, "check: %s: %s\nusage: %s\n", argument, why, usage);
  exit(2);
}

/* A long context on a GPU, and a step of about a second on two cores. */
static int64_t default_tokens(void) {
#ifdef TILEMLP_CUDA
  return 32768;
#else
  int64_t tokens = 8192;
  while (tokens > 128 && (double)tokens * TOP_K * HIDDEN * UNITS > 8e9) tokens /= 2;
  return tokens;
#endif
}

static int64_t parse_tokens(const char *text) {
  char *end = NULL;
  const int64_t tokens = strtoll(text, &end, 10);
  if (end == text || *end || tokens < 0) refuse("--tokens", "expected a whole number, 0 or more");
  if (tokens > (INT64_C(1) << 48) / HIDDEN) refuse("--tokens", "too many for any memory");
  return tokens;
}

static tilemlp_path parse_path(const char *text) {
  if (strcmp(text, "auto") == 0) return TILEMLP_PATH_AUTO;
  if (strcmp(text, "fused") == 0) return TILEMLP_PATH_FUSED;
  if (strcmp(text, "library") == 0) return TILEMLP_PATH_LIBRARY;
  refuse("--path", "expected auto, fused or library");
}

static routing_kind parse_routing(const char *text) {
  if (!LAYER_EXPERTS) refuse("--routing", "the layer has no experts");
  if (strcmp(text, "even") == 0) return EVEN_ROUTING;
  if (strcmp(text, "uneven") == 0) return UNEVEN_ROUTING;
  refuse("--routing", "expected even or uneven");
}

static double parse_seconds(const char *text) {
  char *end = NULL;
  const double seconds = strtod(text, &end);
  if (*end || !(seconds > 0 && seconds <= 3600)) {
    refuse("--seconds", "expected a number above 0, up to 3600");
  }
  return seconds;
}

/* `seconds` changes only if the arguments give it. It is NULL for a check that cannot take it. */
static tilemlp_plan_options parse_arguments(int argc, char **argv, routing_kind *routing,
                                            double *seconds) {
  tilemlp_plan_options options = TILEMLP_INIT(tilemlp_plan_options);
  options.tokens = default_tokens();
  *routing = EVEN_ROUTING;
  for (int i = 1; i < argc; i += 2) {
    const char *value = i + 1 < argc ? argv[i + 1] : "";
    if (strcmp(argv[i], "--tokens") == 0) {
      options.tokens = parse_tokens(value);
    } else if (strcmp(argv[i], "--path") == 0) {
      options.path = parse_path(value);
    } else if (strcmp(argv[i], "--routing") == 0) {
      *routing = parse_routing(value);
    } else if (strcmp(argv[i], "--seconds") == 0) {
      if (!seconds) refuse("--seconds", "only the check of a single process takes it");
      *seconds = parse_seconds(value);
    } else {
      refuse(argv[i], "unknown argument");
    }
  }
  return options;
}

/* Scaled so that the pre-activations have about unit variance, and an adapter adds a quarter. */
static problem *draw_problem(const tilemlp_shape *shapes, int64_t tokens, routing_kind routing) {
  problem *inputs = allocate_zeros(1, sizeof *inputs);
  inputs->tokens = tokens;
  inputs->routing = routing;
  inputs->left_out = allocate_zeros(tokens, sizeof(bool));
  seed_tensor(&inputs->x, TILEMLP_MAX_PARAMS, 1);
  seed_tensor(&inputs->dy, TILEMLP_MAX_PARAMS + 1, 1);
  for (int param = 0; param < TILEMLP_MAX_PARAMS; param++) {
    if (shapes[param].rows == 0) continue;
    const double weight = 1 / sqrt((double)(param == TILEMLP_DOWN ? UNITS : HIDDEN));
    const double factor = (param % 2 ? 0.5 / ADAPTER_SCALE : 1) / sqrt((double)shapes[param].cols);
    const double other = is_factor(param) ? factor : 0.5;
    seed_tensor(&inputs->params[param], param, param <= TILEMLP_DOWN ? weight : other);
    if (LAYER_NF4 && param <= TILEMLP_DOWN) make_nf4(&inputs->params[param], weight);
  }
  return inputs;
}

#endif
