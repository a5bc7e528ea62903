/* A small model as a list of operations. It runs on all ranks, and again in one process without
 * the ranks' runtime, which gives the expected results. */
#ifndef TESTS_RANKS_MODEL_H
#define TESTS_RANKS_MODEL_H

#include "ranks/layers.h"
#include "ranks/world.h"

enum { MAX_TENSORS = 48, MAX_BLOCKS = 8, MAX_OPERATIONS = 16 };

typedef struct tensor {
  tilemlp_shape shape;
  void *values; /* the one process's, on the host */
  tilemlp_dtype dtype;
  bool frozen;
  bool packed; /* NF4's codes, four in an element */
  int group;
  bool in_block;
  int names;      /* how often a trainer's tensor is added; every second time transposed */
  int32_t number; /* in the runtime, under its last name */

  void *weights, *grad;                /* the one process's, on the device; grad is fp32 */
  void *lent, *lent_grad, *lent_carry; /* under `borrow`: its places in the model's flat buffer */
} tensor;

typedef struct block {
  layer_id layer;
  tensor *params[TILEMLP_MAX_PARAMS];
  int group;
  bool no_dx;
  int32_t number;
} block;

typedef enum operation_kind {
  MLP,
  EMBED, /* h += table[token % rows] */
  SCALE, /* h *= table[0] */
  HEAD   /* loss += weight * |table h|^2 / 2, and h goes on */
} operation_kind;

typedef struct operation {
  operation_kind kind;
  block *mlp;
  tensor *table;
  double weight;
  tensor *inside; /* this one is in use all the while */
  bool dead;      /* its result is dropped, so its backward never comes */
  bool replayed;
} operation;

typedef struct model {
  int64_t hidden;
  tilemlp_dtype dtype;
  tensor tensors[MAX_TENSORS];
  block blocks[MAX_BLOCKS];
  operation operations[MAX_OPERATIONS];
  int tensor_count, block_count, operation_count;

  tilemlp_gather gather; /* of its blocks; the one process rounds its weights likewise */
  tilemlp_ranks_config config;
  tilemlp_ranks *ranks;
  char *flat;
  emitter emitted;
  int64_t next_token;
} model;

/* ---- Building ---- */

/* With the type and hidden size of `like`. */
model *model_create(layer_id like);
tensor *add_table(model *m, int64_t rows, int group);
block *add_block(model *m, layer_id which, int group);
operation *add_operation(model *m, operation added);

/* `count` blocks in a row. */
model *chain_of(layer_id which, int count);

/* Makes a new runtime, and under `borrow` lays the tensors out in one buffer that is full of NaN.
 */
void model_open(model *m, tilemlp_ranks_config config);

/* Hands the tensors to it, and returns the first refusal. */
tilemlp_status model_add(model *m);

/* Both. */
tilemlp_status model_start(model *m, tilemlp_ranks_config config);
void model_destroy(model *m);

/* ---- Training ---- */

/* One process's pass over some tokens. */
typedef struct pass {
  model *m;
  tilemlp_batch *batch; /* NULL for the expected results */
  tilemlp_batch_info info;
  int64_t first, tokens, keep;
  void *workspace, *saved[MAX_OPERATIONS];
  void *values[MAX_OPERATIONS + 1]; /* each operation's input, then the model's output */
  void *grads[MAX_OPERATIONS + 1];  /* theirs */
  void *buffers[6 * MAX_OPERATIONS];
  int buffer_count;
} pass;

typedef struct micro_batch {
  pass own, whole;
} micro_batch;

/* `tokens` has a count for each rank that has tokens of its own. Runs the forward pass. */
micro_batch *forward(model *m, const int64_t *tokens, tilemlp_batch_options options);

/* Runs the backward pass, finishes, and compares y and dx. Evaluation has no backward. */
void backward(micro_batch *batch, bool evaluation);

/* The error of this rank's gradients, relative to their size. */
double gradient_error(const model *m);

/* Compares every gradient, and takes a step down it in both runs. */
void optimize(model *m);

/* All three, for a step of one micro-batch. */
void train(model *m, const int64_t *tokens, tilemlp_batch_options options);

tilemlp_batch_options in_tiles(tilemlp_tile_kind kind, int64_t value);
tilemlp_ranks_info describe_ranks(const model *m);

/* Complains unless this rank's shards are still exactly the one process's weights. */
void expect_same_weights(const model *m);

/* ---- operations.c ---- */

double *fetch(const void *from, tilemlp_dtype dtype, int64_t count);
void store(void *to, tilemlp_dtype dtype, const double *values, int64_t count);

/* Memory that lasts as long as the pass. It starts as NaN. */
void *pass_buffer(pass *run, int64_t bytes);
void run_forward(pass *run);
void run_backward(pass *run);

/* Complains if the error, relative to `typical`, is above the limit for the model's type. */
void expect_near(const model *m, const char *name, const double *actual, const double *expected,
                 int64_t count, double typical);

#endif
