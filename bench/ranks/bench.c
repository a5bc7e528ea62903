/* What the ranks' runtime costs a stack of Llama-3-8B MLPs, on one GPU: fsdp's memory, the overhead
 * with one rank and of an FP8 gather, and how much of a slow communicator is hidden. Other ranks
 * are played by a communicator that echoes this one. `make bench-ranks` builds and runs it. */
#include "llama3_8b_ranks.h"
#include "llama3_8b_spec.h"

#include "delay.h"

/* Random tensors come from the bundle's self-check, which holds more than is needed here. */
#include "llama3_8b_formula.h"
#pragma GCC diagnostic ignored "-Wunused-function"
#include "check/setup.h"

enum { MOST_TOKENS = 32768, MOST_LAYERS = 8, WEIGHTS = 3, ROUNDS = 7, RESERVED = 12, OCCUPIED = 4 };
static const tilemlp_param PARAMS[WEIGHTS] = {TILEMLP_GATE, TILEMLP_UP, TILEMLP_DOWN};
static const char *const FSDP_NAMES[] = {"fsdp", "fp8", "mxfp8"}; /* by tilemlp_gather */
#define WEIGHT_BYTES (HIDDEN * UNITS * ENCODED_BYTES)

static struct {
  void *weights[MOST_LAYERS][WEIGHTS];
  tilemlp_args rows; /* every layer reads the same x and dy, so values stay typical */
} inputs;

static void require(tilemlp_status status) {
  if (status.code != TILEMLP_OK) fail("tilemlp", status.message);
}

static void draw_inputs(void) {
  const tilemlp_config config = llama3_8b_config(0);
  problem *drawn = draw_problem(config.shapes, 0, TO_FIRST_EXPERT);
  const window transfer = {.bits = transfer_allocate(WINDOW_ELEMENTS * ENCODED_BYTES)};
  for (int i = 0; i < WEIGHTS; i++) {
    inputs.weights[0][i] = upload(transfer, &drawn->params[PARAMS[i]], HIDDEN * UNITS, NULL);
    for (int layer = 1; layer < MOST_LAYERS; layer++) {
      inputs.weights[layer][i] = device_allocate(WEIGHT_BYTES);
      device_copy(inputs.weights[layer][i], inputs.weights[0][i], WEIGHT_BYTES);
    }
  }
  inputs.rows = TILEMLP_INIT(tilemlp_args);
  inputs.rows.x = upload(transfer, &drawn->x, MOST_TOKENS * HIDDEN, NULL);
  inputs.rows.dy = upload(transfer, &drawn->dy, MOST_TOKENS * HIDDEN, NULL);
  inputs.rows.y = inputs.rows.dx = device_allocate(MOST_TOKENS * HIDDEN * ENCODED_BYTES);
  transfer_free(transfer.bits);
  free(drawn->left_out);
  free(drawn);
}

/* ---- A communicator that takes time ---- */

typedef struct echo {
  int ranks;
  bool warm; /* its buffers hold real values by now, so only reports need to move */
  double delay_seconds;
  int delays;
} echo;

static tilemlp_status run_echo(void *state, const tilemlp_collective *job) {
  echo *link = state;
  const bool gathers = job->kind == TILEMLP_ALL_GATHER;
  const bool is_report = gathers && job->count < 1024;
  for (int rank = 0; gathers && (is_report || !link->warm) && rank < link->ranks; rank++) {
    char *part = (char *)job->receive + (rank * job->count);
    if (part == job->send) continue;
    require_cuda(cudaMemcpyAsync(part, job->send, job->count, cudaMemcpyDefault, job->stream));
  }
  if (!is_report && link->delay_seconds > 0) {
    const char *failure = delay_stream(job->stream, link->delay_seconds, OCCUPIED);
    if (failure) fail("delay", failure);
    link->delays++;
  }
  return (tilemlp_status){.code = TILEMLP_OK};
}

static tilemlp_communicator communicator_of(echo *link) {
  return (tilemlp_communicator){.ranks = link->ranks, .state = link, .run = run_echo};
}

/* ---- A step, with the runtime and without ---- */

typedef struct stack {
  int layers;
  tilemlp_args args;

  tilemlp_ranks *ranks;
  tilemlp_batch_options batch;
  echo *link;
  double delay_seconds;

  tilemlp_plan *plan;
  void *grads[MOST_LAYERS][WEIGHTS];
} stack;

static void step_with_ranks(const void *job) {
  const stack *model = job;
  if (model->link) model->link->delay_seconds = model->delay_seconds;
  tilemlp_batch *batch = NULL;
  require(tilemlp_ranks_agree(model->ranks, &model->batch, &batch));
  for (int i = 0; i < model->layers; i++) tilemlp_run_mlp(batch, i, TILEMLP_FORWARD, &model->args);
  for (int i = model->layers - 1; i >= 0; i--) {
    tilemlp_run_mlp(batch, i, TILEMLP_BACKWARD, &model->args);
  }
  require(tilemlp_ranks_finish(batch));
}

static void step_alone(const void *job) {
  const stack *model = job;
  tilemlp_args args = model->args;
  for (int i = 0; i < 2 * model->layers; i++) {
    const bool back = i >= model->layers;
    const int layer = back ? (2 * model->layers) - 1 - i : i;
    for (int w = 0; w < WEIGHTS; w++) {
      args.weights[PARAMS[w]] = inputs.weights[layer][w];
      args.grads[PARAMS[w]] = model->grads[layer][w];
    }
    require((back ? tilemlp_backward : tilemlp_forward)(model->plan, &args));
  }
}

static stack make_stack(tilemlp_ranks_config config, tilemlp_gather format, int layers,
                        int64_t tokens, int tiles) {
  stack model = {
      .layers = layers, .args = inputs.rows, .batch = TILEMLP_INIT(tilemlp_batch_options)};
  model.batch.tokens = tokens;
  if (tiles) model.batch.tile = (tilemlp_tile_policy){TILEMLP_TILE_COUNT, tiles};
  config.timeout_seconds = 20;
  require(tilemlp_ranks_create(&config, &model.ranks));
  for (int layer = 0; layer < layers; layer++) {
    tilemlp_mlp_options options = TILEMLP_INIT(tilemlp_mlp_options);
    for (int i = 0; i < WEIGHTS; i++) options.weights[PARAMS[i]] = inputs.weights[layer][i];
    int32_t number = 0;
    const tilemlp_bundle bundle = {llama3_8b_config, llama3_8b_create, UNITS};
    require(tilemlp_ranks_add_mlp_as(model.ranks, bundle, format, &options, &number));
  }
  tilemlp_batch *batch = NULL;
  tilemlp_batch_info info = TILEMLP_INIT(tilemlp_batch_info);
  require(tilemlp_ranks_agree(model.ranks, &model.batch, &batch));
  require(tilemlp_batch_describe(batch, &info));
  require(tilemlp_ranks_finish(batch));
  model.args.workspace = device_allocate(model.args.workspace_bytes = info.workspace_bytes);
  step_with_ranks(&model);
  return model;
}

static void free_stack(stack *model) {
  tilemlp_ranks_destroy(model->ranks);
  device_free(model->args.workspace);
}

/* ---- Measuring ---- */

static int ascending(const void *left, const void *right) {
  const double a = *(const double *)left, b = *(const double *)right;
  return (a > b) - (a < b);
}

static double median(double *values) {
  qsort(values, ROUNDS, sizeof *values, ascending);
  return values[ROUNDS / 2];
}

typedef struct gap {
  double base, extra, least_extra, most_extra; /* seconds a step */
} gap;

/* In the order A B B A, so that a drifting clock favours neither. */
static gap time_gap(void (*step_base)(const void *), const stack *base, const stack *other) {
  double bases[ROUNDS], extras[ROUNDS];
  for (int round = -1; round < ROUNDS; round++) {
    const double first = device_seconds(step_base, base);
    const double others =
        device_seconds(step_with_ranks, other) + device_seconds(step_with_ranks, other);
    const double both = first + device_seconds(step_base, base);
    if (round < 0) continue;
    bases[round] = both / 2;
    extras[round] = (others - both) / 2;
  }
  const double extra = median(extras);
  return (gap){median(bases), extra, extras[0], extras[ROUNDS - 1]};
}

typedef struct tally {
  int64_t bytes;
} tally;

static void *allocate_counted(void *state, int64_t bytes) {
  ((tally *)state)->bytes += bytes;
  return device_allocate(bytes);
}

static void free_counted(void *state, void *memory) {
  (void)state;
  device_free(memory);
}

static void measure_memory(void) {
  const double mebibyte = 1 << 20;
  const double layer = WEIGHTS * (double)HIDDEN * UNITS * (ENCODED_BYTES + 4);
  printf("fsdp memory: %d layers of %.0f MiB (bf16 weights, fp32 gradients), all bytes allocated\n",
         MOST_LAYERS, layer / mebibyte);
  for (int ranks = 2; ranks <= 8; ranks *= 2) {
    echo link = {.ranks = ranks};
    tally held = {0};
    tilemlp_ranks_config config = llama3_8b_ranks_config(communicator_of(&link));
    config.allocator = (tilemlp_allocator){&held, allocate_counted, free_counted};
    stack model = make_stack(config, TILEMLP_GATHER_DTYPE, MOST_LAYERS, 256, 0);
    step_with_ranks(&model);
    const double share = MOST_LAYERS * layer / ranks;
    printf("  %d ranks: %6.0f MiB = 1/%d of the model + %.2f layers\n", ranks,
           (double)held.bytes / mebibyte, ranks, ((double)held.bytes - share) / layer);
    free_stack(&model);
  }
}

static void measure_overhead(int layers, int64_t tokens) {
  tilemlp_ranks_config config = llama3_8b_ranks_config((tilemlp_communicator){0});
  config.grads_in_weights_type = true;
  stack with = make_stack(config, TILEMLP_GATHER_DTYPE, layers, tokens, 0);

  /* The same gradient buffers, workspace and plan. */
  stack alone = with;
  tilemlp_plan_options options = TILEMLP_INIT(tilemlp_plan_options);
  options.tokens = tokens;
  options.dx = LAYER_DTYPE;
  for (int i = 0; i < layers * WEIGHTS; i++) {
    tilemlp_shard shard = TILEMLP_INIT(tilemlp_shard);
    require(tilemlp_ranks_shard(with.ranks, i, &shard));
    alone.grads[i / WEIGHTS][i % WEIGHTS] = shard.grad;
    options.grads[PARAMS[i % WEIGHTS]] = LAYER_DTYPE;
  }
  const tilemlp_config layer = llama3_8b_config(0);
  tilemlp_context *context = NULL;
  require(llama3_8b_create(&layer, &context));
  require(tilemlp_plan_create(context, &options, &alone.plan));

  const gap found = time_gap(step_alone, &alone, &with);
  printf("  %d x %5" PRId64 " tokens: %6.2f ms alone, %+.2f%% with the runtime (%+.2f to %+.2f)\n",
         layers, tokens, found.base * 1e3, 100 * found.extra / found.base,
         100 * found.least_extra / found.base, 100 * found.most_extra / found.base);
  tilemlp_plan_destroy(alone.plan);
  tilemlp_destroy(context);
  free_stack(&with);
}

static void measure_rounding(tilemlp_gather format) {
  echo link = {.ranks = 8};
  const tilemlp_ranks_config config = llama3_8b_ranks_config(communicator_of(&link));
  stack plain = make_stack(config, TILEMLP_GATHER_DTYPE, MOST_LAYERS, MOST_TOKENS / 8, 0);
  stack rounded = make_stack(config, format, MOST_LAYERS, MOST_TOKENS / 8, 0);
  link.warm = true;
  const gap found = time_gap(step_with_ranks, &plain, &rounded);
  const double per_layer = 1e3 / MOST_LAYERS;
  printf("  %-6s %.2f ms a layer in bf16, %+.2f ms with it (%+.2f to %+.2f)\n", FSDP_NAMES[format],
         found.base * per_layer, found.extra * per_layer, found.least_extra * per_layer,
         found.most_extra * per_layer);
  free_stack(&plain);
  free_stack(&rounded);
}

static void measure_overlap(bool tensor, tilemlp_gather format, int reserved,
                            double delay_seconds) {
  int multiprocessors = 0;
  require_cuda(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 0));
  echo link = {.ranks = tensor ? 2 : 8};
  tilemlp_ranks_config config = TILEMLP_INIT(tilemlp_ranks_config);
  *(tensor ? &config.tensor : &config.data) = communicator_of(&link);
  config.fsdp = !tensor;
  config.multiprocessors = multiprocessors - reserved;
  stack quick = tensor ? make_stack(config, format, 1, MOST_TOKENS, 16)
                       : make_stack(config, format, MOST_LAYERS, MOST_TOKENS / 8, 0);
  link.warm = true;
  quick.link = &link;
  stack slow = quick;
  slow.delay_seconds = delay_seconds;

  step_with_ranks(&slow);
  const int delays = link.delays;
  const double total = delays * delay_seconds;
  const gap found = time_gap(step_with_ranks, &quick, &slow);
  printf("  %-6s %2d reserved: %6.2f ms a step; %d x %.1f ms of delay add %5.2f ms: %3.0f%% hidden "
         "(%.0f to %.0f)\n",
         tensor ? "tensor" : FSDP_NAMES[format], reserved, found.base * 1e3, delays,
         delay_seconds * 1e3, found.extra * 1e3, 100 * (1 - (found.extra / total)),
         100 * (1 - (found.most_extra / total)), 100 * (1 - (found.least_extra / total)));
  free_stack(&quick);
}

int main(void) {
  (void)setvbuf(stdout, NULL, _IOLBF, BUFSIZ);
  struct cudaDeviceProp card;
  require_cuda(cudaGetDeviceProperties(&card, 0));
  printf("%s on %s; medians of %d rounds, and their range\n", LAYER_NAME, card.name, ROUNDS);
  draw_inputs();
  measure_memory();

  printf("one rank: layers x tokens, forward and backward\n");
  measure_overhead(1, MOST_TOKENS);
  measure_overhead(4, MOST_TOKENS / 4);

  printf("quantising and widening: %d layers x %d tokens, rank 0 of 8, collectives take no time\n",
         MOST_LAYERS, MOST_TOKENS / 8);
  measure_rounding(TILEMLP_GATHER_FP8);
  measure_rounding(TILEMLP_GATHER_MXFP8);

  printf(
      "overlap: each collective holds %d multiprocessors. fsdp: %d layers x %d tokens, rank 0 of "
      "8. tensor: %d tokens in 16 tiles, rank 0 of 2\n",
      OCCUPIED, MOST_LAYERS, MOST_TOKENS / 8, MOST_TOKENS);
  for (int reserved = RESERVED; reserved >= 0; reserved -= RESERVED) {
    measure_overlap(false, TILEMLP_GATHER_DTYPE, reserved, 0.4e-3);
    measure_overlap(false, TILEMLP_GATHER_MXFP8, reserved, 0.4e-3);
    measure_overlap(true, TILEMLP_GATHER_DTYPE, reserved, 0.2e-3);
  }
  return EXIT_SUCCESS;
}
