/* Streams on the CPU, so that a missing event shows without a GPU. The linker's --wrap puts these
 * functions in front of the real ones.
 *
 * TEST_LATE names a stream, "model" or "collectives", whose work runs only when something waits for
 * it. The other stream's runs at once. Any order that a GPU may choose lies between the two. */
#include "ranks/quantize/coders.h"
#include "ranks/tilemlp_mpi.h"
#include "ranks/transport/device.h"
#include "ranks/world.h"
#include "support/numbers.h"

#include <stdlib.h>
#include <string.h>

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,misc-use-internal-linkage)
const tilemlp_device_operations *__real_tilemlp_ranks_device(void);
tilemlp_coder __real_tilemlp_measure_shard, __real_tilemlp_quantize_shard,
    __real_tilemlp_widen_messages;
tilemlp_status __real_tilemlp_forward(const tilemlp_plan *plan, const tilemlp_args *args);
tilemlp_status __real_tilemlp_backward(const tilemlp_plan *plan, const tilemlp_args *args);
tilemlp_status __real_tilemlp_layer_continue(const tilemlp_plan *plan, const tilemlp_args *args,
                                             bool backward);
tilemlp_status __real_tilemlp_mpi_communicator(MPI_Comm comm, tilemlp_communicator *communicator);

typedef struct task {
  enum { COPY, UPLOAD, FILL, CONVERT, CODING, COLLECTIVE, FORWARD, BACKWARD, CONTINUE } kind;
  void *to;
  const void *from;
  int64_t bytes;
  int byte;
  tilemlp_conversion conversion;
  tilemlp_coder *coder;
  tilemlp_coding coding;
  tilemlp_collective collective;
  void *state;
  const tilemlp_plan *plan;
  tilemlp_args args;
  bool backward;
} task;

enum { MOST_QUEUED = 8192 };
static task queue[MOST_QUEUED];
static int64_t queued, done; /* an event is the value of `queued` when it was recorded */
static tilemlp_status (*run_real_collective)(void *state, const tilemlp_collective *collective);

static void execute(const task *job) {
  if (job->kind <= UPLOAD) memcpy(job->to, job->from, (size_t)job->bytes);
  if (job->kind == UPLOAD) free((void *)job->from);
  if (job->kind == FILL) memset(job->to, job->byte, (size_t)job->bytes);
  if (job->kind == CONVERT) __real_tilemlp_ranks_device()->convert(&job->conversion, NULL);
  if (job->kind == CODING) job->coder(&job->coding, NULL);
  if (job->kind == COLLECTIVE) require_ok("MPI", run_real_collective(job->state, &job->collective));
  if (job->kind == FORWARD) require_ok("forward", __real_tilemlp_forward(job->plan, &job->args));
  if (job->kind == BACKWARD) require_ok("backward", __real_tilemlp_backward(job->plan, &job->args));
  if (job->kind == CONTINUE) {
    require_ok("continue", __real_tilemlp_layer_continue(job->plan, &job->args, job->backward));
  }
}

/* The model's stream is NULL. */
static bool is_late(const void *stream) {
  const char *name = getenv("TEST_LATE");
  if (!name) give_up("set TEST_LATE to model or collectives");
  return (stream == NULL) == (strcmp(name, "model") == 0);
}

static void catch_up(int64_t position) {
  while (done < position) execute(&queue[done++ % MOST_QUEUED]);
}

static const char *submit(const task *job, const void *stream) {
  if (!is_late(stream)) {
    execute(job);
    return NULL;
  }
  catch_up(queued + 1 - MOST_QUEUED);
  queue[queued++ % MOST_QUEUED] = *job;
  return NULL;
}

static const char *create_stream(void **stream) {
  *stream = queue;
  return NULL;
}

static const char *query(void *stream, bool *idle) {
  if (is_late(stream)) catch_up(queued);
  *idle = true;
  return NULL;
}

static const char *record(void **event, void *stream) {
  if (!*event) *event = allocate(1, sizeof queued);
  *(int64_t *)*event = is_late(stream) ? queued : 0;
  return NULL;
}

static const char *wait_for(void *stream, void *event) {
  if (event && !is_late(stream)) catch_up(*(int64_t *)event);
  return NULL;
}

static const char *copy(void *to, const void *from, int64_t bytes, void *stream) {
  return submit(&(task){COPY, .to = to, .from = from, .bytes = bytes}, stream);
}

static const char *fill(void *to, int byte, int64_t bytes, void *stream) {
  return submit(&(task){FILL, .to = to, .byte = byte, .bytes = bytes}, stream);
}

static const char *convert(const tilemlp_conversion *conversion, void *stream) {
  return submit(&(task){CONVERT, .conversion = *conversion}, stream);
}

const char *__wrap_tilemlp_measure_shard(const tilemlp_coding *job, void *stream) {
  return submit(&(task){CODING, .coder = __real_tilemlp_measure_shard, .coding = *job}, stream);
}

const char *__wrap_tilemlp_quantize_shard(const tilemlp_coding *job, void *stream) {
  return submit(&(task){CODING, .coder = __real_tilemlp_quantize_shard, .coding = *job}, stream);
}

const char *__wrap_tilemlp_widen_messages(const tilemlp_coding *job, void *stream) {
  return submit(&(task){CODING, .coder = __real_tilemlp_widen_messages, .coding = *job}, stream);
}

static tilemlp_status run_collective(void *state, const tilemlp_collective *collective) {
  submit(&(task){COLLECTIVE, .state = state, .collective = *collective}, collective->stream);
  return (tilemlp_status){.code = TILEMLP_OK};
}

const tilemlp_device_operations *__wrap_tilemlp_ranks_device(void) {
  static tilemlp_device_operations operations;
  operations = *__real_tilemlp_ranks_device();
  operations.create_stream = create_stream;
  operations.query = query;
  operations.record = record;
  operations.wait = wait_for;
  operations.destroy_event = free;
  operations.copy = copy;
  operations.fill = fill;
  operations.convert = convert;
  return &operations;
}

tilemlp_status __wrap_tilemlp_mpi_communicator(MPI_Comm comm, tilemlp_communicator *communicator) {
  const tilemlp_status status = __real_tilemlp_mpi_communicator(comm, communicator);
  run_real_collective = communicator->run;
  communicator->run = run_collective;
  return status;
}

tilemlp_status __wrap_tilemlp_forward(const tilemlp_plan *plan, const tilemlp_args *args) {
  submit(&(task){FORWARD, .plan = plan, .args = *args}, args->stream);
  return (tilemlp_status){.code = TILEMLP_OK};
}

tilemlp_status __wrap_tilemlp_backward(const tilemlp_plan *plan, const tilemlp_args *args) {
  submit(&(task){BACKWARD, .plan = plan, .args = *args}, args->stream);
  return (tilemlp_status){.code = TILEMLP_OK};
}

tilemlp_status __wrap_tilemlp_layer_continue(const tilemlp_plan *plan, const tilemlp_args *args,
                                             bool backward) {
  submit(&(task){CONTINUE, .plan = plan, .args = *args, .backward = backward}, args->stream);
  return (tilemlp_status){.code = TILEMLP_OK};
}

/* The tests' own transfers are on the model's stream. */

void __wrap_device_fill(void *data, int byte, int64_t bytes) { fill(data, byte, bytes, NULL); }

void __wrap_device_download(void *to, const void *from, int64_t bytes) {
  if (is_late(NULL)) catch_up(queued);
  memcpy(to, from, (size_t)bytes);
}

void __wrap_device_upload(void *to, const void *from, int64_t bytes) {
  const void *staged = memcpy(allocate(bytes, 1), from, (size_t)bytes);
  submit(&(task){UPLOAD, .to = to, .from = staged, .bytes = bytes}, NULL);
}

void __wrap_device_free(void *data) {
  if (is_late(NULL)) catch_up(queued);
  free(data);
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,misc-use-internal-linkage)
