/* The kernel of thin products.
 *
 * A block goes through a rectangle of squares, row by row. One warpgroup has the upper half of a
 * square for the `low` and the left half for the gradient, and the other has the rest. */
#pragma once

#include "cuda/sm90/adapters/rectangles.cuh"

namespace {

/* A stage holds a square, two boxes of `thin` for its tokens, and two of `factor` for its columns.
 */
struct SweepRing {
  static constexpr int kCount = kRankSlice < 64 ? 4 : 3;
  static constexpr int kBytesEach = kSquareBytes + (2 * kBoxBytes) + (2 * kFactorBoxBytes);
  static constexpr int kBytes = kCount * (kBytesEach + 16);

  uint32_t count = 0;

  DEVICE uint32_t parity() const { return count / kCount % 2; }
  DEVICE uint32_t square() const { return shared_base() + (count % kCount * kBytesEach); }
  DEVICE uint32_t thin(int i) const { return square() + kSquareBytes + (i * kBoxBytes); }
  DEVICE uint32_t factor(int i) const { return thin(2) + (i * kFactorBoxBytes); }
  DEVICE uint32_t full() const {
    return shared_base() + (kCount * kBytesEach) + (count % kCount * 16);
  }
  DEVICE uint32_t empty() const { return full() + 8; }
};

/* ---- Producer ---- */

/* Returns how many bytes will arrive. */
DEVICE uint32_t load_square(const SweepRing &ring, const Sweep &sweep, int row, int col) {
#if LAYER_FP8
  if (sweep.scales.tokens) {
    for (int i = 0; i < 2; i++) {
      ptx::tma_load(box_of(ring.square(), i, 0), &sweep.wide, Format::inner(true, col, row),
                    Format::outer(true, col, row + (i * kBox)), ring.full());
    }
    return kSquareBytes / 2;
  }
#endif
  for (int i = 0; i < 4; i++) {
    ptx::tma_load(box_of(ring.square(), i / 2, i % 2), &sweep.wide, col + (i % 2 * kBox),
                  row + (i / 2 * kBox), ring.full());
  }
  return kSquareBytes;
}

DEVICE void load_stage(const SweepRing &ring, const Sweep &sweep, int row, int col, int rank) {
  uint32_t bytes = load_square(ring, sweep, row, col);
  for (int i = 0; i < 2; i++) {
    if (sweep.low.sum.out.data) {
      ptx::tma_load(ring.factor(i), &sweep.factor, col + (i * kBox), rank, ring.full());
      bytes += kFactorBoxBytes;
    }
    if (sweep.grad.sum.out.data) {
      ptx::tma_load(ring.thin(i), &sweep.thin, rank, row + (i * kBox), ring.full());
      bytes += kBoxBytes;
    }
  }
  ptx::arrive_expecting(ring.full(), bytes);
}

DEVICE void produce_rectangle(SweepRing &ring, const Sweep &sweep, const Rectangle &mine) {
#pragma unroll 1
  for (int row = mine.top; row < mine.bottom; row += kSquare) {
#pragma unroll 1
    for (int col = mine.left; col < mine.right; col += kSquare, ring.count++) {
      ptx::barrier_wait(ring.empty(), ring.parity() ^ 1);
      if (ptx::elect()) load_stage(ring, sweep, row, col, mine.first_rank);
    }
  }
}

/* ---- Consumer ---- */

namespace ptx {

/* Predicated by hand, or the compiler would make an index of the condition. */
DEVICE void add_if(bool adds, float &to, float more) {
  asm("{\n"
      ".reg .pred adds;\n"
      "setp.ne.u32 adds, %2, 0;\n"
      "@adds add.f32 %0, %0, %1;\n"
      "}"
      : "+f"(to)
      : "f"(more), "r"(uint32_t{adds}));
}

} // namespace ptx

/* A gradient's sums for each column of squares. Registers cannot be indexed at run time, so these
 * go through all columns, and skip all but one. */
struct ColumnTotals {
  ThinSums totals[kMostAcross] = {};

  DEVICE void add(int column, const ThinSums &more) {
#pragma unroll
    for (int each = 0; each < kMostAcross; each++) {
#pragma unroll
      for (int i = 0; i < kRankSlice / 2; i++)
        ptx::add_if(each == column, totals[each][i], more[i]);
    }
  }

  DEVICE void read(int column, ThinSums &sums) const {
#pragma unroll
    for (int i = 0; i < kRankSlice / 2; i++) {
      sums[i] = 0;
#pragma unroll
      for (int each = 0; each < kMostAcross; each++)
        ptx::add_if(each == column, sums[i], totals[each][i]);
    }
  }
};

/* Turns what TMA brought into what the tensor cores should read, for one row of squares. */
struct Editor {
  Dropper dropper;
#if LAYER_FP8
  Widener widener;

  DEVICE Editor(const Sweep &sweep, int row)
      : dropper(sweep.mask, row), widener(sweep.scales, row) {}

  DEVICE void edit(const SweepRing &ring, int col) {
    const bool widens = widener.scales.tokens;
    if (widens) widener.fetch_scales(col);
    if (!widens && !dropper.mask.threshold) return;
    ptx::barrier_wait(ring.full(), ring.parity());
    if (widens) widener.widen(ring.square());
    if (dropper.mask.threshold) dropper.drop(ring.square(), col);
    ptx::publish_to_wgmma();
  }
#else

  DEVICE Editor(const Sweep &sweep, int row) : dropper(sweep.mask, row) {}

  DEVICE void edit(const SweepRing &ring, int col) const {
    if (!dropper.mask.threshold) return;
    ptx::barrier_wait(ring.full(), ring.parity());
    dropper.drop(ring.square(), col);
    ptx::publish_to_wgmma();
  }
#endif
};

/* Returns with the wgmmas of this warpgroup's halves in flight. */
template <bool kLow, bool kGrad>
DEVICE void multiply_square(const SweepRing &stage, int half, bool adds_to_run, ThinSums &run,
                            ThinSums &grad) {
  constexpr int kParts = kBox / kPartDepth;
  ptx::barrier_wait(stage.full(), stage.parity());
  ptx::wgmma_fence();
#pragma unroll
  for (int i = 0; i < 2; i++) {
    if constexpr (kLow) {
      multiply_boxes<kParts, true, true>(run, box_of(stage.square(), half, i), stage.factor(i),
                                         i > 0 || adds_to_run);
    }
    if constexpr (kGrad) {
      multiply_boxes<kParts, false, false>(grad, box_of(stage.square(), i, half), stage.thin(i),
                                           i > 0);
    }
  }
  ptx::wgmma_commit();
}

/* A square is edited while the tensor cores are at work on the one before. */
template <bool kLow, bool kGrad>
DEVICE void consume_row(SweepRing &ring, const Sweep &sweep, const Rectangle &mine, int row,
                        ColumnTotals &columns) {
  const int half = uniform(threadIdx.x / 128);
  Editor editor(sweep, row);
  editor.edit(ring, mine.left);
  ThinSums low = {};
  ThinSums run;
  int in_run = 0;
#pragma unroll 1
  for (int col = mine.left; col < mine.right; col += kSquare) {
    const SweepRing stage{ring.count++};
    const bool last = col + kSquare == mine.right;
    ThinSums grad;
    multiply_square<kLow, kGrad>(stage, half, in_run > 0, run, grad);
    if (!last) editor.edit(ring, col + kSquare);
    ptx::wgmma_wait<0>();
    ptx::remote_arrive_if(threadIdx.x % 32 == 0, stage.empty());
    if constexpr (kGrad) {
      pin_all(grad);
      columns.add((col - mine.left) / kSquare, grad);
    }
    if (kLow && (++in_run == sweep.cut.run || last)) {
      pin_all(run);
#pragma unroll
      for (int i = 0; i < kRankSlice / 2; i++) low[i] += run[i];
      in_run = 0;
    }
  }
  if constexpr (kLow) sweep.low.store(mine.strip, row, mine.first_rank, low);
}

template <bool kLow, bool kGrad>
DEVICE void consume_rectangle(SweepRing &ring, const Sweep &sweep, const Rectangle &mine) {
  ColumnTotals columns;
#pragma unroll 1
  for (int row = mine.top; row < mine.bottom; row += kSquare) {
    consume_row<kLow, kGrad>(ring, sweep, mine, row, columns);
  }
#pragma unroll 1
  for (int col = mine.left; kGrad && col < mine.right; col += kSquare) {
    ThinSums grad;
    columns.read((col - mine.left) / kSquare, grad);
    sweep.grad.store(mine.band, col, mine.first_rank, grad);
  }
}

DEVICE void run_sweeps(const Sweeps &sweeps) {
  SweepRing ring;
  if (threadIdx.x == 0) {
    for (SweepRing each; each.count < SweepRing::kCount; each.count++) {
      ptx::barrier_init(each.full(), 1);
      ptx::barrier_init(each.empty(), kConsumerWarps);
    }
    ptx::publish_barriers();
  }
  __syncthreads();
  if (!sweeps.independent) ptx::wait_for_previous_grid();

  const int warp = uniform(threadIdx.x / 32);
  if (warp >= kConsumerWarps) {
    ptx::shrink_registers<40>();
    if (warp == kConsumerWarps + 1) {
      /* One block always waits, so that whoever waits for this kernel has waited for all before it.
       * If every block did, they would keep the free multiprocessors from the blocks after them. */
      ptx::admit_next_grid();
      if (blockIdx.x + 1 == gridDim.x) ptx::wait_for_previous_grid();
    }
    if (warp > kConsumerWarps) return;
    sweeps.for_my_rectangles(
        [&](const Sweep &sweep, const Rectangle &mine) { produce_rectangle(ring, sweep, mine); });
  } else {
    ptx::grow_registers<232>();
    sweeps.for_my_rectangles([&](const Sweep &sweep, const Rectangle &mine) {
      if (!sweep.grad.sum.out.data) {
        consume_rectangle<true, false>(ring, sweep, mine);
      } else if (!sweep.low.sum.out.data) {
        consume_rectangle<false, true>(ring, sweep, mine);
      } else if constexpr (kCanPair) {
        consume_rectangle<true, true>(ring, sweep, mine);
      }
    });
  }
}

__global__ void __launch_bounds__(kThreads, 1) sweep_kernel(const __grid_constant__ Sweeps sweeps) {
  if constexpr (kHasWgmma) run_sweeps(sweeps);
}

} // namespace
