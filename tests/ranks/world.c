#define _POSIX_C_SOURCE 200809L

#include "ranks/world.h"

#include "check/launch.h"
#include "support/device.h"

world everyone;

/* All ranks; then, as a mesh, pairs on the tensor axis and every other rank on the data axis. */
enum { WHOLE, PAIR, ACROSS_PAIRS, AXES };
static tilemlp_communicator axes[AXES];

void join_world(void) {
  everyone.slow = start_ranks() || getenv("TEST_SAMPLE");
  everyone.rank = rank_in(MPI_COMM_WORLD);
  everyone.ranks = ranks_in(MPI_COMM_WORLD);
  if (everyone.ranks < 2 || everyone.ranks > MAX_RANKS) give_up("run 2 to %d ranks", MAX_RANKS);
  const bool meshes = everyone.ranks >= 4 && everyone.ranks % 2 == 0;
  everyone.backends = meshes ? BACKENDS : TENSOR_FSDP;
  axes[WHOLE] = connect_ranks(MPI_COMM_WORLD);
  for (int axis = PAIR; meshes && axis < AXES; axis++) {
    MPI_Comm members = MPI_COMM_NULL;
    const int color = axis == PAIR ? everyone.rank / 2 : everyone.rank % 2;
    MPI_Comm_split(MPI_COMM_WORLD, color, everyone.rank, &members);
    axes[axis] = connect_ranks(members);
  }
}

void disconnect_world(void) {
  meet_everyone();
  for (int axis = 0; axis < AXES; axis++) {
    if (axes[axis].run) disconnect_ranks(axes[axis]);
    axes[axis].run = NULL;
  }
}

void leave_world(void) {
  disconnect_world();
  MPI_Finalize();
}

static tilemlp_status record(void *state, const tilemlp_collective *collective) {
  const tilemlp_communicator *real = state;
  if (everyone.recorded_count < MAX_RECORDED) {
    everyone.recorded[everyone.recorded_count++] = *collective;
  }
  if (everyone.before_reduction && collective->kind != TILEMLP_ALL_GATHER) {
    everyone.before_reduction();
  }
  if (everyone.dry) return (tilemlp_status){.code = TILEMLP_OK};
  everyone.collectives++;
  return real->run(real->state, collective);
}

static tilemlp_status poll_real(void *state) {
  if (everyone.peer_is_dead) return (tilemlp_status){TILEMLP_DEVICE_ERROR, "a peer is dead"};
  const tilemlp_communicator *real = state;
  return real->run && real->poll ? real->poll(real->state) : (tilemlp_status){.code = TILEMLP_OK};
}

static tilemlp_communicator recording(int axis) {
  return (tilemlp_communicator){axes[axis].rank, axes[axis].ranks, &axes[axis], record, poll_real};
}

static tilemlp_status emit_all_reduce(void *state, int32_t parameter, void *grad, void *stream) {
  emitter *log = state;
  log->order[log->count++] = parameter;
  tilemlp_shard shard = TILEMLP_INIT(tilemlp_shard);
  require_ok("shard", tilemlp_ranks_shard(log->ranks, parameter, &shard));
  const tilemlp_collective sum = {TILEMLP_ALL_REDUCE, grad,      grad,   shard.count,
                                  shard.grad_dtype,   log->mean, stream, 30};
  tilemlp_status status = record(&axes[WHOLE], &sum);
  if (!log->complaint) return status;
  status.code = TILEMLP_OUT_OF_MEMORY;
  (void)snprintf(status.message, sizeof status.message, "%s", log->complaint);
  return status;
}

/* The runtime may use new memory on either stream, so the NaN has to be there on return. */
static void *allocate_nan(void *state, int64_t bytes) {
  (void)state;
  everyone.allocations++;
  void *memory = device_allocate(bytes);
  char first = 0;
  device_fill(memory, 0xff, bytes);
  device_download(&first, memory, 1);
  return memory;
}

static void free_memory(void *state, void *memory) {
  (void)state;
  device_free(memory);
}

const char *backend_name(backend which) {
  static const char *const names[BACKENDS] = {"ddp",
                                              "fsdp",
                                              "fsdp, kept and deferred",
                                              "ddp, borrowing",
                                              "ddp, borrowing and emitting",
                                              "tensor",
                                              "tensor, replicated",
                                              "tensor with fsdp",
                                              "tensor, replicated, with ddp"};
  return names[which];
}

tilemlp_ranks_config config_for(backend which) {
  tilemlp_ranks_config config = TILEMLP_INIT(tilemlp_ranks_config);
  if (which >= TENSOR_FSDP) {
    config.tensor = recording(PAIR);
    config.data = recording(ACROSS_PAIRS);
  } else {
    *(which >= TENSOR ? &config.tensor : &config.data) = recording(WHOLE);
  }
  config.fsdp = which == FSDP || which == FSDP_HOARDING || which == TENSOR_FSDP;
  config.keep_gathered = config.defer_reduction = which == FSDP_HOARDING;
  config.replicated_tokens = which == TENSOR_REPLICATED || which == TENSOR_REPLICATED_DDP;
  config.borrow = which == BORROWING || which == EMITTING;
  if (which == EMITTING) config.emit = emit_all_reduce;
  config.stream = device_stream();
  config.allocator = (tilemlp_allocator){NULL, allocate_nan, free_memory};
  config.timeout_seconds = 30;
  config.poison = true;
  everyone.recorded_count = 0;
  return config;
}

static int64_t reduce_all(int64_t value, MPI_Op operation) {
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT64_T, operation, MPI_COMM_WORLD);
  return value;
}

int64_t least_of_all(int64_t value) { return reduce_all(value, MPI_MIN); }

int64_t most_of_all(int64_t value) { return reduce_all(value, MPI_MAX); }

int64_t sum_of_all(int64_t value) { return reduce_all(value, MPI_SUM); }

void meet_everyone(void) { MPI_Barrier(MPI_COMM_WORLD); }

void require_ok(const char *call, tilemlp_status status) {
  if (status.code == TILEMLP_OK) return;
  complain("rank %d: %s failed after %d collectives", everyone.rank, call, everyone.recorded_count);
  abort_ranks(call, status.message);
}
