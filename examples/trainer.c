/* Trains model.h's language model with Adam, on one rank or many.
 *
 *   [mpirun -n RANKS] trainer [--zero1] [--checkpoint FILE] TEXT_FILE [STEPS]
 *
 * By default the runtime holds the weights and gradients, sharded as the spec says. With --zero1
 * the trainer keeps them in flat buffers, and shards only the optimizer. A checkpoint is the same
 * either way and on any number of ranks, and a run goes on from it if it is there. */
#define _POSIX_C_SOURCE 200809L

#include "checkpoint.h"
#include "model.h"

#include <getopt.h>

enum { STEPS_PER_SAVE = 50 };

typedef struct trainer {
  model model;
  tilemlp_communicator world;
  bool zero1;
  float *weights[TENSORS], *grads[TENSORS]; /* whole tensors, as the runtime is given them */
  tilemlp_shard parts[TENSORS];             /* what this rank's optimizer updates */
  float *means[TENSORS], *squares[TENSORS]; /* Adam's moments, for those parts */
} trainer;

/* ---- One way: the runtime's storage ---- */

static void use_runtime_storage(trainer *t, checkpoint *start) {
  for (int i = 0; i < TENSORS; i++) t->weights[i] = start->weights + start_of(i);
  const tilemlp_ranks_config config = byte_mlp_ranks_config(t->world);
  build(&t->model, &config, t->weights, t->grads);
  for (int i = 0; i < TENSORS; i++) {
    t->parts[i] = TILEMLP_INIT(tilemlp_shard);
    check(tilemlp_ranks_shard(t->model.ranks, i, &t->parts[i]));
  }
}

/* ---- The other: flat buffers and ZeRO-1 ---- */

/* Each tensor is padded, so that all ranks have equal parts of it that start on 16 bytes. */
static int64_t part_count(const trainer *t, int tensor) {
  const int64_t count = start_of(tensor + 1) - start_of(tensor), ranks = t->world.ranks;
  return (count + (4 * ranks) - 1) / (4 * ranks) * 4;
}

/* A real trainer would call MPI or NCCL itself. The communicator spares this one from having both.
 */
static tilemlp_status communicate(const trainer *t, tilemlp_collective collective) {
  collective.timeout_seconds = 600;
  return t->world.ranks > 1 ? t->world.run(t->world.state, &collective) : (tilemlp_status){0};
}

/* The runtime calls this once a step for each tensor, when its gradient is whole on this rank. */
static tilemlp_status scatter_gradient(void *state, int32_t tensor, void *grad, void *stream) {
  const trainer *t = state;
  return communicate(t,
                     (tilemlp_collective){TILEMLP_REDUCE_SCATTER, grad, t->parts[tensor].grad,
                                          part_count(t, tensor), TILEMLP_FP32, .stream = stream});
}

static void gather_weights(const trainer *t) {
  for (int i = 0; i < TENSORS; i++) {
    check(
        communicate(t, (tilemlp_collective){TILEMLP_ALL_GATHER, t->parts[i].weights, t->weights[i],
                                            .count = part_count(t, i) * (int64_t)sizeof(float)}));
  }
}

static void use_flat_buffers(trainer *t, const checkpoint *start) {
  int64_t total = 0;
  for (int i = 0; i < TENSORS; i++) total += t->world.ranks * part_count(t, i);
  float *next = device_memory(2 * total * (int64_t)sizeof(float));
  for (int i = 0; i < TENSORS; next += t->world.ranks * part_count(t, i), i++) {
    const int64_t count = start_of(i + 1) - start_of(i), per_rank = part_count(t, i);
    const int64_t first = t->world.rank * per_rank, left = count > first ? count - first : 0;
    t->weights[i] = next;
    t->grads[i] = next + total;
    copy(t->weights[i], start->weights + start_of(i), count);
    t->parts[i] = (tilemlp_shard){.weights = t->weights[i] + first,
                                  .grad = t->grads[i] + first,
                                  .count = left < per_rank ? left : per_rank,
                                  .first = first,
                                  .run = count};
  }
  tilemlp_ranks_config config = TILEMLP_INIT(tilemlp_ranks_config);
  config.data = t->world; /* still needed, for the ranks to agree and to hear of failures */
  config.borrow = true;
  config.emit = scatter_gradient;
  config.emit_state = t;
  build(&t->model, &config, t->weights, t->grads);
}

/* ---- The optimizer knows nothing of ties, reuse or sharding: it sees each part once ---- */

static void adam(const trainer *t, int64_t step) {
  const float rate = 3e-3F * sqrtf(1 - powf(0.99F, (float)step)) / (1 - powf(0.9F, (float)step));
  for (int tensor = 0; tensor < TENSORS; tensor++) {
    const tilemlp_shard *part = &t->parts[tensor];
    float *mean = t->means[tensor], *square = t->squares[tensor];
    float *weights = host_zeros(2 * part->count * (int64_t)sizeof(float)),
          *grad = weights + part->count;
    copy(weights, part->weights, part->count);
    copy(grad, part->grad, part->count);
    for (int64_t i = 0; i < part->count; i++) {
      mean[i] += 0.1F * (grad[i] - mean[i]);
      square[i] += 0.01F * ((grad[i] * grad[i]) - square[i]);
      weights[i] -= rate * mean[i] / (sqrtf(square[i]) + 1e-6F);
    }
    copy(part->weights, weights, part->count);
    free(weights);
  }
  if (t->zero1) gather_weights(t);
}

/* ---- Checkpoints ---- */

/* Where element i of this rank's part of a tensor lies in a checkpoint. */
static int64_t place_of(const trainer *t, int tensor, int64_t i) {
  const tilemlp_shard *part = &t->parts[tensor];
  const int64_t j = part->first + i;
  return start_of(tensor) + part->start + (j / part->run * part->pitch) + (j % part->run);
}

/* The same on every rank, so that all start from the same weights and draw the same batches. */
static uint32_t next_random(progress *now) {
  now->random = (now->random * 6364136223846793005U) + 1442695040888963407U;
  return (uint32_t)(now->random >> 32);
}

static progress start_or_resume(trainer *t, const char *path) {
  checkpoint *start = host_zeros(sizeof *start);
  if (!path || !load_checkpoint(start, path)) {
    start->progress.random = 1;
    for (int i = 0; i < WEIGHTS; i++) {
      start->weights[i] = 0.1F * (((float)next_random(&start->progress) * 0x1p-31F) - 1);
    }
  }
  if (t->zero1) {
    use_flat_buffers(t, start);
  } else {
    use_runtime_storage(t, start);
  }
  for (int tensor = 0; tensor < TENSORS; tensor++) {
    t->means[tensor] = host_zeros(t->parts[tensor].count * (int64_t)sizeof(float));
    t->squares[tensor] = host_zeros(t->parts[tensor].count * (int64_t)sizeof(float));
    for (int64_t i = 0; i < t->parts[tensor].count; i++) {
      t->means[tensor][i] = start->means[place_of(t, tensor, i)];
      t->squares[tensor][i] = start->squares[place_of(t, tensor, i)];
    }
  }
  const progress reached = start->progress;
  free(start);
  return reached;
}

static void save(const trainer *t, progress now, const char *path) {
  checkpoint *own = host_zeros(sizeof *own);
  own->progress = now;
  for (int tensor = 0; tensor < TENSORS; tensor++) {
    const tilemlp_shard *part = &t->parts[tensor];
    if (part->copy) continue; /* a lower rank has the same elements */
    float *weights = host_zeros(part->count * (int64_t)sizeof(float));
    copy(weights, part->weights, part->count);
    for (int64_t i = 0; i < part->count; i++) {
      const int64_t place = place_of(t, tensor, i);
      own->weights[place] = weights[i];
      own->means[place] = t->means[tensor][i];
      own->squares[place] = t->squares[tensor][i];
    }
    free(weights);
  }
  save_checkpoint(own, path);
  free(own);
}

/* ---- Training ---- */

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

static void train_step(trainer *t, progress *now, const unsigned char *text, long length,
                       bool prints) {
  const double start = MPI_Wtime();
  model *m = &t->model;
  m->tokens = 0;
  for (int i = 0; i < BATCH; i++) {
    const unsigned char *window = text + (next_random(now) % (length - CONTEXT));
    if (i % t->world.ranks == t->world.rank) m->windows[m->tokens++] = window;
  }
  double loss = forward_and_backward(m);
  adam(t, now->step);
  MPI_Allreduce(MPI_IN_PLACE, &loss, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  if (!prints || t->world.rank > 0) return;
  printf("step %4d  loss %.5f  %.0f tokens/s\n", (int)now->step, loss,
         BATCH / (MPI_Wtime() - start));
  (void)fflush(stdout);
}

int main(int argc, char **argv) {
  static trainer t;
  static const char usage[] = "trainer [--zero1] [--checkpoint FILE] TEXT_FILE [STEPS]";
  static const struct option options[] = {
      {"zero1", no_argument, NULL, 'z'}, {"checkpoint", required_argument, NULL, 'c'}, {0}};
  MPI_Init(&argc, &argv);
  const char *path = NULL;
  for (int option = 0; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
    if (option == '?') die("usage", usage);
    if (option == 'z') t.zero1 = true;
    if (option == 'c') path = optarg;
  }
  char *rest = "";
  const long steps = argc - optind == 2 ? strtol(argv[optind + 1], &rest, 10) : 200;
  if (optind == argc || argc - optind > 2 || steps < 1 || *rest) die("usage", usage);
  long length = 0;
  unsigned char *text = read_text(argv[optind], &length);
  t.world = connect_ranks();

  progress now = start_or_resume(&t, path);
  if (now.step > 0 && t.world.rank == 0) printf("resumed after step %d\n", (int)now.step);
  while (now.step++ < steps) {
    train_step(&t, &now, text, length, now.step == 1 || now.step % 10 == 0 || now.step == steps);
    if (path && (now.step % STEPS_PER_SAVE == 0 || now.step == steps)) save(&t, now, path);
  }

  tilemlp_ranks_destroy(t.model.ranks);
  disconnect_ranks(t.world);
  free(text);
  MPI_Finalize();
  return EXIT_SUCCESS;
}
