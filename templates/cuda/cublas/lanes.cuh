/* A panel is a short product and then a merge, and each leaves the card half idle as it starts and
 * ends. So panels take turns on two streams, the lanes, and fill each other's gaps. */
#pragma once

#include "cuda/cublas/gemm.cuh"

namespace {

/* The elements of a result that the card makes at a time, in cuBLAS's large kernels. */
inline int64_t wave_of(const tilemlp_queue *queue) {
  return int64_t{128} * 256 * state_of(queue).multiprocessors;
}

/* How many elements a panel may have, beside the least workspace. */
inline int64_t panel_room(const tilemlp_queue *queue) {
  return (queue->staging_bytes - kCublasBytes) / int64_t{sizeof(float)};
}

struct Lanes {
  tilemlp_queue queues[2];
  unsigned turns = 0;

  const tilemlp_queue *next() { return &queues[turns++ % 2]; }

  /* Gives each lane half of the staging, if a wave fits in that. A graph gets the same panels on
   * one stream, since the other would be part of its capture, and no other call could use it. */
  const char *fork() {
    tilemlp_queue half = queues[0];
    half.staging_bytes = half.staging_bytes / 2 / kCublasBytes * kCublasBytes;
    if (state_of(&half).shares_card || panel_room(&half) < wave_of(&half)) return nullptr;
    cudaStreamCaptureStatus capture{};
    TRY(cudaStreamIsCapturing(static_cast<cudaStream_t>(half.stream), &capture));
    queues[0] = queues[1] = half;
    queues[1].staging = static_cast<char *>(half.staging) + half.staging_bytes;
    if (capture == cudaStreamCaptureStatusNone) queues[1].stream = state_of(&half).second_stream;
    return follow(1);
  }

  /* Makes a lane wait for all that the other has been given. */
  const char *follow(int lane) const {
    if (queues[0].stream == queues[1].stream) return nullptr;
    cudaEvent_t event = state_of(queues).lane_event;
    TRY(cudaEventRecord(event, static_cast<cudaStream_t>(queues[1 - lane].stream)));
    return why_failed(cudaStreamWaitEvent(static_cast<cudaStream_t>(queues[lane].stream), event));
  }
};

} // namespace
