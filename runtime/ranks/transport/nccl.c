/* Collectives are queued here. Whoever waits for their stream polls for failures. */
#ifndef _POSIX_C_SOURCE
#define _POSIX_C_SOURCE 200809L
#endif

#include "ranks/tilemlp_nccl.h"
#include "ranks/transport/clock.h"

static tilemlp_status from_nccl(ncclComm_t comm, ncclResult_t result) {
  if (result == ncclSuccess || result == ncclInProgress) return tilemlp_ok();
  return tilemlp_error(TILEMLP_DEVICE_ERROR, "NCCL failed: %s. %s", ncclGetErrorString(result),
                       ncclGetLastError(comm));
}

static ncclResult_t current_state(ncclComm_t comm) {
  ncclResult_t state = ncclSuccess;
  const ncclResult_t asked = ncclCommGetAsyncError(comm, &state);
  return asked == ncclSuccess ? state : asked;
}

static ncclResult_t enqueue(ncclComm_t comm, const tilemlp_collective *job) {
  const size_t count = (size_t)job->count;
  if (job->kind == TILEMLP_ALL_GATHER) {
    return ncclAllGather(job->send, job->receive, count, ncclUint8, comm, job->stream);
  }
  const ncclDataType_t half = job->dtype == TILEMLP_FP16 ? ncclFloat16 : ncclBfloat16;
  return (job->kind == TILEMLP_ALL_REDUCE ? ncclAllReduce : ncclReduceScatter)(
      job->send, job->receive, count, job->dtype == TILEMLP_FP32 ? ncclFloat32 : half,
      job->mean ? ncclAvg : ncclSum, comm, job->stream);
}

/* While a non-blocking communicator is in progress its kernel may not be on the stream yet, and an
 * event recorded then would be too early. */
static tilemlp_status run(void *comm, const tilemlp_collective *job) {
  const double since = tilemlp_now();
  ncclResult_t result = enqueue(comm, job);
  while (result == ncclInProgress) {
    TILEMLP_TRY(tilemlp_keep_waiting(since, job->timeout_seconds));
    result = current_state(comm);
  }
  return from_nccl(comm, result);
}

static tilemlp_status poll_failure(void *comm) { return from_nccl(comm, current_state(comm)); }

tilemlp_status tilemlp_nccl_communicator(ncclComm_t comm, tilemlp_communicator *communicator) {
  if (!comm) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "comm is null");
  if (!communicator) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "communicator is null");
  if (current_state(comm) == ncclInProgress) {
    return tilemlp_error(TILEMLP_BAD_USAGE,
                         "comm is still starting: poll ncclCommGetAsyncError until it is ready");
  }
  tilemlp_communicator made = {.state = comm, .run = run, .poll = poll_failure};
  TILEMLP_TRY(from_nccl(comm, ncclCommUserRank(comm, &made.rank)));
  TILEMLP_TRY(from_nccl(comm, ncclCommCount(comm, &made.ranks)));
  *communicator = made;
  return tilemlp_ok();
}
