/* Casts X, dY and the weights to FP8, and sums a copy's rows for a bias's gradient.
 *
 * A row's scale depends on all of the row, so one team of threads owns it and reads it twice, the
 * second time from cache. */
#pragma once

#include "cuda/common/sums.cuh"
#include "cuda/sm90/fp8/scales.cuh"

namespace {

constexpr int kCastThreads = 512, kCastWarps = kCastThreads / 32, kCastCluster = 8;

/* How a team shares out some rows of a copy. A thread takes one span of 16 columns at a time.
 *
 * Where the source lies as the copy does, a block takes one slab. Where it is transposed, a team
 * needs 64 rows to read whole cache lines, so it is a cluster of blocks to keep the card full. */
template <bool kTransposed, int kBlocks> struct Team {
  static constexpr int kRows = kTransposed ? 64 : kSlab;
  static constexpr int kRowsEach = kTransposed ? 2 : 1;
  static constexpr int kLanesEach = 32 * kRowsEach / kRows; /* neighbours that share their rows */

  using PerRow = float[kRowsEach];

  static DEVICE int warps() { return static_cast<int>(blockDim.x / 32); }
  static DEVICE int spans_at_once() { return kBlocks * warps() * kLanesEach; }

  static DEVICE int own_row() {
    return static_cast<int>(threadIdx.x % 32 / kLanesEach * kRowsEach);
  }

  /* Calls `body` with this thread's first row, for each share of `rows` that falls to its team. */
  template <class Body> static DEVICE void for_my_rows(int64_t rows, Body body) {
    const int padded = ceil_div(static_cast<int>(rows), kAlignment) * kAlignment;
    const auto stride = static_cast<int>(gridDim.x / kBlocks * kRows);
#pragma unroll 1
    for (auto top = static_cast<int>(blockIdx.x / kBlocks * kRows); top < padded; top += stride) {
      body(top + own_row());
    }
  }

  static DEVICE int first_span() {
    const unsigned warp = (blockIdx.x % kBlocks * warps()) + (threadIdx.x / 32);
    return static_cast<int>((warp * kLanesEach) + (threadIdx.x % kLanesEach));
  }

  /* Gives every thread its rows' totals, combined in a fixed order. */
  template <class Combine> static DEVICE void total(PerRow &mine, Combine combine) {
    __shared__ float by_warp[kCastWarps][kRows];
    __shared__ float by_block[kRows];
#pragma unroll
    for (int i = 0; i < kRowsEach; i++) {
      for (int distance = 1; distance < kLanesEach; distance *= 2) {
        mine[i] = combine(mine[i], __shfl_xor_sync(~0U, mine[i], distance));
      }
      if (threadIdx.x % kLanesEach == 0) by_warp[threadIdx.x / 32][own_row() + i] = mine[i];
    }
    __syncthreads();
    if (threadIdx.x < kRows) {
      float all = 0;
      for (int warp = 0; warp < warps(); warp++) all = combine(all, by_warp[warp][threadIdx.x]);
      by_block[threadIdx.x] = all;
    }
    if constexpr (kBlocks > 1) {
      ptx::ordering_cluster_sync();
      float all = 0;
      for (int block = 0; threadIdx.x < kRows && block < kBlocks; block++) {
        all = combine(all, ptx::load_from_block(&by_block[threadIdx.x], block));
      }
      ptx::ordering_cluster_sync();
      if (threadIdx.x < kRows) by_block[threadIdx.x] = all;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kRowsEach; i++) mine[i] = by_block[own_row() + i];
  }

  static Grid over(const tilemlp_queue *queue, const tilemlp_matrix &m, bool starts_early) {
    const int64_t teams =
        ceil_div<int64_t>(ceil_div<int64_t>(m.rows, kAlignment) * kAlignment, kRows);
    const int64_t blocks = blocks_allowed(queue, teams * kBlocks) / kBlocks * kBlocks;

    /* Short rows get few warps, with two spans for each thread. Then more blocks are at work. */
    const int64_t wanted =
        kTransposed ? kCastWarps : ceil_div<int64_t>(m.cols, 2 * kLanesEach * kAlignment);
    return {queue, dim3(blocks), dim3(32 * std::clamp<int64_t>(wanted, 1, kCastWarps)),
            starts_early, kBlocks};
  }
};

/* One span of a thread's rows, and of the depth scale. Only tokens can end within a span or a slab.
 */
template <bool kTransposed> struct Span {
  uint32_t pairs[Team<kTransposed, 1>::kRowsEach * kAlignment / 2];
  float depth_scales[kAlignment];

  DEVICE Span(const tilemlp_matrix &from, const float *depth_scale, int row, int col) {
#pragma unroll
    for (int i = 0; i < kAlignment; i += 4) {
      const float4 four = depth_scale
                              ? __ldg(reinterpret_cast<const float4 *>(depth_scale + col + i))
                              : make_float4(1.0F, 1.0F, 1.0F, 1.0F);
      memcpy(depth_scales + i, &four, sizeof four);
    }
    if constexpr (kTransposed) {
      const auto *first = reinterpret_cast<const uint32_t *>(at(from, col, row));
      const int left = static_cast<int>(from.cols) - col;
#pragma unroll
      for (int i = 0; i < kAlignment; i++) {
        pairs[i] = i < left ? __ldg(first) : 0;
        first += from.stride / 2;
      }
    } else {
      const auto *first = reinterpret_cast<const uint4 *>(at(from, row, col));
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const uint4 four = row < from.rows ? __ldg(first + half) : uint4{};
        memcpy(pairs + (4 * half), &four, sizeof four);
      }
    }
  }

  DEVICE float of(int row, int i) const {
    return depth_scales[i] *
           (kTransposed ? unpack_pair(pairs[i], row) : unpack_pair(pairs[i / 2], i % 2));
  }

  DEVICE uint4 encode(int row, float cast, float &squares) const {
    const auto value = [&](int i) {
      const float scaled = of(row, i) * cast;
      squares += scaled * scaled;
      return scaled;
    };
    Chunk codes;
#pragma unroll
    for (int i = 0; i < kAlignment / 2; i += 2) {
      const float four[] = {value(i), value(i + 8), value(i + 1), value(i + 9)};
      codes.words[i / 2] = ptx::to_e4m3(four[0], four[1], four[2], four[3]);
    }
    return bit_cast<uint4>(codes);
  }
};

template <bool kTransposed, class Own> DEVICE void cast_rows(const tilemlp_cast &cast, int row) {
  const bool exists = !kTransposed || row < cast.from[0].rows;
  const int spans = exists ? static_cast<int>(ceil_div<int64_t>(cast.from[0].cols, kAlignment)) : 0;

  typename Own::PerRow largest = {};
  int span = 0;
  for (int term = 0; term < cast.terms; term++) {
#pragma unroll(kTransposed ? 1 : 4)
    for (span = Own::first_span(); span < spans; span += Own::spans_at_once()) {
      const Span<kTransposed> in(cast.from[term], cast.depth_scales[term], row, span * kAlignment);
#pragma unroll
      for (int i = 0; i < Own::kRowsEach * kAlignment; i++) {
        largest[i / kAlignment] =
            tm_max(largest[i / kAlignment], fabsf(in.of(i / kAlignment, i % kAlignment)));
      }
    }
  }
  Own::total(largest, [](float a, float b) { return tm_max(a, b); });

  typename Own::PerRow casts;
  typename Own::PerRow squares = {};
#pragma unroll
  for (int r = 0; r < Own::kRowsEach; r++) casts[r] = cast_for(scale_for(largest[r]));

  /* Backwards, since what was read last is likeliest to be cached. */
  const int last_span = span - Own::spans_at_once();
  for (int term = cast.terms; term-- > 0;) {
#pragma unroll 1
    for (span = last_span; span >= 0; span -= Own::spans_at_once()) {
      const Span<kTransposed> in(cast.from[term], cast.depth_scales[term], row, span * kAlignment);
#pragma unroll
      for (int r = 0; r < Own::kRowsEach; r++) {
        *codes_at(cast.to[term], row + r, span * kAlignment) = in.encode(r, casts[r], squares[r]);
      }
    }
  }
  if (cast.norms) Own::total(squares, [](float a, float b) { return a + b; });
  if (!exists || Own::first_span() > 0) return;
#pragma unroll
  for (int r = 0; r < Own::kRowsEach; r++) {
    cast.scales[row + r] = scale_for(largest[r]);
    if (cast.norms) cast.norms[row + r] = scale_for(largest[r]) * root(squares[r]);
  }
}

template <bool kTransposed, int kBlocks>
__global__ void __launch_bounds__(kCastThreads, 2)
    cast_kernel(const __grid_constant__ tilemlp_cast cast) {
  using Own = Team<kTransposed, kBlocks>;
  if constexpr (kHasWgmma) {
    ptx::admit_next_grid();
    Own::for_my_rows(cast.from[0].rows, [&](int row) { cast_rows<kTransposed, Own>(cast, row); });

    /* Whoever waits for this kernel then waits for those before it too. */
    if (blockIdx.x == 0) ptx::wait_for_previous_grid();
  }
}

/* No cast reads what another writes, so those in a row overlap. */
template <bool kTransposed, int kBlocks>
const char *launch_cast(const tilemlp_queue *queue, const tilemlp_cast &cast) {
  State &state = state_of(queue);
  const Grid grid = Team<kTransposed, kBlocks>::over(queue, cast.from[0], state.admits_cast);
  TRY(launch(grid, cast_kernel<kTransposed, kBlocks>, cast));
  state.admits_cast = true;
  return nullptr;
}

/* The terms of a cast have one shape and lie the same way. */
inline const char *cast_to_fp8(const tilemlp_queue *queue, const tilemlp_cast *cast) {
  /* The next fused kernel multiplies what this one writes, so it must not start early. */
  state_of(queue).fused_launches = 0;
  if (!cast->from[0].transposed) return launch_cast<false, 1>(queue, *cast);
  if (state_of(queue).multiprocessors < kCastCluster) return launch_cast<true, 1>(queue, *cast);
  return launch_cast<true, kCastCluster>(queue, *cast);
}

#if LAYER_BIAS
DEVICE void sum_some_rows(const tilemlp_row_sum &job, int row) {
  const tilemlp_matrix &in = job.in;
  const float *depth_scale = job.depth_scales;
  using Own = Team<false, 1>;
  Own::PerRow total = {};
#pragma unroll 2
  for (int col = Own::first_span() * kAlignment; col < in.cols;
       col += Own::spans_at_once() * kAlignment) {
    const auto codes = bit_cast<Chunk>(*codes_at(in, row, col));
#pragma unroll
    for (int i = 0; i < kAlignment / 2; i++) {
      const float2 two = ptx::from_e4m3(codes.words[i / 2] >> (i % 2 * 16));
      total[0] += (two.x * depth_scale[col + i]) + (two.y * depth_scale[col + i + 8]);
    }
  }
  Own::total(total, [](float a, float b) { return a + b; });
  if (Own::first_span() > 0) return;
  total[0] *= job.scale * job.scales[row];
  add_to_sum(job.sum, 0, row, total);
}

__global__ void __launch_bounds__(kCastThreads)
    sum_rows_kernel(const __grid_constant__ tilemlp_row_sum job) {
  if constexpr (kHasWgmma) {
    Team<false, 1>::for_my_rows(job.in.rows, [&](int row) { sum_some_rows(job, row); });
  }
}

inline const char *sum_rows(const tilemlp_queue *queue, const tilemlp_row_sum *job) {
  return launch(Team<false, 1>::over(queue, job->in, false), sum_rows_kernel, *job);
}
#endif

inline const char *load_cast_kernels() {
#if LAYER_BIAS
  TRY(load(sum_rows_kernel));
#endif
  TRY(load(cast_kernel<false, 1>));
  TRY(load(cast_kernel<true, 1>));
  return load(cast_kernel<true, kCastCluster>);
}

} // namespace
