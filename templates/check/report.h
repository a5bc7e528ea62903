/* The lines of the table. */
#ifndef TILEMLP_CHECK_REPORT_H
#define TILEMLP_CHECK_REPORT_H

#include "check/transfer.h"

/* Relative L2 error. In a 16-bit type the untiled layer's is about one ROUNDOFF. FP8's is about
 * 0.065, from several factors that are each off by 0.027. */
#if LAYER_FP8
#define ERROR_LIMIT 0.12
#else
#define ERROR_LIMIT (LAYER_FP32 ? 1e-5 : 3 * ROUNDOFF)
#endif

static void print_label(const char *label) { printf("  %-10s", label); }

static void print_bytes(double bytes) {
  static const char *const units[] = {"KiB", "MiB", "GiB"};
  int unit = 0;
  double amount = bytes / 1024;
  while (amount >= 1024 && unit < 2) {
    amount /= 1024;
    unit++;
  }
  printf("%.*f %s", amount < 10 ? 2 : 1, amount, units[unit]);
}

static void print_adapters(void) {
  if (LAYER_ADAPTER + LAYER_NF4 == 0) return;
  static const char *const names[] = {"gate", "up", "gate_up", "down"};
  const int ranks[] = {LAYER_GATE_RANK, LAYER_UP_RANK, LAYER_GATE_UP_RANK, LAYER_DOWN_RANK};
  print_label("weights");
  printf("frozen%s", LAYER_NF4 ? ", in NF4" : "");
  const char *before = "; adapters on";
  for (int i = 0; i < 4; i++) {
    if (ranks[i] == 0) continue;
    printf("%s %s (rank %d)", before, names[i], ranks[i]);
    before = ",";
  }
  printf("\n");
}

static void print_routing(routing_kind kind, int64_t tokens) {
  if (!LAYER_EXPERTS) return;
  int64_t rows[EXPERTS] = {0};
  for (int64_t token = 0; token < tokens; token++) {
    const route way = draw_route(kind, token);
    for (int k = 0; k < TOP_K; k++) rows[way.experts[k]]++;
  }
  int64_t least = rows[0];
  int64_t most = rows[0];
  for (int expert = 0; expert < EXPERTS; expert++) {
    least = clamp(least, 0, rows[expert]);
    most = clamp(most, rows[expert], INT64_MAX);
  }
  print_label("experts");
  printf("%d of %d for each token; %s routing, with %" PRId64 " to %" PRId64 " rows an expert\n",
         TOP_K, EXPERTS, kind == EVEN_ROUTING ? "even" : "uneven", least, most);
}

static void print_plan(const tilemlp_context_info *layer, const tilemlp_plan_info *plan,
                       int64_t tokens, routing_kind routing) {
  printf("%s on %s: %" PRId64 " x %" PRId64 ", %s, %s%s, %" PRId64 " tokens\n", layer->name,
         layer->target, HIDDEN, UNITS, LAYER_ACTIVATION_NAME, tilemlp_dtype_name(layer->dtype),
         LAYER_FP8 ? " with FP8 products" : "", tokens);
  print_adapters();
  print_routing(routing, tokens);
  print_label("path");
  printf("%s", plan->path == TILEMLP_PATH_FUSED ? "fused" : "library");
  if (layer->why_not_fused) printf(" (%s)", layer->why_not_fused);
  printf("\n");
  print_label("tiles");
  printf("%" PRId64 " of %" PRId64 " rows", plan->tiles, plan->rows);
  if (plan->blocks > 1)
    printf(", %" PRId64 " blocks of %" PRId64 " units", plan->blocks, plan->block);
  if (plan->forward_rows != plan->rows) printf("; %" PRId64 " rows in forward", plan->forward_rows);
  printf("\n");
}

static void print_samples(const reference *exact) {
  int64_t left_out = 0;
  for (int64_t i = 0; i < exact->inputs->tokens; i++) left_out += exact->inputs->left_out[i];
  print_label("error");
  printf("against float64 on %" PRId64 " tokens and %" PRId64 " units; limit %.1e\n",
         exact->tokens.count, exact->units.count, ERROR_LIMIT);
  if (follows_rounding()) {
    print_label("");
    printf("at a kink, float64 takes the side that FP8's rounding of x and the weights gives\n");
  }
  if (left_out == 0) return;
  print_label("");
  printf("%" PRId64 " tokens near a kink are left out of the gradients\n", left_out);

  bool checks_dx = false;
  for (int64_t i = 0; i < exact->tokens.count; i++) {
    checks_dx |= !exact->inputs->left_out[exact->tokens.indices[i]];
  }
  if (checks_dx) return;
  print_label("");
  printf("NOT CHECKED: %s; try fp32, or a smaller intermediate size\n",
         left_out == exact->inputs->tokens ? "every gradient" : "dx");
}

/* Returns whether the result is right. */
static bool print_error(const char *prefix, const char *name, comparison found) {
  char label[32];
  (void)snprintf(label, sizeof label, "%s%s", prefix, name);
  print_label("");
  printf("%-16s", label);
  if (!isfinite(found.size_squared)) {
    printf("UNDEFINED: even in float64, the formula is not finite on normal data\n");
    return false;
  }
  if (found.not_finite > 0) {
    printf("WRONG: %" PRId64 " values are not finite\n", found.not_finite);
    return false;
  }
  if (found.size_squared == 0 && found.error_squared == 0) {
    printf("zero, as is the reference\n");
    return true;
  }
  const double error = sqrt(found.error_squared / found.size_squared);
  const bool right = error <= ERROR_LIMIT; /* false for NaN */
  printf("%.1e%s\n", error, right ? "" : "  WRONG");
  return right;
}

/* The rate counts the products that ran, recomputation included. */
static void print_cost(const tilemlp_plan_info *plan, int64_t tokens, double seconds) {
  const double projections = LAYER_GATED && !LAYER_TIE_GATE ? 2 : 1;
  const double uses = LAYER_ADAPTER || LAYER_NF4 ? 2 : 3; /* of a weight's shape, in a step */
  const double product_rows = (uses * (projections + 1) * (double)tokens) +
                              (projections * (double)(tokens - plan->kept_rows));
  print_label("time");
  const int decimals = 2 + (seconds < 1e-2) + (seconds < 1e-3); /* `tilemlp tune` needs 4 digits */
  printf("%.*f ms, forward and backward; %.3g TFLOP/s\n", decimals, seconds * 1e3,
         2 * product_rows * HIDDEN * UNITS / fmax(seconds, 1e-9) / 1e12);

  print_label("scratch");
  print_bytes((double)plan->workspace_bytes);
  if (plan->saved_bytes > 0) {
    printf(", and kept per layer ");
    print_bytes((double)plan->saved_bytes);
  }
  /* It holds the projections and the activation of every token at once. */
  printf("; the untiled layer needs at least ");
  print_bytes((projections + 1) * (double)tokens * UNITS * ENCODED_BYTES);
  printf("\n");
}

#endif
