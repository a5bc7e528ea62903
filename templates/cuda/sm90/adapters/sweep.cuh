/* The kernel of thin products. They are bound by memory, so a sweep reads a wide operand once for
 * up to two of them: a `low`, which sums along the rows, and a factor's gradient, which sums down
 * the columns.
 *
 * A block goes through a rectangle of squares, row by row. One warpgroup has the upper half of a
 * square for the `low` and the left half for the gradient, and the other has the rest. Rectangles
 * that share a sum each write a part of their own, and thin.cuh adds those up in a fixed order. */
#pragma once

#include "cuda/common/sums.cuh"
#include "cuda/sm90/adapters/square.cuh"

namespace {

/* A gradient's sums stay in registers from one row of squares to the next, for so many columns. */
constexpr int kMostAcross = kRankSlice < 64 ? 8 : 2;

/* A `low` is summed in runs of at most so many squares, which are then added up from left to right,
 * in registers or as parts. So a token's has the same bits however the operand is cut. */
constexpr int kLongestRun = kRankSlice < 64 ? 8 : 16;
constexpr bool kCanPair = kLongestRun <= kMostAcross;

using ThinSums = Accumulators<kRankSlice>;

/* Where one of a sweep's two products goes. It has no data if it is not wanted. */
struct ThinOutput {
  tilemlp_sum sum;
  int64_t part_floats; /* from one part to the next, if `sum` is the first of several */
  float scale;
  bool rank_by_rows;

  /* A warpgroup's sums, for the tokens or columns from `first` on. */
  DEVICE void store(int part, int first, int first_rank, ThinSums &sums) const {
    const Place mine{first +
                         static_cast<int>((threadIdx.x / 32 * kWarpRows) + (threadIdx.x % 32 / 4)),
                     first_rank + static_cast<int>(threadIdx.x % 4 * 2)};
#pragma unroll
    for (float &value : sums) value = __fmul_rn(value, scale);
    sum.fp32 ? store_fp32(part, mine, sums) : store_16_bit(mine, sums);
  }

private:
  /* How far a thread's sum number `i` is from its first, in tokens or columns and in the rank. */
  static DEVICE constexpr Place offset(int i) {
    return {i / 2 % 2 * kPatchRows, (i / 4 * 8) + (i % 2)};
  }

  DEVICE Place turned(const Place &place) const {
    return rank_by_rows ? Place{place.col, place.row} : place;
  }

  /* All loads come before any store, so that they are in flight together. */
  DEVICE void store_fp32(int part, const Place &mine, ThinSums &sums) const {
    const Place sizes = turned({static_cast<int>(sum.out.rows), static_cast<int>(sum.out.cols)});
    const Place strides = turned({static_cast<int>(sum.out.stride), 1});
    float *corner = at<float>(sum.out, turned(mine).row, turned(mine).col) + (part * part_floats);
    const auto exists = [&](int i) {
      return offset(i).inside(sizes.row - mine.row, sizes.col - mine.col);
    };
    const auto there = [&](int i) {
      return corner + ((offset(i).row * strides.row) + (offset(i).col * strides.col));
    };
    if (sum.add) {
#pragma unroll
      for (int i = 0; i < kRankSlice / 2; i++) sums[i] += exists(i) ? *there(i) : 0.0F;
    }
#pragma unroll
    for (int i = 0; i < kRankSlice / 2; i++) {
      if (exists(i)) *there(i) = sums[i];
    }
  }

  DEVICE void store_16_bit(const Place &mine, ThinSums &sums) const {
#pragma unroll 1
    for (int i = 0; i < kRankSlice / 2; i++) {
      float value[] = {sums[0]};
#pragma unroll
      for (int next = 1; next < kRankSlice / 2; next++) sums[next - 1] = sums[next];
      const Place here = turned({mine.row + offset(i).row, mine.col + offset(i).col});
      if (here.inside(sum.out.rows, sum.out.cols)) add_to_sum(sum, here.row, here.col, value);
    }
  }
};

/* A wide operand, cut into rectangles. All is counted in squares. */
struct Cut {
  int down, across, height, width, run;
  int slices; /* of the rank. Each has rectangles of its own, which meet in L2. */

  __host__ DEVICE int bands() const { return ceil_div(down, height); }
  __host__ DEVICE int strips() const { return ceil_div(across, width); }
  __host__ DEVICE int64_t rectangles() const { return int64_t{bands()} * strips() * slices; }
};

struct Sweep {
  CUtensorMap wide, factor, thin; /* `low` is wide * factor^T, and the gradient wide^T * thin */
  ThinOutput low, grad;
  tilemlp_mask mask;
  Cut cut;
#if LAYER_FP8
  CodeScales scales;
#endif
};

/* What one block sweeps. Its edges are counted in elements. */
struct Rectangle {
  int band, strip, first_rank;
  int top, bottom, left, right;

  DEVICE Rectangle(const Cut &cut, int index)
      : band(index / cut.slices / cut.strips()), strip(index / cut.slices % cut.strips()),
        first_rank(index % cut.slices * kRankSlice), top(band * cut.height * kSquare),
        bottom(min((band + 1) * cut.height, cut.down) * kSquare), left(strip * cut.width * kSquare),
        right(min((strip + 1) * cut.width, cut.across) * kSquare) {}
};

struct Sweeps {
  Sweep list[TILEMLP_MAX_BATCH];
  int count;
  bool independent; /* of the kernel before, so that they may fill its last wave */

  template <class Body> DEVICE void for_my_rectangles(Body body) const {
    auto index = static_cast<int>(blockIdx.x);
#pragma unroll 1
    for (int nth = 0; nth < count; nth++) {
      const auto rectangles = static_cast<int>(list[nth].cut.rectangles());
#pragma unroll 1
      for (; index < rectangles; index += static_cast<int>(gridDim.x)) {
        body(list[nth], Rectangle(list[nth].cut, index));
      }
      index -= rectangles;
    }
  }
};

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
#else

  DEVICE Editor(const Sweep &sweep, int row) : dropper(sweep.mask, row) {}
#endif

  DEVICE void edit(const SweepRing &ring, int col) {
#if LAYER_FP8
    const bool widens = widener.scales.tokens;
    if (widens) widener.fetch_scales(col);
    if (!widens && !dropper.mask.threshold) return;
    ptx::barrier_wait(ring.full(), ring.parity());
    if (widens) widener.widen(ring.square());
    if (dropper.mask.threshold) dropper.drop(ring.square(), col);
#else
    if (!dropper.mask.threshold) return;
    ptx::barrier_wait(ring.full(), ring.parity());
    dropper.drop(ring.square(), col);
#endif
    ptx::publish_to_wgmma();
  }
};

/* A square is edited while the tensor cores are at work on the one before. */
template <bool kLow, bool kGrad>
DEVICE void consume_rectangle(SweepRing &ring, const Sweep &sweep, const Rectangle &mine) {
  constexpr int kParts = kBox / kPartDepth;
  const int half = uniform(threadIdx.x / 128);
  ColumnTotals columns;
#pragma unroll 1
  for (int row = mine.top; row < mine.bottom; row += kSquare) {
    Editor editor(sweep, row);
    editor.edit(ring, mine.left);
    ThinSums low = {};
    ThinSums run;
    int in_run = 0;
#pragma unroll 1
    for (int col = mine.left; col < mine.right; col += kSquare) {
      const SweepRing stage{ring.count++};
      ThinSums grad;
      ptx::barrier_wait(stage.full(), stage.parity());
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2; i++) {
        if constexpr (kLow) {
          multiply_boxes<kParts, true, true>(run, box_of(stage.square(), half, i), stage.factor(i),
                                             i > 0 || in_run > 0);
        }
        if constexpr (kGrad) {
          multiply_boxes<kParts, false, false>(grad, box_of(stage.square(), i, half), stage.thin(i),
                                               i > 0);
        }
      }
      ptx::wgmma_commit();
      if (col + kSquare < mine.right) editor.edit(ring, col + kSquare);
      ptx::wgmma_wait<0>();
      ptx::remote_arrive_if(threadIdx.x % 32 == 0, stage.empty());
      if constexpr (kGrad) {
        pin_all(grad);
        columns.add((col - mine.left) / kSquare, grad);
      }
      if (kLow && (++in_run == sweep.cut.run || col + kSquare == mine.right)) {
        pin_all(run);
#pragma unroll
        for (int i = 0; i < kRankSlice / 2; i++) low[i] += run[i];
        in_run = 0;
      }
    }
    if constexpr (kLow) sweep.low.store(mine.strip, row, mine.first_rank, low);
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
      /* One block always waits, so that no more than two kernels ever overlap. If all did, they
       * would keep the free multiprocessors from the blocks after them. */
      if (blockIdx.x + 1 == gridDim.x) ptx::wait_for_previous_grid();
      ptx::admit_next_grid();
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
