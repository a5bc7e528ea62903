/* Adds up each token's routed rows, in the order of its choices. A warp takes a token. */
#pragma once

#include "cuda/common/sums.cuh"
#include "cuda/experts/warps.cuh"

#include <climits>

namespace {

/* A token's part in a tile. Lane k looks at its kth choice. */
struct Visits {
  int row; /* in the tile */
  float weight = 1;
#if LAYER_BIAS
  int expert = 0;
#endif
  uint32_t here; /* the lanes whose rows are to be added */
  int first_row; /* the least of any lane's in the tile, or INT_MAX */
  bool opens, closes;

  DEVICE Visits(const tilemlp_combine &job, int token, int lane) {
    const tilemlp_routing &routing = job.routing;
    const int choice = (token * LAYER_TOP_K) + min(lane, LAYER_TOP_K - 1);
    const int place = routing.places[choice];
    if (job.weighted) weight = routing.weights[choice];
#if LAYER_BIAS
    if (job.bias) expert = routing.indices[choice];
#endif
    row = place - static_cast<int>(routing.rows.start);
    const bool has_expert = lane < LAYER_TOP_K && place < routing.starts[LAYER_EXPERTS];
    const bool in_tile = row >= 0 && row < routing.rows.count;
    here = __ballot_sync(~0U, has_expert && in_tile);
    first_row = __reduce_min_sync(~0U, in_tile ? row : INT_MAX);
    opens = __all_sync(~0U, row >= 0);
    closes = !__any_sync(~0U, has_expert && row >= routing.rows.count);
  }

  /* A token without any expert is written too, by the tile that has its first row. */
  DEVICE bool touch_tile() const { return here || (opens && first_row != INT_MAX); }
};

/* A lane's sums for some columns of a token. It has several chunks, a warp's width apart, so that
 * enough loads are in flight. */
struct ChunkTotals {
#if !LAYER_FP32
  static constexpr int kChunks = 3; /* a fourth would spill */
#else
  static constexpr int kChunks = 2;
#endif
  static constexpr int kLaneCols = kChunk;
  static constexpr int kApart = kLanes * kChunk, kCols = kChunks * kApart;

  int first_col;
  float sums[kChunks][kChunk] = {};

  template <class Body> DEVICE void each(Body body) const {
#pragma unroll
    for (int i = 0; i < kChunks; i++) {
      const int col = first_col + (i * kApart);
      if (col < LAYER_HIDDEN) body(i, col);
    }
  }

  DEVICE void add(const Element *row, float weight) {
    Chunk chunks[kChunks] = {};
    each([&](int i, int col) { chunks[i] = load_chunk(row + col); });
#pragma unroll
    for (int n = 0; n < kChunks * kChunk; n++) {
      sums[n / kChunk][n % kChunk] += weight * chunks[n / kChunk][n % kChunk];
    }
  }

  DEVICE void start(const tilemlp_sum &from, int token) {
    if (!from.add) return;
    if (from.fp32) {
      each([&](int i, int col) {
        const auto *fours = reinterpret_cast<const float4 *>(at<float>(from.out, token, col));
        const float4 both[] = {fours[0], fours[1]};
        memcpy(sums[i], both, sizeof both);
      });
      return;
    }
    Chunk rounded[kChunks] = {};
    uint2 carries[kChunks] = {};
    each([&](int i, int col) {
      rounded[i] = load_chunk(at(from.out, token, col));
      if (from.read_carry) carries[i] = *carry_at(from, token, col);
    });
#pragma unroll
    for (int n = 0; n < kChunks * kChunk; n++) {
      const uint32_t word = n % kChunk < 4 ? carries[n / kChunk].x : carries[n / kChunk].y;
      sums[n / kChunk][n % kChunk] = tilemlp_carry_join(rounded[n / kChunk][n % kChunk],
                                                        static_cast<int8_t>(word >> (n % 4 * 8)));
    }
  }

  DEVICE void store(const tilemlp_sum &to, int token) const {
    each([&](int i, int col) {
      const float (&sum)[kChunk] = sums[i];
      if (to.fp32) {
        auto *fours = reinterpret_cast<float4 *>(at<float>(to.out, token, col));
        fours[0] = make_float4(sum[0], sum[1], sum[2], sum[3]);
        fours[1] = make_float4(sum[4], sum[5], sum[6], sum[7]);
        return;
      }
      Chunk rounded;
#pragma unroll
      for (int j = 0; j < kChunk; j += 2) rounded.set_pair(j, sum[j], sum[j + 1]);
      store_chunk(at(to.out, token, col), rounded);
      if (to.write_carry) *carry_at(to, token, col) = carries_of(sum, rounded);
    });
  }

  static DEVICE uint2 *carry_at(const tilemlp_sum &sum, int token, int col) {
    return reinterpret_cast<uint2 *>(sum.carry + (token * sum.carry_stride) + col);
  }

  static DEVICE uint2 carries_of(const float (&sum)[kChunk], const Chunk &rounded) {
    const auto two = [&](int j) {
      return __byte_perm(tilemlp_carry_split(sum[j], rounded[j]),
                         tilemlp_carry_split(sum[j + 1], rounded[j + 1]), 0x40);
    };
    return make_uint2(__byte_perm(two(0), two(2), 0x5410), __byte_perm(two(4), two(6), 0x5410));
  }
};

/* The same for rows that are not aligned. */
struct ElementTotal {
  static constexpr int kLaneCols = 1, kCols = kLanes;

  int col;
  float sum[1] = {};

  DEVICE void start(const tilemlp_sum & /*from*/, int /*token*/) const {}

  DEVICE void add(const Element *row, float weight) {
    if (col < LAYER_HIDDEN) sum[0] += weight * float(row[col]);
  }

  DEVICE void store(const tilemlp_sum &to, int token) {
    if (col < LAYER_HIDDEN) add_to_sum(to, token, col, sum);
  }
};

#if __CUDA_ARCH__ >= 900
/* Asks L2 for all that a token will read. Only few multiprocessors may, or it would not fit. */
DEVICE void prefetch_token(const tilemlp_combine &job, const Visits &visits, const tilemlp_sum &sum,
                           int token, int lane) {
  const auto prefetch = [](const void *row, uint32_t bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(row), "r"(bytes));
  };
  constexpr uint32_t kRowBytes = LAYER_HIDDEN * sizeof(Element);
  if ((visits.here >> lane) % 2) prefetch(at(job.routing.space, visits.row, 0), kRowBytes);
  if (lane > 0 || !sum.read_carry) return;
  prefetch(at(sum.out, token, 0), kRowBytes);
  if (LAYER_HIDDEN % 16 == 0) prefetch(sum.carry + (token * sum.carry_stride), LAYER_HIDDEN);
}
#endif

/* The warps look at every token, or if there are fewer of those, at every row of the tile. Then
 * the first of a token's rows stands for it. */
__host__ DEVICE int64_t candidates_of(const tilemlp_routing &routing) {
  const int64_t tokens = routing.all_rows / LAYER_TOP_K;
  return routing.rows.count < tokens ? routing.rows.count : tokens;
}

constexpr int kCombineWarps = 32; /* at most; they fill a multiprocessor's registers */

template <class Totals>
__global__ void __launch_bounds__(kCombineWarps *kLanes)
    combine_kernel(const tilemlp_combine job, [[maybe_unused]] bool has_company) {
#if __CUDA_ARCH__ >= 900
  if (has_company) cudaTriggerProgrammaticLaunchCompletion();
#endif
  const tilemlp_routing &routing = job.routing;
  const int64_t candidates = candidates_of(routing);
  const bool by_rows = candidates * LAYER_TOP_K < routing.all_rows;
  for_my_rows(candidates, [&](int nth, int lane) {
    const int token = by_rows ? token_of(routing.choices[routing.rows.start + nth]) : nth;
    const Visits visits(job, token, lane);
    if (!visits.touch_tile() || (by_rows && visits.first_row != nth)) return;
    const tilemlp_sum sum = token_sum(&job, visits.opens, visits.closes);
#if __CUDA_ARCH__ >= 900
    if (has_company) prefetch_token(job, visits, sum, token, lane);
#endif
#pragma unroll 1
    for (int col = 0; col < LAYER_HIDDEN; col += Totals::kCols) {
      Totals totals{col + (lane * Totals::kLaneCols)};
      totals.start(sum, token);
      for (uint32_t left = visits.here; left; left &= left - 1) {
        const int k = __ffs(static_cast<int>(left)) - 1;
        const float weight = __shfl_sync(~0U, visits.weight, k);
        totals.add(at(routing.space, __shfl_sync(~0U, visits.row, k), 0), weight);
#if LAYER_BIAS
        if (!job.bias) continue;
        const int64_t expert = __shfl_sync(~0U, visits.expert, k);
        totals.add(static_cast<const Element *>(job.bias) + (expert * LAYER_HIDDEN),
                   weight * job.bias_scale);
#endif
      }
      totals.store(sum, token);
    }
  });
}

/* A combine is bound by memory, and a product by the tensor cores. So if a fused kernel follows,
 * which never needs the sum or the space, the combine takes under a fifth of the multiprocessors.
 * That kernel starts on the others at once, and its remaining clusters join it later. */
inline const char *combine_in_company(const tilemlp_queue *queue, const tilemlp_combine &job) {
  State &state = state_of(queue);
  const int pairs = std::max(1, state.multiprocessors / 11);
  Grid grid{queue, dim3(1, 2 * pairs), dim3(kLanes, kCombineWarps)};
  grid.cluster = dim3(1, 2); /* so that what is left can form clusters */
  state.combine_runs = true;
  return launch(grid, combine_kernel<ChunkTotals>, job, true);
}

inline const char *combine(const tilemlp_queue *queue, const tilemlp_combine *job) {
  bool in_chunks = moves_in_chunks(job->sum.out.data);
#if LAYER_BIAS
  in_chunks = in_chunks && moves_in_chunks(job->bias);
#endif
  const tilemlp_range &rows = job->routing.rows;
  const bool ends_call = job->last && rows.start + rows.count == job->routing.all_rows;
  if (queue->fused && in_chunks && !state_of(queue).shares_card && (job->followed || !ends_call)) {
    return combine_in_company(queue, *job);
  }
  return launch(over_rows(queue, candidates_of(job->routing)),
                in_chunks ? combine_kernel<ChunkTotals> : combine_kernel<ElementTotal>, *job,
                false);
}

} // namespace
