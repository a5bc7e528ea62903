/* The card is half idle as a product or a merge starts and ends. So large products, and the panels
 * of one, take turns on two streams, the lanes, and fill each other's gaps. */
#pragma once

#include "cuda/cublas/gemm.cuh"

namespace {

struct Lanes {
  tilemlp_queue queues[2];
  int64_t wave = int64_t{128} * 256 * state_of(queues).multiprocessors; /* elements made at once */
  unsigned turns = 0;

  const tilemlp_queue *next() { return &queues[turns++ % 2]; }

  /* Gives each lane half of the staging, if a panel of `elements` fits in that. A graph gets the
   * same work on one stream: the other would join its capture, and fail any call outside it. */
  const char *fork(int64_t elements) {
    const State &state = state_of(queues);
    const int64_t half = queues->staging_bytes / 2 / kCublasBytes * kCublasBytes;
    if (state.shares_card || half < kCublasBytes + (elements * kFloatBytes)) return nullptr;
    queues[0].staging_bytes = queues[1].staging_bytes = half;
    queues[1].staging = static_cast<char *>(queues->staging) + half;
    cudaStreamCaptureStatus capture{};
    TRY(cudaStreamIsCapturing(static_cast<cudaStream_t>(queues->stream), &capture));
    if (capture == cudaStreamCaptureStatusNone) queues[1].stream = state.second_stream;
    return catch_up(1);
  }

  /* Makes a lane wait for all that the other has been given. */
  const char *catch_up(int lane) const {
    if (queues[0].stream == queues[1].stream) return nullptr;
    cudaEvent_t event = state_of(queues).lane_event;
    TRY(cudaEventRecord(event, static_cast<cudaStream_t>(queues[1 - lane].stream)));
    return why_failed(cudaStreamWaitEvent(static_cast<cudaStream_t>(queues[lane].stream), event));
  }
};

} // namespace
