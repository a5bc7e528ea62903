/* A byte-level language model of residual MLP blocks, on one rank or many.
 *
 *   [mpirun -n RANKS] trainer TEXT_FILE [STEPS]
 *
 * The embedding is also the head, and the first block runs twice. The MLPs run on the bundle's
 * device; to stay short, everything else runs on the host. */
#define _POSIX_C_SOURCE 200809L

#include "byte_mlp_ranks.h"

#include "machine.h"

#include <math.h>

enum { BYTES = 256, HIDDEN = 128, CONTEXT = 4, BATCH = 512, BLOCKS = 2, LAYERS = 3 };
static const int BLOCK_OF_LAYER[LAYERS] = {0, 1, 0};

typedef float row[HIDDEN];

typedef struct model {
  tilemlp_ranks *ranks;
  int32_t embedding, head, blocks[BLOCKS];
  float *moments[TILEMLP_MAX_PARAMS * BLOCKS]; /* Adam's two, for each element of each shard */

  int64_t tokens;                      /* this rank's share of the batch */
  const unsigned char *windows[BATCH]; /* each token's context, then the byte to predict */
  row h[BATCH];                        /* the residual stream, and in backward its gradient */
  row table[BYTES], table_grad[BYTES];
  void *inputs[LAYERS]; /* on the device, from forward until backward */
  tilemlp_args args;
} model;

/* The same on every rank, so that all start from the same weights and draw the same batches. */
static uint32_t next_random(void) {
  static uint64_t state = 1;
  state = (state * 6364136223846793005U) + 1442695040888963407U;
  return (uint32_t)(state >> 32);
}

static float *randomize(float *values, int64_t count, float scale) {
  for (int64_t i = 0; i < count; i++) values[i] = scale * (((float)next_random() * 0x1p-31F) - 1);
  return values;
}

static void build(model *m, tilemlp_communicator communicator) {
  const tilemlp_ranks_config config = byte_mlp_ranks_config(communicator);
  check(tilemlp_ranks_create(&config, &m->ranks));

  /* Two names for one address are a tie: one allocation, one reduction, one optimizer entry. */
  tilemlp_parameter_options table = TILEMLP_INIT(tilemlp_parameter_options);
  table.name = "embedding";
  table.values = randomize(m->table[0], BYTES * HIDDEN, 0.1F);
  table.shape = (tilemlp_shape){BYTES, HIDDEN};
  table.dtype = TILEMLP_FP32;
  check(tilemlp_ranks_add_parameter(m->ranks, &table, &m->embedding));
  table.name = "head";
  check(tilemlp_ranks_add_parameter(m->ranks, &table, &m->head));

  const tilemlp_shape shape = byte_mlp_config(0).shapes[TILEMLP_UP];
  const int64_t count = shape.rows * shape.cols;
  float *initial = host_zeros(count * 3 * BLOCKS * (int64_t)sizeof(float));
  randomize(initial, count * 3 * BLOCKS, 0.1F);
  for (int i = 0; i < BLOCKS; i++) {
    tilemlp_mlp_options block = TILEMLP_INIT(tilemlp_mlp_options);
    block.name = "block";
    block.weights[TILEMLP_GATE] = initial + (count * 3 * i);
    block.weights[TILEMLP_UP] = initial + (count * ((3 * i) + 1));
    block.weights[TILEMLP_DOWN] = initial + (count * ((3 * i) + 2));
    check(byte_mlp_add_mlp(m->ranks, &block, &m->blocks[i]));
  }
  free(initial);

  m->args = TILEMLP_INIT(tilemlp_args);
  m->args.y = m->args.dx = device_memory(sizeof m->h);
  m->args.dy = device_memory(sizeof m->h);
  for (int layer = 0; layer < LAYERS; layer++) m->inputs[layer] = device_memory(sizeof m->h);
}

/* h += block(h) in forward, and likewise for its gradient in backward. */
static void residual(model *m, tilemlp_batch *batch, int layer, tilemlp_pass pass) {
  static row result[BATCH];
  copy(pass == TILEMLP_FORWARD ? m->inputs[layer] : (void *)m->args.dy, m->h, m->tokens * HIDDEN);
  m->args.x = m->inputs[layer];
  check(tilemlp_run_mlp(batch, m->blocks[BLOCK_OF_LAYER[layer]], pass, &m->args));
  copy(result, m->args.y, m->tokens * HIDDEN);
  for (int64_t t = 0; t < m->tokens; t++) {
    for (int i = 0; i < HIDDEN; i++) m->h[t][i] += result[t][i];
  }
}

/* Brings the table to the host, and in backward the gradient so far. Returns where that lives. */
static void *borrow_table(model *m, tilemlp_batch *batch, int32_t name, tilemlp_pass pass) {
  const void *weights = NULL;
  void *grad = NULL;
  check(tilemlp_acquire(batch, name, pass, &weights, &grad));
  copy(m->table, weights, BYTES * HIDDEN);
  if (grad) copy(m->table_grad, grad, BYTES * HIDDEN);
  return grad;
}

static void return_table(model *m, tilemlp_batch *batch, int32_t name, tilemlp_pass pass,
                         void *grad) {
  if (grad) copy(grad, m->table_grad, BYTES * HIDDEN);
  check(tilemlp_release(batch, name, pass));
}

/* h is the sum of the context's embeddings, each rotated by its place. */
static void embed(model *m, tilemlp_batch *batch, tilemlp_pass pass) {
  void *grad = borrow_table(m, batch, m->embedding, pass);
  if (pass == TILEMLP_FORWARD) memset(m->h, 0, sizeof m->h);
  for (int64_t t = 0; t < m->tokens; t++) {
    for (int place = 0; place < CONTEXT; place++) {
      const int byte = m->windows[t][place];
      for (int i = 0; i < HIDDEN; i++) {
        float *h = &m->h[t][(i + (17 * (place + 1))) % HIDDEN];
        if (pass == TILEMLP_FORWARD) *h += m->table[byte][i];
        if (pass == TILEMLP_BACKWARD) m->table_grad[byte][i] += *h;
      }
    }
  }
  return_table(m, batch, m->embedding, pass, grad);
}

/* Returns a token's share of the batch's cross-entropy. In backward, h becomes its gradient. */
static double predict_token(model *m, float *h, int target, tilemlp_pass pass) {
  double logits[BYTES], largest = -INFINITY;
  for (int byte = 0; byte < BYTES; byte++) {
    float logit = 0;
    for (int i = 0; i < HIDDEN; i++) logit += m->table[byte][i] * h[i];
    largest = fmax(largest, logits[byte] = logit);
  }

  /* Relative to the largest, so that exp() cannot overflow. */
  double odds[BYTES], total = 0;
  for (int byte = 0; byte < BYTES; byte++) total += odds[byte] = exp(logits[byte] - largest);
  if (pass == TILEMLP_BACKWARD) {
    row dh = {0};
    for (int byte = 0; byte < BYTES; byte++) {
      const float slope = (float)((odds[byte] / total) - (byte == target)) / BATCH;
      for (int i = 0; i < HIDDEN; i++) dh[i] += slope * m->table[byte][i];
      for (int i = 0; i < HIDDEN; i++) m->table_grad[byte][i] += slope * h[i];
    }
    memcpy(h, dh, sizeof dh);
  }
  return (log(total) + (largest - logits[target])) / BATCH;
}

static double predict(model *m, tilemlp_batch *batch, tilemlp_pass pass) {
  void *grad = borrow_table(m, batch, m->head, pass);
  double loss = 0;
  for (int64_t t = 0; t < m->tokens; t++) {
    loss += predict_token(m, m->h[t], m->windows[t][CONTEXT], pass);
  }
  return_table(m, batch, m->head, pass, grad);
  return loss;
}

/* Leaves the gradients, summed over all ranks, in the shards. Returns this rank's loss. */
static double forward_and_backward(model *m) {
  tilemlp_batch_options options = TILEMLP_INIT(tilemlp_batch_options);
  options.tokens = m->tokens;
  tilemlp_batch *batch = NULL;
  check(tilemlp_ranks_agree(m->ranks, &options, &batch));
  if (!m->args.workspace) { /* every step has the same tokens, and so the same tiles */
    tilemlp_batch_info info = TILEMLP_INIT(tilemlp_batch_info);
    check(tilemlp_batch_describe(batch, &info));
    m->args.workspace = device_memory(m->args.workspace_bytes = info.workspace_bytes);
  }

  embed(m, batch, TILEMLP_FORWARD);
  for (int layer = 0; layer < LAYERS; layer++) residual(m, batch, layer, TILEMLP_FORWARD);
  const double loss = predict(m, batch, TILEMLP_FORWARD);

  predict(m, batch, TILEMLP_BACKWARD);
  for (int layer = LAYERS - 1; layer >= 0; layer--) residual(m, batch, layer, TILEMLP_BACKWARD);
  embed(m, batch, TILEMLP_BACKWARD);

  check(tilemlp_ranks_finish(batch));
  return loss;
}

/* The optimizer knows nothing of ties, reuse or sharding: it sees each physical shard once. */
static void adam(model *m, int step) {
  const float rate = 3e-3F * sqrtf(1 - powf(0.99F, (float)step)) / (1 - powf(0.9F, (float)step));
  tilemlp_ranks_info info = TILEMLP_INIT(tilemlp_ranks_info);
  check(tilemlp_ranks_describe(m->ranks, &info));
  for (int32_t parameter = 0; parameter < info.parameters; parameter++) {
    tilemlp_shard shard = TILEMLP_INIT(tilemlp_shard);
    check(tilemlp_ranks_shard(m->ranks, parameter, &shard));
    const int64_t bytes = shard.count * (int64_t)sizeof(float);
    if (!m->moments[parameter]) m->moments[parameter] = host_zeros(2 * bytes);
    float *mean = m->moments[parameter], *square = mean + shard.count;
    float *weights = host_zeros(2 * bytes), *grad = weights + shard.count;
    copy(weights, shard.weights, shard.count);
    copy(grad, shard.grad, shard.count);
    for (int64_t i = 0; i < shard.count; i++) {
      mean[i] += 0.1F * (grad[i] - mean[i]);
      square[i] += 0.01F * ((grad[i] * grad[i]) - square[i]);
      weights[i] -= rate * mean[i] / (sqrtf(square[i]) + 1e-6F);
    }
    copy(shard.weights, weights, shard.count);
    free(weights);
  }
}

static unsigned char *read_text(const char *path, long *length) {
  FILE *file = fopen(path, "rb");
  if (!file || fseek(file, 0, SEEK_END) != 0) die(path, "cannot be read");
  *length = ftell(file);
  if (*length <= CONTEXT) die(path, "is too short to learn from");
  unsigned char *text = fseek(file, 0, SEEK_SET) == 0 ? malloc((size_t)*length) : NULL;
  if (!text || fread(text, (size_t)*length, 1, file) != 1) die(path, "cannot be read");
  (void)fclose(file);
  return text;
}

int main(int argc, char **argv) {
  static model m;
  int rank = 0, ranks = 0;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const long steps = argc == 3 ? strtol(argv[2], NULL, 10) : 200;
  if (argc < 2 || argc > 3 || steps < 1) die("usage", "trainer TEXT_FILE [STEPS]");
  long length = 0;
  unsigned char *text = read_text(argv[1], &length);
  const tilemlp_communicator communicator = connect_ranks(rank, ranks);
  build(&m, communicator);

  for (int step = 1; step <= steps; step++) {
    const double start = MPI_Wtime();
    m.tokens = 0;
    for (int i = 0; i < BATCH; i++) {
      const unsigned char *window = text + (next_random() % (length - CONTEXT));
      if (i % ranks == rank) m.windows[m.tokens++] = window;
    }
    double loss = forward_and_backward(&m);
    adam(&m, step);
    MPI_Allreduce(MPI_IN_PLACE, &loss, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0 && (step == 1 || step % 10 == 0 || step == steps)) {
      printf("step %4d  loss %.5f  %.0f tokens/s\n", step, loss, BATCH / (MPI_Wtime() - start));
      (void)fflush(stdout);
    }
  }

  tilemlp_ranks_destroy(m.ranks);
  disconnect_ranks(communicator);
  free(text);
  MPI_Finalize();
  return EXIT_SUCCESS;
}
