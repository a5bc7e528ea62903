/* Experts on several ranks, against one process that takes all ranks' tokens. The layer tests hold
 * that process to float64. */
#include "ranks/suites.h"

#include "support/device.h"
#include "support/numbers.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { HIDDEN = 20, EXPERTS = 5, TOP_K = 2, PARAMS = 4, MICRO_BATCHES = 2 };

/* Everything on the device that a test has made. */
typedef struct pool {
  void *items[64];
  int count;
} pool;

static void *drawn(pool *all, int64_t count, uint64_t seed) {
  float *values = allocate(count, sizeof *values);
  for (int64_t i = 0; i < count; i++) values[i] = (float)random_value(seed, i) / 2;
  void *data = all->items[all->count++] = device_allocate(4 * count);
  device_upload(data, values, 4 * count);
  free(values);
  return data;
}

static int64_t size_of(int param) {
  const tilemlp_shape shape = layers[ROUTED].config(0).shapes[param];
  return shape.rows * shape.cols;
}

/* One expert gets no rows, and some indices are out of range. */
static tilemlp_args drawn_call(pool *all, int64_t tokens) {
  tilemlp_args args = TILEMLP_INIT(tilemlp_args);
  int32_t *indices = allocate(tokens * TOP_K, sizeof *indices);
  for (int64_t i = 0; i < tokens * TOP_K; i++) {
    indices[i] = 1 + (int32_t)(random_bits(1, i) % EXPERTS);
  }
  args.routing_indices = drawn(all, tokens * TOP_K, 0);
  device_upload((void *)args.routing_indices, indices, 4 * tokens * TOP_K);
  free(indices);
  args.routing_weights = drawn(all, tokens * TOP_K, 2);
  args.x = drawn(all, tokens * HIDDEN, 3);
  args.dy = drawn(all, tokens * HIDDEN, 4);
  args.y = drawn(all, tokens * HIDDEN, 5);
  args.dx = drawn(all, tokens * HIDDEN, 6);
  args.routing_grad = drawn(all, tokens * TOP_K, 7);
  return args;
}

static tilemlp_args in_one_process(pool *all, int64_t tokens) {
  tilemlp_args args = drawn_call(all, tokens);
  tilemlp_plan_options options = TILEMLP_INIT(tilemlp_plan_options);
  options.tokens = tokens;
  options.dx = options.routing_grad = TILEMLP_FP32;
  for (int param = 0; param < TILEMLP_MAX_PARAMS; param++) {
    if (!size_of(param)) continue;
    options.grads[param] = TILEMLP_FP32;
    args.weights[param] = drawn(all, size_of(param), 10 + param);
    args.grads[param] = drawn(all, size_of(param), 0);
  }
  const tilemlp_config config = layers[ROUTED].config(0);
  tilemlp_context *context = NULL;
  tilemlp_plan *plan = NULL;
  tilemlp_plan_info info = TILEMLP_INIT(tilemlp_plan_info);
  require_ok("create", layers[ROUTED].create(&config, &context));
  require_ok("plan", tilemlp_plan_create(context, &options, &plan));
  require_ok("describe", tilemlp_plan_describe(plan, &info));
  args.workspace = all->items[all->count++] = device_allocate(info.workspace_bytes);
  args.workspace_bytes = info.workspace_bytes;
  args.stream = device_stream();
  require_ok("forward", tilemlp_forward(plan, &args));
  require_ok("backward", tilemlp_backward(plan, &args));
  tilemlp_plan_destroy(plan);
  tilemlp_destroy(context);
  return args;
}

static void expect_times(const char *name, const float *actual, const float *expected,
                         int64_t count, float times) {
  float *both = allocate(2 * count, sizeof *both);
  if (count) device_download(both, actual, 4 * count);
  if (count) device_download(both + count, expected, 4 * count);
  int64_t i = 0;
  while (i < count && fabsf(both[i] - times * both[count + i]) <= 1e-4F * (1 + fabsf(both[i]))) i++;
  if (i < count) complain("rank %d: element %d of %s is off", everyone.rank, (int)i, name);
  free(both);
}

static void run_micro_batch(tilemlp_ranks *ranks, int32_t mlp, tilemlp_args args, int64_t tokens,
                            bool accumulate) {
  tilemlp_batch_options options = TILEMLP_INIT(tilemlp_batch_options);
  options.tokens = tokens;
  options.tile = (tilemlp_tile_policy){TILEMLP_TILE_COUNT, 1 + everyone.rank};
  options.accumulate = accumulate;
  tilemlp_batch *batch = NULL;
  tilemlp_batch_info info = TILEMLP_INIT(tilemlp_batch_info);
  require_ok("agree", tilemlp_ranks_agree(ranks, &options, &batch));
  require_ok("describe", tilemlp_batch_describe(batch, &info));
  args.workspace = device_allocate(args.workspace_bytes = info.workspace_bytes);
  tilemlp_run_mlp(batch, mlp, TILEMLP_FORWARD, &args);
  tilemlp_run_mlp(batch, mlp, TILEMLP_BACKWARD, &args);
  require_ok("finish", tilemlp_ranks_finish(batch));
  device_free(args.workspace);
}

/* They start as NaN, which the expert without rows must not be left with. */
static void lend_gradients(pool *all, tilemlp_mlp_options *options) {
  for (int param = 0; param < TILEMLP_MAX_PARAMS; param++) {
    if (!size_of(param)) continue;
    options->grads[param] = drawn(all, size_of(param), 0);
    device_fill(options->grads[param], 0xff, 4 * size_of(param));
  }
}

static void expect_gradients(const tilemlp_ranks *ranks, const tilemlp_mlp_options *added,
                             const tilemlp_args *whole) {
  for (int param = 0, number = 0; param < TILEMLP_MAX_PARAMS; param++) {
    if (!size_of(param)) continue;
    tilemlp_shard shard = TILEMLP_INIT(tilemlp_shard);
    require_ok("shard", tilemlp_ranks_shard(ranks, number++, &shard));
    EXPECT(sum_of_all(shard.copy ? 0 : shard.count) == size_of(param));
    if (added->grads[param]) {
      EXPECT(shard.weights == added->weights[param] && shard.grad == added->grads[param]);
    }
    expect_times(shard.name, shard.grad, (float *)whole->grads[param] + shard.first, shard.count,
                 MICRO_BATCHES);
  }
}

static void compare_with_one_process(backend which, const int64_t *tokens, bool routing_grad) {
  int64_t first = 0, total = 0;
  for (int rank = 0; rank < everyone.ranks; rank++) {
    if (rank == everyone.rank) first = total;
    total += tokens[rank];
  }
  pool all = {0};
  const tilemlp_args whole = in_one_process(&all, total);
  tilemlp_args own = drawn_call(&all, total);
  own.x = (const float *)own.x + first * HIDDEN;
  own.dy = (const float *)own.dy + first * HIDDEN;
  own.routing_indices += first * TOP_K;
  own.routing_weights += first * TOP_K;
  if (!routing_grad) own.routing_grad = NULL;

  emitter emitted = {0};
  tilemlp_ranks_config config = config_for(which);
  if (config.emit) config.emit_state = &emitted;
  tilemlp_mlp_options options = TILEMLP_INIT(tilemlp_mlp_options);
  memcpy(options.weights, whole.weights, sizeof options.weights);
  if (config.borrow) lend_gradients(&all, &options);
  options.no_routing_grad = !routing_grad;
  tilemlp_ranks *ranks = NULL;
  int32_t mlp = 0;
  require_ok("create", tilemlp_ranks_create(&config, &ranks));
  emitted.ranks = ranks;
  require_ok("add", layers[ROUTED].add(ranks, &options, &mlp));
  const int64_t count = tokens[everyone.rank];
  for (int i = 1; i <= MICRO_BATCHES; i++)
    run_micro_batch(ranks, mlp, own, count, i < MICRO_BATCHES);

  expect_times("y", own.y, (float *)whole.y + first * HIDDEN, count * HIDDEN, 1);
  expect_times("dx", own.dx, (float *)whole.dx + first * HIDDEN, count * HIDDEN, 1);
  expect_times("routing_grad", own.routing_grad, whole.routing_grad + first * TOP_K,
               routing_grad ? count * TOP_K : 0, 1);
  expect_gradients(ranks, &options, &whole);
  EXPECT(emitted.count == (config.emit ? PARAMS : 0));
  tilemlp_ranks_destroy(ranks);
  while (all.count > 0) device_free(all.items[--all.count]);
}

void experts_match_one_process(void) {
  for (backend which = DDP; which <= EMITTING; which++) {
    for (spread how = UNEVEN; how <= SOME_EMPTY; how++) {
      set_scene("%s, spread %d", backend_name(which), (int)how);
      compare_with_one_process(which, tokens_for(how), which != FSDP_HOARDING);
    }
  }
}

void a_tensor_axis_refuses_experts(void) {
  const tilemlp_ranks_config config = config_for(TENSOR);
  const tilemlp_mlp_options options = TILEMLP_INIT(tilemlp_mlp_options);
  tilemlp_ranks *ranks = NULL;
  int32_t mlp = 0;
  require_ok("create", tilemlp_ranks_create(&config, &ranks));
  const tilemlp_status status = layers[ROUTED].add(ranks, &options, &mlp);
  EXPECT(everyone.ranks == 1 ||
         (status.code == TILEMLP_UNSUPPORTED && strstr(status.message, "routing")));
  tilemlp_ranks_destroy(ranks);
}
