#include "support/trial.h"

#include "support/bundle.h"
#include "support/compare.h"
#include "support/device.h"
#include "support/fp8_model.h"
#include "support/numbers.h"
#include "support/report.h"
#include "support/routing.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* ---- The layer, problems and scenarios -------------------------------------------------- */

const variant *tested_layer(void) {
  const variant *layer = find_variant(bundle_name());
  if (!layer) give_up("tests/support/variant.c does not describe %s", bundle_name());
  if (layer->fp8 && device_is_gpu() && !device_is_hopper()) skip_because("FP8 needs Hopper");
  return layer;
}

const variant *fp8_layer(void) {
  if (!tested_layer()->fp8) skip_because("the layer does not compute in FP8");
  if (tested_layer()->nf4) skip_because("FP8's own tests need weights that they can change");
  return tested_layer();
}

bool is_small_layer(void) { return tested_layer()->hidden * tested_layer()->intermediate < 100000; }

int64_t unit_grain(void) { return tested_layer()->fp8 ? 16 : 8; }

int64_t half_the_units(void) {
  return tested_layer()->intermediate / 2 / unit_grain() * unit_grain();
}

void require_ok(tilemlp_status status) {
  if (status.code == TILEMLP_OK && status.message[0] == '\0') return;
  complain("status %d: %s", (int)status.code, status.message);
  fail();
}

void expect_refusal(tilemlp_status status, tilemlp_code code, const char *words) {
  if (status.code == code && strstr(status.message, words)) return;
  complain("expected status %d with \"%s\", but got %d: %s", (int)code, words, (int)status.code,
           status.message);
}

tilemlp_context *shared_context(void) {
  static tilemlp_context *context;
  const tilemlp_config config = bundle_config(0);
  if (!context) require_ok(bundle_create(&config, &context));
  return context;
}

const char *why_not_fused(void) {
  tilemlp_context_info info = TILEMLP_INIT(tilemlp_context_info);
  require_ok(tilemlp_context_describe(shared_context(), &info));
  return info.why_not_fused;
}

problem solved_problem(int64_t tokens, uint64_t seed) {
  problem p = problem_draw(tested_layer(), tokens, 0, seed);
  problem_solve(&p);
  return p;
}

const problem *usual_problem(void) {
  static problem shared;
  if (!shared.layer) shared = solved_problem(301, 1);
  return &shared;
}

void want(scenario *s, const problem *p, int slot, tilemlp_dtype dtype) {
  if (slot == SLOT_X) s->options.dx = dtype;
  if (slot < PARAM_SLOTS && has_result(p, slot)) s->options.grads[slot] = dtype;
}

void want_all(scenario *s, const problem *p, tilemlp_dtype dtype) {
  for (int slot = 0; slot < SLOTS; ++slot) want(s, p, slot, dtype);
  if (p->layer->experts) s->options.routing_grad = dtype ? TILEMLP_FP32 : TILEMLP_NONE;
}

void add_all(scenario *s) {
  for (int slot = 0; slot < SLOT_Y; ++slot) s->add[slot] = true;
}

scenario usual_scenario(const problem *p, tilemlp_tile_kind kind, int64_t value) {
  scenario s = {.options = TILEMLP_INIT(tilemlp_plan_options)};
  s.options.tokens = p->tokens;
  s.options.tile = (tilemlp_tile_policy){kind, value};
  s.options.keep = TILEMLP_KEEP_NONE;
  want_all(&s, p, p->layer->dtype);
  return s;
}

scenario fp32_scenario(const problem *p) {
  scenario s = usual_scenario(p, TILEMLP_TILE_COUNT, 2);
  want_all(&s, p, TILEMLP_FP32);
  s.options.partial = true;
  return s;
}

tilemlp_plan_info describe_plan(const tilemlp_plan *plan) {
  tilemlp_plan_info info = TILEMLP_INIT(tilemlp_plan_info);
  require_ok(tilemlp_plan_describe(plan, &info));
  return info;
}

/* ---- Trials ----------------------------------------------------------------------------- */

tilemlp_dtype output_dtype(const trial *t, int slot) {
  const tilemlp_plan_options *options = &t->scenario.options;
  if (slot == SLOT_Y) return options->partial ? TILEMLP_FP32 : t->problem->layer->dtype;
  return slot == SLOT_X ? options->dx : options->grads[slot];
}

static void describe_trial(const trial *t) {
  static const char *const paths[] = {"auto", "fused", "library"};
  const scenario *s = &t->scenario;
  const tilemlp_plan_info *info = &t->info;
  char wanted[300] = "";
  for (int slot = 0, length = 0; slot < SLOT_Y; ++slot) {
    const tilemlp_dtype dtype = output_dtype(t, slot);
    if (dtype == TILEMLP_NONE) continue;
    length += snprintf(wanted + length, sizeof wanted - (size_t)length, " %s%s%s",
                       s->add[slot] ? "+" : "", result_name(slot),
                       dtype == t->problem->layer->dtype ? "" : ":32");
  }
  set_scene("%s T=%" PRId64 " I=%" PRId64 " forward_rows=%" PRId64 " rows=%" PRId64
            " block=%" PRId64 "%s sum_bytes=%d kept=%" PRId64 " sms=%d%s wanted:%s",
            paths[t->plan ? info->path : s->options.path], s->options.tokens,
            t->problem->intermediate, info->forward_rows, info->rows, info->block,
            info->blocks_outer ? " outer" : "", (int)info->sum_bytes, info->kept_rows,
            (int)s->multiprocessors, s->options.partial ? " partial" : "", wanted);
}

/* As large as the gradient, so that losing either one shows. */
static void *earlier_gradient(const problem *p, int slot, tilemlp_dtype dtype) {
  const int64_t count = slot_count(p, slot);
  const double typical = root_mean_square(p->expected[slot], count);
  void *values = allocate(count, element_bytes(dtype));
  for (int64_t i = 0; i < count; ++i) {
    store_element(values, dtype, i, random_value(1000 + slot, i) * (typical > 0 ? typical : 1));
  }
  return values;
}

static buffer tensor_buffer(int64_t count, tilemlp_dtype dtype, bool shifted) {
  return buffer_new(count * element_bytes(dtype), shifted ? element_bytes(dtype) : 0);
}

/* As the layer is given it. */
static const void *stored_input(const problem *p, int slot) {
  return is_packed(p, slot) ? p->packed[slot].codes : p->inputs[slot];
}

static void make_buffers(trial *t) {
  const problem *p = t->problem;
  const scenario *s = &t->scenario;
  for (int slot = 0; slot < SLOTS; ++slot) {
    if (!has_slot(p, slot)) continue;
    t->inputs[slot] =
        is_packed(p, slot)
            ? buffer_new((slot_count(p, slot) + 1) / 2, s->shift_in[slot])
            : tensor_buffer(slot_count(p, slot), input_dtype(p, slot), s->shift_in[slot]);
    device_upload(t->inputs[slot].data, stored_input(p, slot), t->inputs[slot].bytes);
    const tilemlp_dtype dtype = output_dtype(t, slot);
    if (dtype == TILEMLP_NONE) continue;
    t->outputs[slot] = tensor_buffer(slot_count(p, slot), dtype, s->shift_out[slot]);
    if (s->add[slot]) t->before[slot] = earlier_gradient(p, slot, dtype);
  }
  t->workspace = buffer_new(t->info.workspace_bytes, s->scratch_offset);
  t->saved = buffer_new(t->info.saved_bytes, s->scratch_offset);
}

static tilemlp_args make_args(const trial *t) {
  tilemlp_args args = TILEMLP_INIT(tilemlp_args);
  args.x = t->inputs[SLOT_X].data;
  args.dy = t->inputs[SLOT_Y].data;
  args.y = t->outputs[SLOT_Y].data;
  args.dx = t->outputs[SLOT_X].data;
  args.add_dx = t->before[SLOT_X] != NULL;
  for (int slot = 0; slot < PARAM_SLOTS; ++slot) {
    args.weights[slot] = t->inputs[slot].data;
    args.grads[slot] = t->outputs[slot].data;
    args.add_grads[slot] = t->before[slot] != NULL;
  }
  args.workspace = t->workspace.data;
  args.workspace_bytes = t->workspace.bytes;
  args.saved = t->saved.bytes ? t->saved.data : NULL;
  args.saved_bytes = t->saved.bytes;
  args.stream = device_stream();
  if (has_adapters(t->problem->layer)) args.adapter = &t->problem->adapter;
  return args;
}

static void give_routing(trial *t) {
  const int64_t bytes = 4 * loop_rows(t->problem);
  t->routing.indices = buffer_new(bytes, 0);
  t->routing.weights = buffer_new(bytes, 0);
  if (t->scenario.options.routing_grad) t->routing.grad = buffer_new(bytes, 0);
  device_upload(t->routing.indices.data, t->problem->routing.indices, bytes);
  device_upload(t->routing.weights.data, t->problem->routing.weights, bytes);
  t->args.routing_indices = (int32_t *)t->routing.indices.data;
  t->args.routing_weights = (float *)t->routing.weights.data;
  t->args.routing_grad = (float *)t->routing.grad.data;
}

static void give_nf4(trial *t) {
  tilemlp_nf4_args *nf4 = allocate(1, sizeof *nf4);
  for (int slot = 0; slot <= TILEMLP_DOWN; ++slot) {
    nf4->scales[slot] = nf4_upload(&t->problem->packed[slot], t->nf4_parts[slot]);
  }
  t->args.nf4 = nf4;
}

/* A context of its own is made from the problem's shapes, as a caller's would be. */
static tilemlp_context *context_for(const problem *p, const scenario *s) {
  const bool sliced = p->intermediate != p->layer->intermediate;
  if (!sliced && !s->multiprocessors && !s->tf32 && !s->fresh_context) return shared_context();
  tilemlp_config config = TILEMLP_INIT(tilemlp_config);
  config.dtype = p->layer->dtype;
  config.intermediate = sliced ? p->intermediate : 0;
  config.multiprocessors = s->multiprocessors;
  config.tf32 = s->tf32;
  for (int slot = 0; slot < PARAM_SLOTS; ++slot) config.shapes[slot] = p->shapes[slot];
  tilemlp_context *context = NULL;
  require_ok(bundle_create(&config, &context));
  return context;
}

trial trial_open(const problem *p, scenario s) {
  trial t = {.problem = p, .scenario = s};
  describe_trial(&t);
  t.context = context_for(p, &s);
  require_ok(tilemlp_plan_create(t.context, &s.options, &t.plan));
  t.info = describe_plan(t.plan);
  describe_trial(&t);
  if (s.options.path != TILEMLP_PATH_AUTO && t.info.path != s.options.path) {
    complain("the plan is not on the path that was forced");
  }
  make_buffers(&t);
  t.args = make_args(&t);
  if (p->layer->experts) give_routing(&t);
  if (p->layer->nf4) give_nf4(&t);
  trial_reset(&t);
  return t;
}

void trial_close(trial *t) {
  for (int slot = 0; slot < SLOTS; ++slot) {
    buffer_free(&t->inputs[slot]);
    buffer_free(&t->outputs[slot]);
    free(t->before[slot]);
    t->before[slot] = NULL;
  }
  buffer_free(&t->workspace);
  buffer_free(&t->saved);
  buffer_free(&t->routing.indices);
  buffer_free(&t->routing.weights);
  buffer_free(&t->routing.grad);
  for (int slot = 0; t->problem->layer->nf4 && slot <= TILEMLP_DOWN; ++slot) {
    for (int part = 0; part < NF4_PARTS; ++part) buffer_free(&t->nf4_parts[slot][part]);
  }
  if (t->problem->layer->nf4) free((void *)t->args.nf4);
  tilemlp_plan_destroy(t->plan);
  if (t->context != shared_context()) tilemlp_destroy(t->context);
}

void trial_reset(trial *t) {
  if (t->routing.grad.data) device_fill(t->routing.grad.data, POISON, t->routing.grad.bytes);
  for (int slot = 0; slot < SLOTS; ++slot) {
    const buffer *out = &t->outputs[slot];
    if (t->before[slot]) {
      device_upload(out->data, t->before[slot], out->bytes);
    } else if (out->data) {
      device_fill(out->data, POISON, out->bytes);
    }
  }
}

void trial_forward(trial *t) {
  device_fill(t->args.workspace, POISON, t->args.workspace_bytes);
  require_ok(tilemlp_forward(t->plan, &t->args));
}

void trial_backward(trial *t) {
  device_fill(t->args.workspace, POISON, t->args.workspace_bytes);
  require_ok(tilemlp_backward(t->plan, &t->args));
}

trial trial_step(const problem *p, scenario s) {
  trial t = trial_open(p, s);
  trial_forward(&t);
  trial_backward(&t);
  return t;
}

static double result_limit(const trial *t, int slot) {
  if (t->problem->tokens == 0) return 0;
  /* A plain sum of dy, which no 16-bit intermediate stands in the way of. */
  if (slot == TILEMLP_DOWN_BIAS) return usual_limit(output_dtype(t, slot));
  if (t->problem->layer->fp8) return FP8_LIMIT;
  /* TF32 has the fraction of fp16, and cuBLAS may truncate to it. */
  if (t->scenario.tf32) return 2 * usual_limit(TILEMLP_FP16);
  return usual_limit(t->problem->layer->dtype);
}

/* An expert without rows must be exact. The others are compared without it, since its zeros would
 * make their usual errors look large. */
static double check_experts(const problem *p, int slot, char *actual, tilemlp_dtype dtype,
                            const double *expected, double limit) {
  const int64_t each = slot_count(p, slot) / p->layer->experts, bytes = each * element_bytes(dtype);
  double *busy = allocate(slot_count(p, slot), sizeof *busy);
  int64_t count = 0;
  for (int64_t expert = 0; expert < p->layer->experts; ++expert) {
    if (root_mean_square(p->expected[slot] + expert * each, each) > 0) {
      memcpy(busy + count * each, expected + expert * each, (size_t)each * sizeof *busy);
      memmove(actual + count++ * bytes, actual + expert * bytes, (size_t)bytes);
    } else if (measure(actual + expert * bytes, dtype, expected + expert * each, each).error != 0) {
      complain("%s of expert %" PRId64 " has changed without a row", result_name(slot), expert);
    }
  }
  const tilemlp_shape shape = {count * each / p->shapes[slot].cols, p->shapes[slot].cols};
  const double error = expect_close(result_name(slot), actual, dtype, busy, shape, limit);
  free(busy);
  return error;
}

static double check_result(const trial *t, int slot, const char *name, const double *expected,
                           double limit) {
  const problem *p = t->problem;
  const tilemlp_dtype dtype = output_dtype(t, slot);
  double *total = NULL;
  if (t->before[slot]) {
    total = allocate(slot_count(p, slot), sizeof *total);
    for (int64_t i = 0; i < slot_count(p, slot); ++i) {
      total[i] = load_element(t->before[slot], dtype, i) + expected[i];
    }
  }
  void *actual = buffer_read(&t->outputs[slot], result_name(slot));
  if (total) expected = total;
  const double error = p->layer->experts && slot < PARAM_SLOTS
                           ? check_experts(p, slot, actual, dtype, expected, limit)
                           : expect_close(name, actual, dtype, expected, p->shapes[slot], limit);
  free(actual);
  free(total);
  return error;
}

static void check_against_model(const trial *t) {
  /* Among very few tokens, one code that a GPU flips is a large part of a result. */
  const bool few = device_is_gpu() && t->problem->tokens < 64;
  double *modelled[SLOTS];
  fp8_model_solve(t->problem, &t->scenario.options, t->info.rows, modelled);
  for (int slot = SLOTS - 1; slot >= 0; --slot) {
    char name[64];
    snprintf(name, sizeof name, "%s, against the model", result_name(slot));
    if (t->outputs[slot].data) {
      check_result(t, slot, name, modelled[slot], few ? FP8_LIMIT : model_limit());
    }
    free(modelled[slot]);
  }
}

/* Each element is one sum. Among very few, all may have cancelled to less than their errors show.
 */
static void check_routing(trial *t) {
  const problem *p = t->problem;
  buffer_expect(&t->routing.indices, p->routing.indices, "routing_indices");
  buffer_expect(&t->routing.weights, p->routing.weights, "routing_weights");
  if (!t->routing.grad.data) return;
  const double size = root_mean_square(p->routing.grad, loop_rows(p));
  const double cancelled = size > 0 ? fmax(1, sqrt(p->routing.grad_variance) / size) : 1;
  void *actual = buffer_read(&t->routing.grad, "routing_grad");
  t->routing.error = expect_close("routing_grad", actual, TILEMLP_FP32, p->routing.grad,
                                  (tilemlp_shape){p->tokens, p->layer->top_k},
                                  cancelled * result_limit(t, SLOT_Y));
  free(actual);
}

void trial_check(trial *t) {
  describe_trial(t);
  for (int slot = SLOTS - 1; slot >= 0; --slot) {
    if (t->outputs[slot].data) {
      t->errors[slot] = check_result(t, slot, result_name(slot), t->problem->expected[slot],
                                     result_limit(t, slot));
    }
    if (t->inputs[slot].data) {
      char name[64];
      snprintf(name, sizeof name, "the input shaped like %s", result_name(slot));
      buffer_expect(&t->inputs[slot], stored_input(t->problem, slot), name);
    }
  }
  if (t->problem->model) check_against_model(t);
  if (t->routing.indices.data) check_routing(t);
  if (t->workspace.data) free(buffer_read(&t->workspace, "the workspace"));
  free(buffer_read(&t->saved, "saved"));
}

void expect_same_results(const trial *t, const trial *other) {
  for (int slot = 0; slot < SLOTS; ++slot) {
    if (!t->outputs[slot].data) continue;
    void *bytes = buffer_read(&other->outputs[slot], result_name(slot));
    buffer_expect(&t->outputs[slot], bytes, result_name(slot));
    free(bytes);
  }
  if (!t->routing.grad.data) return;
  void *bytes = buffer_read(&other->routing.grad, "routing_grad");
  buffer_expect(&t->routing.grad, bytes, "routing_grad");
  free(bytes);
}

void expect_no_worse(const trial *tiled, const trial *whole) {
  for (int slot = 0; slot < SLOTS; ++slot) {
    /* A bias has too few elements for its error to be steady to a tenth. */
    const bool is_bias = slot >= TILEMLP_GATE_BIAS && slot <= TILEMLP_DOWN_BIAS;
    if (tiled->errors[slot] <= (is_bias ? 1.5 : 1.1) * whole->errors[slot]) continue;
    complain("%s: error %.3g in %" PRId64 " tiles, but %.3g in one", result_name(slot),
             tiled->errors[slot], tiled->info.tiles, whole->errors[slot]);
  }
}

void close_untouched(trial *t) {
  for (int slot = 0; slot < SLOTS; ++slot) {
    if (t->outputs[slot].data) buffer_expect(&t->outputs[slot], NULL, result_name(slot));
  }
  if (t->routing.grad.data) buffer_expect(&t->routing.grad, NULL, "routing_grad");
  buffer_expect(&t->workspace, NULL, "the workspace");
  buffer_expect(&t->saved, NULL, "saved");
  trial_forward(t);
  trial_backward(t);
  trial_check(t);
  trial_close(t);
}

trial run_trial(const problem *p, scenario s) {
  trial t = trial_step(p, s);
  trial_check(&t);
  trial_close(&t);
  return t;
}

void run_on_each_path(const problem *p, scenario s) {
  FOR_EACH_PATH(path) {
    s.options.path = path;
    run_trial(p, s);
  }
}
