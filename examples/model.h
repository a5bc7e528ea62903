/* A byte-level language model of residual MLP blocks. The embedding is also the head, and the first
 * block runs twice. The MLPs run on the bundle's device; to stay short, the rest runs on the host.
 * Nothing here depends on who holds the weights. */
#ifndef EXAMPLE_MODEL_H
#define EXAMPLE_MODEL_H

#include "byte_mlp_ranks.h"

#include "machine.h"

#include <math.h>

enum { BYTES = 256, HIDDEN = 128, UNITS = 384, CONTEXT = 4, BATCH = 512, BLOCKS = 2, LAYERS = 3 };
static const int BLOCK_OF_LAYER[LAYERS] = {0, 1, 0};

/* The table, then each block's gate, up and down. */
enum { TENSORS = 1 + (3 * BLOCKS), WEIGHTS = (BYTES + (3 * BLOCKS * UNITS)) * HIDDEN };

/* Where a tensor starts among all the weights. */
static int64_t start_of(int tensor) {
  return tensor == 0 ? 0 : (BYTES + ((tensor - 1) * (int64_t)UNITS)) * HIDDEN;
}

typedef float row[HIDDEN];

typedef struct model {
  tilemlp_ranks *ranks;
  int32_t embedding, head, blocks[BLOCKS];

  int64_t tokens;                      /* this rank's share of the batch */
  const unsigned char *windows[BATCH]; /* each token's context, then the byte to predict */
  row h[BATCH];                        /* the residual stream, and in backward its gradient */
  row table[BYTES], table_grad[BYTES];
  void *inputs[LAYERS]; /* on the device, from forward until backward */
  tilemlp_args args;
} model;

/* The runtime numbers the tensors as we do. `grads` are NULL unless it borrows. */
static void build(model *m, const tilemlp_ranks_config *config, float *const *weights,
                  float *const *grads) {
  check(tilemlp_ranks_create(config, &m->ranks));

  /* Two names for one address are a tie: one gradient, one reduction, one optimizer entry. */
  tilemlp_parameter_options table = TILEMLP_INIT(tilemlp_parameter_options);
  table.name = "embedding";
  table.values = weights[0];
  table.grad = grads[0];
  table.shape = (tilemlp_shape){BYTES, HIDDEN};
  table.dtype = TILEMLP_FP32;
  check(tilemlp_ranks_add_parameter(m->ranks, &table, &m->embedding));
  table.name = "head";
  check(tilemlp_ranks_add_parameter(m->ranks, &table, &m->head));

  static const tilemlp_param params[] = {TILEMLP_GATE, TILEMLP_UP, TILEMLP_DOWN};
  for (int i = 0; i < BLOCKS; i++) {
    tilemlp_mlp_options block = TILEMLP_INIT(tilemlp_mlp_options);
    block.name = "block";
    for (int j = 0; j < 3; j++) {
      block.weights[params[j]] = weights[1 + (3 * i) + j];
      block.grads[params[j]] = grads[1 + (3 * i) + j];
    }
    check(byte_mlp_add_mlp(m->ranks, &block, &m->blocks[i]));
  }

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
static void *acquire_table(model *m, tilemlp_batch *batch, int32_t name, tilemlp_pass pass) {
  const void *weights = NULL;
  void *grad = NULL;
  check(tilemlp_acquire(batch, name, pass, &weights, &grad));
  copy(m->table, weights, BYTES * HIDDEN);
  if (grad) copy(m->table_grad, grad, BYTES * HIDDEN);
  return grad;
}

static void release_table(model *m, tilemlp_batch *batch, int32_t name, tilemlp_pass pass,
                          void *grad) {
  if (grad) copy(grad, m->table_grad, BYTES * HIDDEN);
  check(tilemlp_release(batch, name, pass));
}

/* h is the sum of the context's embeddings, each rotated by its place. */
static void embed(model *m, tilemlp_batch *batch, tilemlp_pass pass) {
  void *grad = acquire_table(m, batch, m->embedding, pass);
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
  release_table(m, batch, m->embedding, pass, grad);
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
  void *grad = acquire_table(m, batch, m->head, pass);
  double loss = 0;
  for (int64_t t = 0; t < m->tokens; t++) {
    loss += predict_token(m, m->h[t], m->windows[t][CONTEXT], pass);
  }
  release_table(m, batch, m->head, pass, grad);
  return loss;
}

/* Returns this rank's loss. By then every gradient has left, once. */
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

#endif
