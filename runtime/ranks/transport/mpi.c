/* Collectives are started without blocking and then polled, which is what gives them a timeout. */
#ifndef _POSIX_C_SOURCE
#define _POSIX_C_SOURCE 200809L
#endif

#include "cpu/environment.h"
#include "ranks/tilemlp_mpi.h"
#include "ranks/transport/clock.h"
#include "ranks/transport/floats.h"

#include <inttypes.h>
#include <limits.h>
#include <string.h>

static tilemlp_status from_mpi(int error) {
  if (error == MPI_SUCCESS) return tilemlp_ok();
  char text[MPI_MAX_ERROR_STRING] = "";
  int length = 0;
  (void)MPI_Error_string(error, text, &length);
  return tilemlp_error(TILEMLP_DEVICE_ERROR, "MPI failed: %s", text);
}

/* MPI has no 16-bit floats, so they travel as integers: fp16 signed, and bf16 unsigned. */
static MPI_Datatype carrier(tilemlp_dtype dtype) {
  if (dtype == TILEMLP_FP32) return MPI_FLOAT;
  return dtype == TILEMLP_FP16 ? MPI_INT16_T : MPI_UINT16_T;
}

static void add_halves(void *term, void *sum, int *count, MPI_Datatype *type) {
  const tilemlp_dtype dtype = *type == carrier(TILEMLP_FP16) ? TILEMLP_FP16 : TILEMLP_BF16;
  tilemlp_convert_floats(sum, dtype, term, dtype, *count, true);
}

/* The collective is left running on a timeout. The analyzer knows MPI_Wait, but not MPI_Test. */
// NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker)
static tilemlp_status complete(int started, MPI_Request *request, double timeout_seconds) {
  TILEMLP_TRY(from_mpi(started));
  const double since = tilemlp_now();
  for (;;) {
    int done = 0;
    TILEMLP_TRY(from_mpi(MPI_Test(request, &done, MPI_STATUS_IGNORE)));
    if (done) return tilemlp_ok();
    TILEMLP_TRY(tilemlp_keep_waiting(since, timeout_seconds));
  }
}

static tilemlp_status gather(MPI_Comm comm, int rank, const tilemlp_collective *job) {
  const bool in_place = job->send == (char *)job->receive + (rank * job->count);
  MPI_Request request = MPI_REQUEST_NULL;
  return complete(MPI_Iallgather(in_place ? MPI_IN_PLACE : job->send, (int)job->count, MPI_BYTE,
                                 job->receive, (int)job->count, MPI_BYTE, comm, &request),
                  &request, job->timeout_seconds);
}

static tilemlp_status reduce(MPI_Comm comm, int rank, const tilemlp_collective *job, MPI_Op sum) {
  const bool scatters = job->kind == TILEMLP_REDUCE_SCATTER;
  const int64_t bytes = job->count * tilemlp_dtype_bytes(job->dtype);
  const bool in_place = job->receive == (const char *)job->send + (scatters ? rank * bytes : 0);

  /* In place, MPI leaves a scattered sum at the start of the buffer. */
  void *result = in_place ? (void *)job->send : job->receive;
  MPI_Request request = MPI_REQUEST_NULL;
  const int started = (scatters ? MPI_Ireduce_scatter_block : MPI_Iallreduce)(
      in_place ? MPI_IN_PLACE : job->send, result, (int)job->count, carrier(job->dtype), sum, comm,
      &request);
  TILEMLP_TRY(complete(started, &request, job->timeout_seconds));
  if (result != job->receive) memcpy(job->receive, result, (size_t)bytes);
  return tilemlp_ok();
}

// NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker)

static tilemlp_status run(void *state, const tilemlp_collective *job) {
  MPI_Comm comm = MPI_Comm_f2c((MPI_Fint)(intptr_t)state);
  int rank = 0;
  int ranks = 0;
  TILEMLP_TRY(from_mpi(MPI_Comm_rank(comm, &rank)));
  TILEMLP_TRY(from_mpi(MPI_Comm_size(comm, &ranks)));
  if (job->count > INT_MAX / (job->kind == TILEMLP_REDUCE_SCATTER ? ranks : 1)) {
    return tilemlp_error(TILEMLP_UNSUPPORTED, "%" PRId64 " elements a rank are too many for MPI",
                         job->count);
  }
  if (job->kind == TILEMLP_ALL_GATHER) return gather(comm, rank, job);

  MPI_Op sum = MPI_SUM;
  if (job->dtype != TILEMLP_FP32) TILEMLP_TRY(from_mpi(MPI_Op_create(add_halves, 1, &sum)));
  const fenv_t callers = enter_default_environment();
  const tilemlp_status status = reduce(comm, rank, job, sum);
  if (job->dtype != TILEMLP_FP32) (void)MPI_Op_free(&sum);
  for (int64_t i = 0; job->mean && i < job->count; i++) {
    const float total = tilemlp_load_float(job->receive, job->dtype, i);
    tilemlp_store_float(job->receive, job->dtype, i, tilemlp_divide(total, (float)ranks));
  }
  leave_default_environment(&callers);
  return status;
}

tilemlp_status tilemlp_mpi_communicator(MPI_Comm comm, tilemlp_communicator *communicator) {
  int initialized = 0;
  TILEMLP_TRY(from_mpi(MPI_Initialized(&initialized)));
  if (!initialized) return tilemlp_error(TILEMLP_BAD_USAGE, "call MPI_Init first");
  if (comm == MPI_COMM_NULL) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "comm is MPI_COMM_NULL");
  if (!communicator) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "communicator is null");

  /* The Fortran handle is an integer in every MPI, so it fits in `state`. */
  tilemlp_communicator made = {.state = (void *)(intptr_t)MPI_Comm_c2f(comm), .run = run};
  TILEMLP_TRY(from_mpi(MPI_Comm_rank(comm, &made.rank)));
  TILEMLP_TRY(from_mpi(MPI_Comm_size(comm, &made.ranks)));
  *communicator = made;
  return tilemlp_ok();
}
