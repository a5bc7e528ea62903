/* The main loop that all fused kernels share.
 *
 * An item is the 128 rows by up to 256 columns of a result that a block computes at a time. Its sum
 * is taken in steps, each 128 bytes deep, and a stage is the shared memory for one step's operands.
 * One producer warp fills a ring of stages by TMA; two consumer warpgroups take 64 rows each and
 * multiply. Two blocks form a cluster, and each loads half of their common operand for both. */
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/sm90/wgmma.cuh"

#if LAYER_EXPERTS
#include "cuda/sm90/experts/ptx.cuh"
#endif

namespace {

constexpr int kClusterSize = 2;
constexpr int kItemRows = 128, kItemCols = 256;
constexpr int kConsumerWarps = 8, kWarpRows = kItemRows / kConsumerWarps;

constexpr int kStepDepth = Format::kStepDepth, kStepParts = 4;
constexpr int kLeftBoxes = kItemRows / kBox;
constexpr int kStages = 4, kStageBytes = (kLeftBoxes + (kItemCols / kBox)) * kBoxBytes;

/* Offsets in shared memory. */
constexpr int kWarpScratchBytes = 4096;
constexpr int kScratchOffset = kStages * kStageBytes;
constexpr int kColValuesOffset = kScratchOffset + (kConsumerWarps * kWarpScratchBytes);
constexpr int kColValuesBytes = kItemCols * Format::kBytesPerCol; /* for each of two items */
constexpr int kRowValuesOffset = kColValuesOffset + (2 * kColValuesBytes);
constexpr int kMailOffset = kRowValuesOffset + (kItemRows * Format::kBytesPerRow);
#if LAYER_EXPERTS
constexpr int kMailBarrierOffset = kMailOffset + 40;
#else
constexpr int kMailBarrierOffset = kMailOffset + 16;
#endif
constexpr int kFullOffset = kMailBarrierOffset + 8;
constexpr int kEmptyOffset = kFullOffset + (8 * kStages);
constexpr int kSharedBytes = kEmptyOffset + (8 * kStages);

DEVICE uint32_t shared_base() {
  extern __shared__ __align__(1024) unsigned char shared[];
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
}

/* ---- Host ---- */

inline const char *map_operand(const tilemlp_queue *queue, const tilemlp_matrix &m,
                               CUtensorMap *map) {
  const TensorLayout layout = m.transposed ? Format::layout(m.rows, m.cols, m.stride)
                                           : Format::layout(m.cols, m.rows, m.stride);
  const cuuint32_t dense[] = {1, 1};
  const CUresult result = state_of(queue).encode_tensor_map(
      map, layout.type, 2, m.data, layout.extents, &layout.stride_bytes, layout.box, dense,
      CU_TENSOR_MAP_INTERLEAVE_NONE, layout.swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? nullptr : "the driver refused a tensor map";
}

/* A loop that is longer than the ring keeps a cluster's warps within one item of each other, which
 * the mailbox and column values rely on. TMA reads zeros past an operand's end. */
__host__ DEVICE constexpr int padded_steps(int steps) {
  return steps > kStages ? steps : kStages + 1;
}

constexpr int kHiddenSteps = padded_steps(ceil_div(LAYER_HIDDEN, kStepDepth));

/* ---- The ring ---- */

/* Counts steps; the stage and its barriers' parity follow from the count. */
struct Ring {
  uint32_t count = 0;

  DEVICE uint32_t stage() const { return count % kStages; }
  DEVICE uint32_t parity() const { return count / kStages % 2; }
  DEVICE uint32_t tiles() const { return shared_base() + (stage() * kStageBytes); }
  DEVICE uint32_t full() const { return shared_base() + kFullOffset + (8 * stage()); }
  DEVICE uint32_t empty() const { return shared_base() + kEmptyOffset + (8 * stage()); }

  /* Either producer may write to a stage, so it is free once every warp of both blocks says so. */
#if LAYER_EXPERTS
  static DEVICE void init(uint32_t gathering_threads) {
    for (Ring ring; ring.count < kStages; ring.count++) {
      ptx::barrier_init(ring.full(), 1 + gathering_threads);
#else
  static DEVICE void init() {
    for (Ring ring; ring.count < kStages; ring.count++) {
      ptx::barrier_init(ring.full(), 1);
#endif
      ptx::barrier_init(ring.empty(), kClusterSize * kConsumerWarps);
    }
  }
};

/* ---- Producer ---- */

/* Consecutive boxes of an operand, across the direction that is summed over. */
struct Panel {
  const CUtensorMap *map;
  int start, boxes;
  bool k_major; /* the summed direction is the contiguous one */
  bool common;  /* both blocks of the cluster need it */
#if LAYER_EXPERTS
  int layer = 0;      /* of the map, which is a stack of matrices */
  int first_term = 0; /* of step 0 */
#endif
};

struct Producer {
  Ring ring;
#if LAYER_EXPERTS
  bool left_is_gathered; /* by other warps, so that the panels here are only the right ones */
#else
  uint32_t draws_at = 0; /* the count at which it asks for the next item */
#endif
#if LAYER_FP8
  uint32_t tables = 0; /* of scales, fetched so far */
#endif

  /* Fills a stage: the left panel, then the right ones side by side. */
  template <class... Panels> DEVICE void load_step(int step, const Panels &...panels) {
    ptx::barrier_wait(ring.empty(), ring.parity() ^ 1);
    if (ptx::elect()) {
      ptx::arrive_expecting(ring.full(), (panels.boxes + ...) * kBoxBytes);
      uint32_t to = ring.tiles();
#if LAYER_EXPERTS
      if (left_is_gathered) to += kLeftBoxes * kBoxBytes;
#endif
      ((load_panel(to, panels, step * kStepDepth), to += panels.boxes * kBoxBytes), ...);
    }
    ring.count++;
#if !LAYER_EXPERTS
    if (ring.count == draws_at) ptx::wake_other_warp();
#endif
  }

  DEVICE void load_panel(uint32_t to, const Panel &panel, int k) const {
    const int first = panel.common ? static_cast<int>(ptx::cluster_rank()) : 0;
#pragma unroll
    for (int nth = 0; nth < kItemCols / kBox; nth++) {
      const int i = panel.common ? first + (nth * kClusterSize) : nth;
      if (nth * (panel.common ? kClusterSize : 1) >= panel.boxes) break;
      if (panel.boxes % kClusterSize != 0 && i >= panel.boxes) break;
      const int across = panel.start + (i * kBox);
#if LAYER_EXPERTS
      const int term = panel.first_term + k;
      ptx::tma_load_layer(
          to + (i * kBoxBytes), panel.map, Format::inner(panel.k_major, term, across),
          Format::outer(panel.k_major, term, across), panel.layer, ring.full(), panel.common);
#else
      const int inner = Format::inner(panel.k_major, k, across);
      const int outer = Format::outer(panel.k_major, k, across);
      if (panel.common) {
        ptx::tma_multicast(to + (i * kBoxBytes), panel.map, inner, outer, ring.full());
      } else {
        ptx::tma_load(to + (i * kBoxBytes), panel.map, inner, outer, ring.full());
      }
#endif
    }
  }
};

/* ---- Consumer ---- */

/* Moves a value that the whole warp has to a uniform register. */
DEVICE int uniform(uint32_t value) { return static_cast<int>(__reduce_or_sync(~0U, value)); }

/* wgmma's name for one part of a step of some boxes. Groups of eight box rows are always 1024 bytes
 * apart. */
template <bool kKMajor> DEVICE uint64_t describe(uint32_t boxes, int part) {
  constexpr uint32_t kHigh = Format::kSwizzle | (1024 >> 4);
  constexpr uint32_t kApart = Format::leading_bytes(kKMajor);
  constexpr uint32_t kPartBytes = Format::part_bytes(kKMajor);
  const uint32_t low =
      ((boxes & 0x3ffff) >> 4) + ((kApart >> 4) << 16) + (part * (kPartBytes >> 4));
  return (uint64_t{kHigh} << 32) | low;
}

/* One thread's share of 64 x kCols sums. Of each 8 columns it has two neighbours in one row, then
 * the same two in the row 8 further down. */
template <int kCols> using Accumulators = float[kCols / 2];

struct Consumer {
  Ring ring;
  int warp;

  DEVICE uint32_t scratch() const {
    return shared_base() + kScratchOffset + (warp * kWarpScratchBytes);
  }

  /* Lane r tells block r. */
  DEVICE void release_previous() const {
    const Ring previous{ring.count - 1};
    const uint32_t lane = threadIdx.x % 32;
    ptx::remote_arrive_if(lane < kClusterSize,
                          ptx::in_block(previous.empty(), lane % kClusterSize));
  }

  /* Returns with this step's wgmmas in flight. Issuing one waits for those before it, so the stage
   * before is released after the first of them: after the last, its refill would start late. */
  template <bool kLeftKMajor, bool kRightKMajor, int kCount>
  DEVICE void multiply_step(float (&sums)[kCount], bool first) {
    const uint32_t left = ring.tiles() + (warp / 4 * kBoxBytes);
    const uint32_t right = ring.tiles() + (kLeftBoxes * kBoxBytes);
    ptx::barrier_wait(ring.full(), ring.parity());
    ptx::wgmma_fence();
#pragma unroll
    for (int part = 0; part < kStepParts; part++) {
      ptx::wgmma<kLeftKMajor, kRightKMajor>(sums, describe<kLeftKMajor>(left, part),
                                            describe<kRightKMajor>(right, part),
                                            part > 0 || !first);
      if (part == 0 && !first) {
        ptx::wgmma_commit();
        ptx::wgmma_wait<1>();
        release_previous();
        ptx::wgmma_fence();
      }
    }
    ptx::wgmma_commit();
    ring.count++;
  }

  /* sums = the next `steps` stages, multiplied. The tensor cores work on their own, so between
   * steps the threads run the epilogue of the item before, a slice at a time. That hides its
   * arithmetic, and spreads its memory traffic over the loop. A warpgroup can queue only one
   * step ahead, so the two take turns: while one is in a slice, the other has the tensor cores. */
  template <bool kLeftKMajor, bool kRightKMajor, int kCount, class Epilogue>
  DEVICE void multiply(float (&sums)[kCount], int steps, Epilogue &epilogue) {
    multiply_step<kLeftKMajor, kRightKMajor>(sums, true);
    int step = 1;
    const auto run_until = [&](int end) {
#pragma unroll 1
      for (; step < end; step++) multiply_step<kLeftKMajor, kRightKMajor>(sums, false);
    };
#pragma unroll(Epilogue::kUnroll)
    for (int slice = 0; slice < Epilogue::kSlices; slice++) {
      const unsigned turn = (2 * slice) + 1 + (warp / 4);
      epilogue.prepare_slice(slice);
      run_until(static_cast<int>(ceil_div(turn * steps, 2U * Epilogue::kSlices)));
      epilogue.run_slice(*this, slice);
    }
    run_until(steps);
    ptx::wgmma_wait<0>();
    release_previous();
#pragma unroll
    for (float &sum : sums) ptx::pin(sum);
  }

  /* The last item's epilogue has no loop to hide in. It runs once, from a cold instruction cache,
   * so it is kept short. */
  template <class Epilogue> DEVICE void drain(Epilogue &epilogue) const {
#pragma unroll 2
    for (int slice = 0; slice < Epilogue::kSlices; slice++) {
      epilogue.prepare_slice(slice);
      epilogue.run_slice(*this, slice);
    }
  }
};

} // namespace
