/* The model's operations. Activations stay on the device, so that nothing between two MLPs waits
 * for the GPU; the trainer's own operations go through the host. */
#include "ranks/model.h"

#include "ranks/rounding.h"
#include "support/device.h"
#include "support/numbers.h"
#include "tilemlp_adapters.h"

#include <stdlib.h>

enum { X_SEED = 1001, DY_SEED = 1002 };

double *fetch(const void *from, tilemlp_dtype dtype, int64_t count) {
  void *raw = allocate(count, element_bytes(dtype));
  if (count) device_download(raw, from, count * element_bytes(dtype));
  double *values = allocate(count, sizeof *values);
  for (int64_t i = 0; i < count; i++) values[i] = load_element(raw, dtype, i);
  free(raw);
  return values;
}

void store(void *to, tilemlp_dtype dtype, const double *values, int64_t count) {
  void *raw = allocate(count, element_bytes(dtype));
  for (int64_t i = 0; i < count; i++) store_element(raw, dtype, i, values[i]);
  if (count) device_upload(to, raw, count * element_bytes(dtype));
  free(raw);
}

void *pass_buffer(pass *run, int64_t bytes) {
  if (bytes == 0) return NULL;
  void *buffer = run->buffers[run->buffer_count++] = device_allocate(bytes);
  device_fill(buffer, 0xff, bytes);
  return buffer;
}

static int64_t row_elements(const pass *run) { return run->tokens * run->m->hidden; }

static void *new_rows(pass *run) {
  return pass_buffer(run, row_elements(run) * element_bytes(run->m->dtype));
}

static void *random_rows(pass *run, uint64_t seed) {
  double *values = allocate(row_elements(run), sizeof *values);
  for (int64_t i = 0; i < row_elements(run); i++) {
    values[i] = random_value(seed, (run->first * run->m->hidden) + i);
  }
  void *rows = new_rows(run);
  store(rows, run->m->dtype, values, row_elements(run));
  free(values);
  return rows;
}

/* ---- MLPs ---- */

/* A copy of a weight as the model's gather leaves it, or NULL if that changes nothing. */
static void *rounded_copy(const pass *run, const block *mlp, int param, tilemlp_pass which) {
  const model *m = run->m;
  const sharing how = expected_sharing(mlp->layer, param, m->gather, which, run->keep);
  if (how == UNROUNDED) return NULL;
  const tilemlp_shape shape = mlp->params[param]->shape;
  double *whole = fetch(mlp->params[param]->weights, m->dtype, shape.rows * shape.cols);
  const rounded weight = round_weight(whole, shape, how);
  void *copy = device_allocate(shape.rows * shape.cols * element_bytes(m->dtype));
  store(copy, m->dtype, weight.values, shape.rows * shape.cols);
  free_rounded(weight);
  free(whole);
  return copy;
}

static void run_in_one_process(pass *run, int index, tilemlp_pass which, tilemlp_args args) {
  const block *mlp = run->m->operations[index].mlp;
  static tilemlp_context *contexts[LAYERS];
  const tilemlp_config config = layers[mlp->layer].config(0);
  if (!contexts[mlp->layer]) {
    require_ok("create", layers[mlp->layer].create(&config, &contexts[mlp->layer]));
  }
  tilemlp_plan_options options = TILEMLP_INIT(tilemlp_plan_options);
  options.tokens = run->tokens;
  options.tile = (tilemlp_tile_policy){TILEMLP_TILE_COUNT, 1};
  if (run->m->gather) options.keep = run->keep; /* backward's weights may not give G and U */
  options.dx = mlp->no_dx ? TILEMLP_NONE : config.dtype;
  void *copies[TILEMLP_MAX_PARAMS] = {0};
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    if (!mlp->params[i]) continue;
    copies[i] = rounded_copy(run, mlp, i, which);
    args.weights[i] = copies[i] ? copies[i] : mlp->params[i]->weights;
    if (mlp->params[i]->packed) continue;
    options.grads[i] = TILEMLP_FP32;
    args.grads[i] = mlp->params[i]->grad;
    args.add_grads[i] = true;
  }
  tilemlp_plan *plan = NULL;
  tilemlp_plan_info info = TILEMLP_INIT(tilemlp_plan_info);
  require_ok("plan", tilemlp_plan_create(contexts[mlp->layer], &options, &plan));
  require_ok("describe", tilemlp_plan_describe(plan, &info));
  args.workspace = device_allocate(args.workspace_bytes = info.workspace_bytes);
  if (!run->saved[index]) run->saved[index] = pass_buffer(run, info.saved_bytes);
  args.saved = run->saved[index];
  args.saved_bytes = info.saved_bytes;
  require_ok("the one process",
             (which == TILEMLP_BACKWARD ? tilemlp_backward : tilemlp_forward)(plan, &args));
  device_free(args.workspace);
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    if (copies[i]) device_free(copies[i]);
  }
  tilemlp_plan_destroy(plan);
}

/* One set of scales serves all three weights. The blocks' differ, so that a misplaced shard shows.
 */
static const tilemlp_nf4_args *nf4_scales(void) {
  enum { BLOCKS = 200 };
  static tilemlp_nf4_args nf4;
  if (nf4.scales[0].absmax) return &nf4;
  double sizes[BLOCKS];
  for (int i = 0; i < BLOCKS; i++) sizes[i] = 0.06 + (0.02 * random_value(X_SEED, i));
  void *absmax = device_allocate(BLOCKS * sizeof(float));
  store(absmax, TILEMLP_FP32, sizes, BLOCKS);
  for (int i = 0; i < TILEMLP_MAX_WEIGHTS; i++) {
    nf4.scales[i] = (tilemlp_nf4_scales){.block = TILEMLP_NF4_BLOCK, .absmax = absmax};
  }
  return &nf4;
}

static void run_mlp(pass *run, int index, tilemlp_pass which, void *result) {
  const block *mlp = run->m->operations[index].mlp;
  tilemlp_args args = TILEMLP_INIT(tilemlp_args);
  args.x = run->values[index];
  args.stream = device_stream();
  const tilemlp_adapter_args adapter = {.scales = {4, 4, 0, 4},
                                        .dropouts = {0.25F, 0, 0, 0.25F},
                                        .seed = (uint64_t)index,
                                        .first_token = run->first};
  if (mlp->layer == ADAPTED) args.adapter = &adapter, args.nf4 = nf4_scales();
  if (which == TILEMLP_BACKWARD) {
    args.dy = run->grads[index + 1];
    args.dx = mlp->no_dx ? NULL : result;
  } else {
    args.y = result;
  }
  if (!run->batch) {
    run_in_one_process(run, index, which, args);
    return;
  }
  args.workspace = run->workspace;
  args.workspace_bytes = run->info.workspace_bytes;
  args.saved = run->saved[index];
  args.saved_bytes = run->info.saved_bytes;
  require_ok("run_mlp", tilemlp_run_mlp(run->batch, mlp->number, which, &args));
}

/* ---- The trainer's own tensors ---- */

typedef struct loan {
  const void *weights;
  void *grad;
  tilemlp_dtype grad_dtype;
} loan;

static loan borrow(const pass *run, const tensor *table, tilemlp_pass which) {
  loan lent = {table->weights, table->grad, TILEMLP_FP32};
  if (!run->batch) return lent;
  if (run->m->config.grads_in_weights_type) lent.grad_dtype = run->m->dtype;
  require_ok("acquire",
             tilemlp_acquire(run->batch, table->number, which, &lent.weights, &lent.grad));
  EXPECT((lent.grad != NULL) == (which == TILEMLP_BACKWARD && !table->frozen));
  return lent;
}

/* The weights have to be whole and current right up to the end of a use. */
static void give_back(const pass *run, const tensor *table, tilemlp_pass which, loan lent) {
  if (!run->batch) return;
  const int64_t count = table->shape.rows * table->shape.cols;
  double *actual = fetch(lent.weights, run->m->dtype, count);
  double *expected = fetch(table->weights, run->m->dtype, count);
  expect_near(run->m, "weights in use", actual, expected, count, 1);
  free(actual);
  free(expected);
  require_ok("release", tilemlp_release(run->batch, table->number, which));
}

/* One token. `flow` is its row of h in forward, and of dh in backward, where `grad` is not NULL. */
static void apply(const operation *op, int64_t token, const double *h, const double *table,
                  double *flow, double *grad) {
  const int64_t hidden = op->table->shape.cols;
  const int64_t start = op->kind == EMBED ? token % op->table->shape.rows * hidden : 0;
  for (int64_t i = 0; op->kind != HEAD && i < hidden; i++) {
    if (grad) grad[start + i] += flow[i] * (op->kind == SCALE ? h[i] : 1);
    if (op->kind == SCALE) flow[i] *= table[i];
    if (op->kind == EMBED && !grad) flow[i] += table[start + i];
  }
  for (int64_t row = 0; op->kind == HEAD && grad && row < op->table->shape.rows; row++) {
    double logit = 0;
    for (int64_t i = 0; i < hidden; i++) logit += table[(row * hidden) + i] * h[i];
    for (int64_t i = 0; i < hidden; i++) {
      flow[i] += op->weight * logit * table[(row * hidden) + i];
      grad[(row * hidden) + i] += op->weight * logit * h[i];
    }
  }
}

static void run_on_host(pass *run, int index, tilemlp_pass which, void *result) {
  const model *m = run->m;
  const operation *op = &m->operations[index];
  const bool back = which == TILEMLP_BACKWARD;
  const int64_t count = op->table->shape.rows * m->hidden;
  const loan lent = borrow(run, op->table, which);
  double *table = fetch(lent.weights, m->dtype, count);
  double *h = fetch(run->values[index], m->dtype, row_elements(run));
  double *flow =
      fetch(back ? run->grads[index + 1] : run->values[index], m->dtype, row_elements(run));
  double *grad =
      back && lent.grad ? fetch(lent.grad, lent.grad_dtype, count) : allocate(count, sizeof *grad);
  for (int64_t t = 0; t < run->tokens; t++) {
    apply(op, run->first + t, h + (t * m->hidden), table, flow + (t * m->hidden),
          back ? grad : NULL);
  }
  store(result, m->dtype, flow, row_elements(run));
  if (back && lent.grad) store(lent.grad, lent.grad_dtype, grad, count);
  give_back(run, op->table, which, lent);
  free(table);
  free(h);
  free(flow);
  free(grad);
}

/* ---- Passes ---- */

static void run_operation(pass *run, int index, tilemlp_pass which, void *result) {
  const operation *op = &run->m->operations[index];
  const loan around = op->inside ? borrow(run, op->inside, which) : (loan){0};
  (op->kind == MLP ? run_mlp : run_on_host)(run, index, which, result);
  if (op->inside) give_back(run, op->inside, which, around);
}

void run_forward(pass *run) {
  const int count = run->m->operation_count;
  run->workspace = pass_buffer(run, run->info.workspace_bytes);
  run->values[0] = random_rows(run, X_SEED);
  run->grads[count] = random_rows(run, DY_SEED);
  for (int i = 0; i < count; i++) {
    run->saved[i] = pass_buffer(run, run->info.saved_bytes);
    run->grads[i] = new_rows(run);
    run->values[i + 1] = new_rows(run);
  }
  for (int i = 0; i < count; i++) {
    run_operation(run, i, TILEMLP_FORWARD, run->values[i + 1]);
    if (run->m->operations[i].dead) run->values[i + 1] = run->values[i];
  }
}

void run_backward(pass *run) {
  for (int i = run->m->operation_count - 1; i >= 0; i--) {
    if (run->m->operations[i].dead) {
      run->grads[i] = run->grads[i + 1];
      continue;
    }
    if (run->m->operations[i].replayed) run_operation(run, i, TILEMLP_REPLAY, run->values[i + 1]);
    run_operation(run, i, TILEMLP_BACKWARD, run->grads[i]);
  }
}
