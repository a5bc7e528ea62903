#include "ranks/model.h"

#include "support/device.h"
#include "support/numbers.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

/* ---- Building ---- */

static int64_t count_of(const tensor *one) { return one->shape.rows * one->shape.cols; }

static tensor *add_tensor(model *m, tilemlp_shape shape, tilemlp_dtype dtype, double mean,
                          double deviation) {
  tensor *one = &m->tensors[m->tensor_count++];
  *one = (tensor){.shape = shape, .dtype = dtype, .names = 1};
  const int64_t bytes = count_of(one) * element_bytes(dtype);
  one->values = allocate(bytes, 1);
  for (int64_t i = 0; i < count_of(one); i++) {
    store_element(one->values, dtype, i,
                  mean + (deviation * random_value((uint64_t)m->tensor_count, i)));
  }
  one->weights = device_allocate(bytes);
  device_upload(one->weights, one->values, bytes);
  one->grad = device_allocate_zeros(count_of(one) * 4);
  return one;
}

model *model_create(layer_id like) {
  const tilemlp_config config = layers[like].config(0);
  model *m = allocate(1, sizeof *m);
  m->dtype = config.dtype;
  m->hidden = config.shapes[TILEMLP_DOWN_BIAS].cols;
  if (m->hidden == 0) m->hidden = config.shapes[TILEMLP_DOWN].rows;
  return m;
}

tensor *add_table(model *m, int64_t rows, int group) {
  tensor *table = add_tensor(m, (tilemlp_shape){rows, m->hidden}, m->dtype, rows == 1 ? 1 : 0,
                             1 / sqrt((double)m->hidden));
  table->group = group;
  return table;
}

block *add_block(model *m, layer_id which, int group) {
  const tilemlp_config config = layers[which].config(0);
  block *mlp = &m->blocks[m->block_count++];
  *mlp = (block){.layer = which, .group = group};
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    const tilemlp_shape shape = config.shapes[i];
    if (shape.rows == 0) continue;

    /* Gated layers square their input. A chain of them has to contract, or it amplifies rounding.
     */
    const double deviation = shape.rows == 1 ? 0.3 : 0.6 / sqrt((double)(shape.rows + shape.cols));
    const bool packed = which == ADAPTED && i <= TILEMLP_DOWN;
    const tilemlp_shape codes = {1, shape.rows * shape.cols / 4};
    mlp->params[i] = add_tensor(m, packed ? codes : shape,
                                i >= TILEMLP_GATE_A ? TILEMLP_FP32 : m->dtype, 0, deviation);
    mlp->params[i]->frozen = mlp->params[i]->packed = packed;
    mlp->params[i]->in_block = true;
  }
  return mlp;
}

operation *add_operation(model *m, operation added) {
  m->operations[m->operation_count] = added;
  return &m->operations[m->operation_count++];
}

model *chain_of(layer_id which, int count) {
  model *m = model_create(which);
  for (int i = 0; i < count; i++) add_operation(m, (operation){MLP, .mlp = add_block(m, which, 0)});
  return m;
}

static void keep_first(tilemlp_status *first, tilemlp_status next) {
  if (first->code == TILEMLP_OK) *first = next;
}

static const void *given_values(const tensor *one) { return one->lent ? one->lent : one->values; }

static tilemlp_status register_table(model *m, tensor *table, bool transposed) {
  tilemlp_parameter_options options = TILEMLP_INIT(tilemlp_parameter_options);
  options.name = transposed ? "head" : "table";
  options.values = given_values(table);
  options.grad = table->lent_grad;
  options.shape = transposed ? (tilemlp_shape){table->shape.cols, table->shape.rows} : table->shape;
  options.transposed = transposed;
  options.dtype = m->dtype;
  options.frozen = table->frozen;
  options.group = table->group;
  return tilemlp_ranks_add_parameter(m->ranks, &options, &table->number);
}

static tilemlp_status register_block(model *m, block *mlp) {
  tilemlp_mlp_options options = TILEMLP_INIT(tilemlp_mlp_options);
  options.name = "block";
  options.group = mlp->group;
  options.no_dx = mlp->no_dx;
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    if (!mlp->params[i]) continue;
    options.weights[i] = given_values(mlp->params[i]);
    if (mlp->params[i]->packed) continue; /* the runtime knows that it is frozen */
    options.grads[i] = mlp->params[i]->lent_grad;
    options.carries[i] = mlp->params[i]->lent_carry;
    options.frozen[i] = mlp->params[i]->frozen;
  }
  const layer *spec = &layers[mlp->layer];
  if (!m->gather) return spec->add(m->ranks, &options, &mlp->number);
  const tilemlp_bundle bundle = {spec->config, spec->create, 0};
  return tilemlp_ranks_add_mlp_as(m->ranks, bundle, m->gather, &options, &mlp->number);
}

/* Weights, then gradients, then carries, with nothing between neighbours. */
static void lay_out_flat(model *m) {
  const int64_t grad_size = m->config.grads_in_weights_type ? element_bytes(m->dtype) : 4;
  int64_t total = 0, first = 0, weight_bytes = 0;
  for (const tensor *one = m->tensors; one < m->tensors + m->tensor_count; one++) {
    total += count_of(one);
    weight_bytes += count_of(one) * element_bytes(one->dtype);
  }
  weight_bytes = (weight_bytes + 15) / 16 * 16;
  const int64_t bytes = weight_bytes + (total * (grad_size + 1));
  char *next = m->flat = device_allocate(bytes);
  device_fill(m->flat, 0xff, bytes);
  for (tensor *one = m->tensors; one < m->tensors + m->tensor_count; first += count_of(one++)) {
    one->lent = next;
    next += count_of(one) * element_bytes(one->dtype);
    one->lent_grad = m->flat + weight_bytes + (first * grad_size);
    if (m->config.lasting_carry) one->lent_carry = m->flat + bytes - total + first;
    device_upload(one->lent, one->values, next - (char *)one->lent);
  }
}

void model_open(model *m, tilemlp_ranks_config config) {
  m->config = config;
  if (config.borrow) lay_out_flat(m);
  if (config.emit) {
    m->emitted.mean = config.mean;
    config.mean = false;
    config.emit_state = &m->emitted;
  }
  require_ok("create", tilemlp_ranks_create(&config, &m->ranks));
  m->emitted.ranks = m->ranks;
}

tilemlp_status model_add(model *m) {
  tilemlp_status first = {.code = TILEMLP_OK};
  for (tensor *one = m->tensors; one < m->tensors + m->tensor_count; one++) {
    for (int name = 0; !one->in_block && name < one->names; name++) {
      keep_first(&first, register_table(m, one, name % 2 == 1));
    }
  }
  for (int i = 0; i < m->block_count; i++) keep_first(&first, register_block(m, &m->blocks[i]));
  return first;
}

tilemlp_status model_start(model *m, tilemlp_ranks_config config) {
  model_open(m, config);
  return model_add(m);
}

void model_destroy(model *m) {
  tilemlp_ranks_destroy(m->ranks);
  if (m->flat) device_free(m->flat);
  for (tensor *one = m->tensors; one < m->tensors + m->tensor_count; one++) {
    free(one->values);
    device_free(one->weights);
    device_free(one->grad);
  }
  free(m);
}

/* ---- Comparing ---- */

static double typical_size(const double *values, int64_t count) {
  double squares = 0;
  for (int64_t i = 0; i < count; i++) squares += values[i] * values[i];
  return count ? sqrt(squares / (double)count) : 0;
}

void expect_near(const model *m, const char *name, const double *actual, const double *expected,
                 int64_t count, double typical) {
  /* In bf16, both runs round a dozen times on the way, and not alike. */
  const double limit = m->dtype == TILEMLP_FP32 ? 1e-5 : 6 * unit_roundoff(m->dtype);
  double squares = 0;
  for (int64_t i = 0; i < count; i++) squares += pow(actual[i] - expected[i], 2);
  const double size = fmax(typical, typical_size(expected, count));
  if (squares == 0 || sqrt(squares / (double)count) <= limit * size) return;
  complain("rank %d: %s is off by %.1e in %" PRId64 " elements, from %g for %g", everyone.rank,
           name, sqrt(squares / (double)count) / size, count, actual[0], expected[0]);
}

static void compare_rows(const micro_batch *batch, const char *name, const void *own,
                         const void *whole) {
  const model *m = batch->own.m;
  double *actual = fetch(own, m->dtype, batch->own.tokens * m->hidden);
  double *expected = fetch(whole, m->dtype, batch->whole.tokens * m->hidden);
  expect_near(m, name, actual, expected + ((batch->own.first - batch->whole.first) * m->hidden),
              batch->own.tokens * m->hidden,
              typical_size(expected, batch->whole.tokens * m->hidden));
  free(actual);
  free(expected);
}

tilemlp_ranks_info describe_ranks(const model *m) {
  tilemlp_ranks_info info = TILEMLP_INIT(tilemlp_ranks_info);
  require_ok("describe", tilemlp_ranks_describe(m->ranks, &info));
  return info;
}

static const tensor *find_shard(const model *m, int32_t number, tilemlp_shard *shard) {
  *shard = TILEMLP_INIT(tilemlp_shard);
  require_ok("shard", tilemlp_ranks_shard(m->ranks, number, shard));
  const tensor *one = m->tensors;
  while (given_values(one) != shard->values) one++;
  return one;
}

/* The elements of `whole` that a shard stands for. */
static double *cut(const tilemlp_shard *shard, const double *whole) {
  double *part = allocate(shard->count, sizeof *part);
  for (int64_t i = 0, j = shard->first; i < shard->count; i++, j++) {
    part[i] = whole[shard->start + (j / shard->run * shard->pitch) + (j % shard->run)];
  }
  return part;
}

void expect_same_weights(const model *m) {
  for (int32_t number = 0; number < describe_ranks(m).parameters; number++) {
    tilemlp_shard shard;
    const tensor *one = find_shard(m, number, &shard);
    double *whole = fetch(one->weights, one->dtype, count_of(one));
    double *expected = cut(&shard, whole);
    double *actual = fetch(shard.weights, one->dtype, shard.count);
    int64_t changed = 0;
    for (int64_t i = 0; i < shard.count; i++) changed += actual[i] != expected[i];
    EXPECT(changed == 0);
    free(whole);
    free(expected);
    free(actual);
  }
}

/* ---- Training ---- */

tilemlp_batch_options in_tiles(tilemlp_tile_kind kind, int64_t value) {
  tilemlp_batch_options options = TILEMLP_INIT(tilemlp_batch_options);
  options.tile = (tilemlp_tile_policy){kind, value};
  return options;
}

micro_batch *forward(model *m, const int64_t *tokens, tilemlp_batch_options options) {
  const int sharing = m->config.replicated_tokens ? m->config.tensor.ranks : 1;
  const int owner = everyone.rank / sharing;
  micro_batch *batch = allocate(1, sizeof *batch);
  batch->own = batch->whole = (pass){.m = m, .first = m->next_token, .keep = options.keep};
  for (int i = 0; i < everyone.ranks / sharing; i++) {
    if (i < owner) batch->own.first += tokens[i];
    batch->whole.tokens += tokens[i];
  }
  m->next_token += batch->whole.tokens;
  options.tokens = batch->own.tokens = tokens[owner];
  run_forward(&batch->whole);

  batch->own.info = TILEMLP_INIT(tilemlp_batch_info);
  require_ok("agree", tilemlp_ranks_agree(m->ranks, &options, &batch->own.batch));
  require_ok("describe", tilemlp_batch_describe(batch->own.batch, &batch->own.info));
  run_forward(&batch->own);
  return batch;
}

void backward(micro_batch *batch, bool evaluation) {
  const model *m = batch->own.m;
  const int last = m->operation_count;
  if (!evaluation) run_backward(&batch->own);
  require_ok("finish", tilemlp_ranks_finish(batch->own.batch));
  if (!evaluation) run_backward(&batch->whole);

  compare_rows(batch, "y", batch->own.values[last], batch->whole.values[last]);
  if (!evaluation && !(m->operations[0].mlp && m->operations[0].mlp->no_dx)) {
    compare_rows(batch, "dx", batch->own.grads[0], batch->whole.grads[0]);
  }
  for (int i = 0; i < batch->own.buffer_count; i++) device_free(batch->own.buffers[i]);
  for (int i = 0; i < batch->whole.buffer_count; i++) device_free(batch->whole.buffers[i]);
  free(batch);
}

static void descend(void *weights, tilemlp_dtype dtype, const double *grad, int64_t count,
                    double rate) {
  double *values = fetch(weights, dtype, count);
  for (int64_t i = 0; i < count; i++) values[i] -= rate * grad[i];
  store(weights, dtype, values, count);
  free(values);
}

double gradient_error(const model *m) {
  double errors = 0, sizes = 0;
  for (int32_t number = 0; number < describe_ranks(m).parameters; number++) {
    tilemlp_shard shard;
    const tensor *one = find_shard(m, number, &shard);
    double *whole = fetch(one->grad, TILEMLP_FP32, count_of(one));
    double *expected = cut(&shard, whole);
    double *actual = fetch(shard.grad, shard.grad_dtype, shard.count);
    const double typical = typical_size(whole, count_of(one));
    for (int64_t i = 0; i < shard.count; i++) {
      errors += pow((actual[i] - expected[i]) / typical, 2);
      sizes += pow(expected[i] / typical, 2);
    }
    free(whole);
    free(expected);
    free(actual);
  }
  return sqrt(errors / sizes);
}

/* Once in a step for each parameter that is not frozen, and in one order on all ranks. */
static void expect_emissions(model *m) {
  int times[MAX_TENSORS] = {0};
  int64_t order = 0;
  for (int i = 0; i < m->emitted.count; i++) {
    times[m->emitted.order[i]]++;
    order = ((order * 53) + m->emitted.order[i]) % 1000000007;
  }
  EXPECT(least_of_all(order) == most_of_all(order));
  for (int32_t number = 0; number < describe_ranks(m).parameters; number++) {
    tilemlp_shard shard;
    EXPECT(times[number] == !find_shard(m, number, &shard)->frozen);
  }
}

static void optimize_shard(const model *m, const tensor *one, const tilemlp_shard *shard) {
  double *whole = fetch(one->grad, TILEMLP_FP32, count_of(one));
  const int divisor = m->config.mean && m->config.data.ranks ? m->config.data.ranks : 1;
  for (int64_t i = 0; i < count_of(one); i++) whole[i] /= divisor;
  const double typical = typical_size(whole, count_of(one));
  double *expected = cut(shard, whole);
  double *actual = fetch(shard->grad, shard->grad_dtype, shard->count);
  expect_near(m, shard->name, actual, expected, shard->count, typical);

  /* Far enough that stale weights would show. */
  const double rate = typical > 0 ? 0.2 / (double)m->hidden / typical : 0;

  /* Weights that differ in their last bit could be quantised a whole step apart. */
  descend(shard->weights, one->dtype, m->gather ? expected : actual, shard->count, rate);
  descend(one->weights, one->dtype, whole, count_of(one), rate);
  device_fill(one->grad, 0, count_of(one) * 4);
  free(whole);
  free(expected);
  free(actual);
}

void optimize(model *m) {
  if (m->config.emit) expect_emissions(m);
  m->emitted.count = 0;
  const int32_t parameters = describe_ranks(m).parameters;
  for (int32_t number = 0; number < parameters; number++) {
    tilemlp_shard shard;
    const tensor *one = find_shard(m, number, &shard);
    EXPECT(sum_of_all(shard.copy ? 0 : shard.count) == count_of(one));
    EXPECT(shard.count == 0 || !shard.grad == one->frozen);
    if (one->lent)
      EXPECT(shard.weights == one->lent && (one->frozen || shard.grad == one->lent_grad));
    if (!one->frozen) optimize_shard(m, one, &shard);
  }
}

void train(model *m, const int64_t *tokens, tilemlp_batch_options options) {
  backward(forward(m, tokens, options), false);
  optimize(m);
}
