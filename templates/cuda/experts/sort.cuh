/* Sorts the choices by expert, stably, by counting.
 *
 * The choices are cut into segments. One kernel counts each segment's choices of each expert, the
 * next turns those counts into first rows, and the last puts every choice in its place. */
#pragma once

#include "cuda/experts/warps.cuh"

namespace {

constexpr int kBuckets = LAYER_EXPERTS + 1;
constexpr int kSortWarps = 8, kSortThreads = kSortWarps * kLanes;
constexpr int kSortRounds = 8, kSegment = kSortThreads * kSortRounds;
constexpr int kScanThreads = 1024;

/* `counts` has room for all segments but the last, whose counts wait in `starts`. */
static_assert(kSegment >= kBuckets);

__host__ DEVICE int segments_of(const tilemlp_routing &routing) {
  return static_cast<int>(ceil_div<int64_t>(routing.all_rows, kSegment));
}

/* A warp has a run of its segment's choices, and goes through them in rounds. */
struct Segment {
  int first, buckets[kSortRounds]; /* this thread's first choice; -1 for those past the end */

  /* Leaves each warp's counts in its row of `counts`. */
  DEVICE Segment(const tilemlp_routing &routing, int segment, int (&counts)[kSortWarps][kBuckets]) {
    const auto warp = static_cast<int>(threadIdx.x / kLanes);
    const auto lane = static_cast<int>(threadIdx.x % kLanes);
    first = (segment * kSegment) + (warp * kSortRounds * kLanes) + lane;
#pragma unroll
    for (int round = 0; round < kSortRounds; round++) {
      const int choice = first + (round * kLanes);
      buckets[round] = choice < routing.all_rows ? bucket_of(routing.indices[choice]) : -1;
    }
    __syncthreads();
    for (int bucket = lane; bucket < kBuckets; bucket += kLanes) counts[warp][bucket] = 0;
    __syncwarp();
#pragma unroll
    for (const int bucket : buckets) {
      if (bucket >= 0) atomicAdd(&counts[warp][bucket], 1);
    }
    __syncthreads();
  }
};

__global__ void __launch_bounds__(kSortThreads) count_kernel(const tilemlp_routing routing) {
  __shared__ int counts[kSortWarps][kBuckets];
  const int segments = segments_of(routing);
  for (int nth = static_cast<int>(blockIdx.x); nth < segments; nth += static_cast<int>(gridDim.x)) {
    [[maybe_unused]] const Segment segment(routing, nth, counts);
    int32_t *to = nth < segments - 1 ? routing.counts + (nth * kBuckets) : routing.starts;
    for (unsigned bucket = threadIdx.x; bucket < kBuckets; bucket += kSortThreads) {
      int total = 0;
      for (const auto &of_warp : counts) total += of_warp[bucket];
      to[bucket] = total;
    }
  }
}

/* Makes each segment's count of a bucket the count up to its end, and returns the total. */
DEVICE int accumulate_counts(const tilemlp_routing &routing, unsigned bucket) {
  constexpr int kAtOnce = 16;
  const int stored = segments_of(routing) - 1;
  int total = 0;
  for (int first = 0; first < stored; first += kAtOnce) {
    int32_t *column = routing.counts + (first * kBuckets) + bucket;
    int counts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; i++) counts[i] = first + i < stored ? column[i * kBuckets] : 0;
#pragma unroll
    for (int i = 0; i < kAtOnce; i++) {
      total += counts[i];
      if (first + i < stored) column[i * kBuckets] = total;
    }
  }
  return total + routing.starts[bucket];
}

/* The experts that a tile's end cuts take the two carry slots in turn. */
__global__ void __launch_bounds__(kScanThreads) scan_kernel(const tilemlp_routing routing) {
  __shared__ int totals[kBuckets];
  for (unsigned bucket = threadIdx.x; bucket < kBuckets; bucket += kScanThreads) {
    totals[bucket] = accumulate_counts(routing, bucket);
  }
  __syncthreads();
  if (threadIdx.x >= kLanes) return;
  const auto tile_rows = static_cast<int>(routing.tile_rows);
  int rows_before = 0;
  int cut_before = 0;
  for (unsigned first = 0; first < kBuckets; first += kLanes) {
    const unsigned bucket = first + threadIdx.x;
    const int rows = bucket < kBuckets ? totals[bucket] : 0;
    const int end = rows_before + running_sum(rows);
    const int cut =
        cut_before + running_sum(rows > 0 && (end - rows) % tile_rows + rows > tile_rows);
    if (bucket < kBuckets) {
      routing.starts[bucket] = end - rows;
      routing.carry_slots[bucket] = cut % 2;
    }
    rows_before = __shfl_sync(~0U, end, kLanes - 1);
    cut_before = __shfl_sync(~0U, cut, kLanes - 1);
  }
}

__global__ void __launch_bounds__(kSortThreads) place_kernel(const tilemlp_routing routing) {
  __shared__ int next_rows[kSortWarps][kBuckets];
  const int segments = segments_of(routing);
  for (int nth = static_cast<int>(blockIdx.x); nth < segments; nth += static_cast<int>(gridDim.x)) {
    const Segment segment(routing, nth, next_rows);
    for (unsigned bucket = threadIdx.x; bucket < kBuckets; bucket += kSortThreads) {
      int row = routing.starts[bucket];
      if (nth > 0) row += routing.counts[((nth - 1) * kBuckets) + bucket];
      for (auto &of_warp : next_rows) {
        const int count = of_warp[bucket];
        of_warp[bucket] = row;
        row += count;
      }
    }
    __syncthreads();

    int *mine = next_rows[threadIdx.x / kLanes];
#pragma unroll
    for (int round = 0; round < kSortRounds; round++) {
      const int bucket = segment.buckets[round];
      const int choice = segment.first + (round * kLanes);
      const uint32_t alike = __match_any_sync(~0U, bucket);
      const int ahead = __popc(alike & ((1U << (threadIdx.x % kLanes)) - 1));
      const int row = bucket >= 0 ? mine[bucket] + ahead : 0;
      __syncwarp();
      if (bucket >= 0) {
        if (ahead == 0) mine[bucket] = row + __popc(alike);
        routing.choices[row] = choice;
        routing.places[choice] = row;
        routing.row_weights[row] = routing.weights[choice];
      }
      __syncwarp();
    }
  }
}

inline const char *sort_rows(const tilemlp_queue *queue, const tilemlp_routing *routing) {
  const Grid over_segments{queue, dim3(blocks_allowed(queue, segments_of(*routing))), kSortThreads};
  TRY(launch(over_segments, count_kernel, *routing));
  TRY(launch({queue, 1, kScanThreads}, scan_kernel, *routing));
  return launch(over_segments, place_kernel, *routing);
}

} // namespace
