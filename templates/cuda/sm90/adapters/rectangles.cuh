/* The work of the kernel in sweep.cuh, and where its results go.
 *
 * Thin products are bound by memory, so a sweep reads a wide operand once for up to two of them: a
 * `low`, which sums along the rows, and a factor's gradient, which sums down the columns. The
 * operand is cut into rectangles of squares. Those that share a sum each write a part of it. */
#pragma once

#include "cuda/common/sums.cuh"
#include "cuda/sm90/adapters/square.cuh"

namespace {

/* A gradient's sums stay in registers from one row of squares to the next, for so many columns.
 * Widening FP8 takes some of the registers. */
constexpr int kMostNarrowAcross = kRankSlice == 32 && LAYER_FP8 ? 5 : 8;
constexpr int kMostAcross = kRankSlice == 64 ? 2 : kMostNarrowAcross;

/* A `low` is summed in runs of at most so many squares, which are then added up from left to right,
 * in registers or as parts. So a token's has the same bits however the operand is cut. */
constexpr int kLongestRun = kRankSlice == 64 ? 16 : kMostAcross;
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

  DEVICE void store_fp32(int part, const Place &mine, ThinSums &sums) const {
    constexpr int kAtOnce = 8; /* loads that are in flight together */
    const Place sizes = turned({static_cast<int>(sum.out.rows), static_cast<int>(sum.out.cols)});
    const Place strides = turned({static_cast<int>(sum.out.stride), 1});
    float *corner = at<float>(sum.out, turned(mine).row, turned(mine).col) + (part * part_floats);
    const auto exists = [&](int i) {
      return offset(i).inside(sizes.row - mine.row, sizes.col - mine.col);
    };
    const auto there = [&](int i) {
      return corner + ((offset(i).row * strides.row) + (offset(i).col * strides.col));
    };
#pragma unroll
    for (int first = 0; first < kRankSlice / 2; first += kAtOnce) {
      if (sum.add) {
#pragma unroll
        for (int i = first; i < first + kAtOnce; i++) sums[i] += exists(i) ? *there(i) : 0.0F;
      }
#pragma unroll
      for (int i = first; i < first + kAtOnce; i++) {
        if (exists(i)) *there(i) = sums[i];
      }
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

} // namespace
