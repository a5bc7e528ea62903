/* An adapter's term in a product: low * factor, as more steps after an item's main loop.
 *
 * A step takes a stage of the same ring, and one slice of the rank. So rank 16 costs a quarter of
 * an ordinary step's arithmetic. */
#pragma once

#include "cuda/sm90/adapters/boxes.cuh"

namespace {

struct ThinTerm {
  CUtensorMap low, factor;
  tilemlp_mask mask;
  int steps; /* none where the product has no such term */

  const char *fill(const tilemlp_queue *queue, const tilemlp_thin_term &term) {
    if (!term.low.data) return nullptr;
    mask = term.mask;
    steps = ceil_div(static_cast<int>(term.low.cols), kRankSlice);
    TRY(map_16_bit(queue, term.low, kBox, &low));
    return map_16_bit(queue, term.factor, kRankSlice, &factor);
  }

  /* The factor's columns from `col` on go to one of kShares equal shares of an item, and zeros from
   * past the rank go to the rest. A wgmma on only some of the accumulators would be shorter, but
   * makes the compiler serialise the main loop. */
  template <int kCols, int kShares = 1>
  DEVICE void produce(Producer &producer, int row, int col, int share = 0) const {
    constexpr int kBoxes = ceil_div(kCols, kBox), kEach = kBoxes / kShares;
    ptx::wait_for_previous_grid(); /* which may still be writing `low` */
#pragma unroll 1
    for (int step = 0; step < steps; step++, producer.ring.count++) {
      const Ring &ring = producer.ring;
      ptx::barrier_wait(ring.empty(), ring.parity() ^ 1);
      if (!ptx::elect()) continue;
      ptx::arrive_expecting(ring.full(), (kLeftBoxes * kBoxBytes) + (kBoxes * kFactorBoxBytes));
#pragma unroll
      for (int i = 0; i < kLeftBoxes; i++) {
        ptx::tma_load(ring.tiles() + (i * kBoxBytes), &low, step * kRankSlice, row + (i * kBox),
                      ring.full());
      }
#pragma unroll
      for (int i = 0; i < kBoxes; i++) {
        ptx::tma_load(factor_box(ring, i), &factor, col + (i % kEach * kBox),
                      (i / kEach == share ? step : steps) * kRankSlice, ring.full());
      }
    }
  }

  template <int kCount> DEVICE void add(Consumer &consumer, float (&sums)[kCount]) const {
    each_step(consumer, [&] { multiply(consumer, 0, sums, true); });
  }

  /* Under dropout the term passes through registers of its own, a box at a time. There are some to
   * spare just now, since the epilogue has finished with the item before. */
  template <int kCount>
  DEVICE void add_masked(Consumer &consumer, const Item &item, float (&sums)[kCount]) const {
    if (!mask.threshold) return add(consumer, sums);
    each_step(consumer, [&] {
      const int row = Corner::of(consumer, item).patch(0).row;
      const uint64_t keys[] = {mask_key(&mask, row), mask_key(&mask, row + kPatchRows)};
      const uint32_t first_pair = ((mask.col + item.col) / 2) + (ptx::lane() % 4);
#pragma unroll
      for (int first = 0; first < kCount; first += kBox / 2) {
        Accumulators<kBox> term;
        multiply(consumer, first / (kBox / 2), term, false);
#pragma unroll
        for (int i = 0; i < kBox / 2 && first + i < kCount; i++) {
          const uint32_t bits = mask_bits(keys[i / 2 % 2], first_pair + first + (i / 4 * 4));
          if (keeps(mask, bits, i % 2)) sums[first + i] += term[i];
        }
      }
    });
  }

private:
  static DEVICE uint32_t factor_box(const Ring &ring, int box) {
    return ring.tiles() + (kLeftBoxes * kBoxBytes) + (box * kFactorBoxBytes);
  }

  template <class Body> DEVICE void each_step(Consumer &consumer, Body body) const {
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
      ptx::barrier_wait(consumer.ring.full(), consumer.ring.parity());
      body();
      consumer.ring.count++;
      consumer.release_previous();
    }
  }

  template <int kCount>
  static DEVICE void multiply(const Consumer &consumer, int first_box, float (&sums)[kCount],
                              bool adds) {
    const uint32_t left = consumer.ring.tiles() + (consumer.warp / 4 * kBoxBytes);
    ptx::wgmma_fence();
    multiply_boxes<kRankSlice / kPartDepth, true, false>(
        sums, left, factor_box(consumer.ring, first_box), adds);
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    pin_all(sums);
  }
};

/* The terms of kCount products that share an item, side by side. Only dA's has a mask. */
template <int kCount, bool kMasked> struct SideBySideTerms {
  ThinTerm terms[kCount];

  const char *fill(const tilemlp_queue *queue, const tilemlp_product *products) {
    for (int i = 0; i < kCount; i++) TRY(terms[i].fill(queue, products[i].thin[0]));
    return nullptr;
  }

  DEVICE void produce(Producer &producer, int row, int col) const {
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      terms[i].template produce<kItemCols, kCount>(producer, row, col, i);
    }
  }

  DEVICE void add(Consumer &consumer, const Item &item, Accumulators<kItemCols> &sums) const {
#pragma unroll
    for (const ThinTerm &term : terms) {
      kMasked ? term.add_masked(consumer, item, sums) : term.add(consumer, sums);
    }
  }
};

/* The terms of Y or dX. A launch has no more than one of the two. */
struct SummedTerms {
  ThinTerm terms[TILEMLP_MAX_TERMS];
  int counts[TILEMLP_MAX_PRODUCTS]; /* for each product of the launch */

  const char *fill(const tilemlp_queue *queue, int index, const tilemlp_product &from) {
    for (const tilemlp_thin_term &term : from.thin) {
      if (term.low.data) TRY(terms[counts[index]++].fill(queue, term));
    }
    return nullptr;
  }

  /* Other kinds of product than theirs get no code for it. */
  template <class Kind, class Body> DEVICE void each_term(const Item &item, Body body) const {
    if constexpr (Kind::kLeftKMajor && Kind::kCols == LAYER_KERNEL_WIDTH) {
#pragma unroll 1
      for (int i = 0; i < counts[item.product]; i++) body(terms[i]);
    }
  }

  template <class Kind> DEVICE void produce(Producer &producer, const Item &item) const {
    each_term<Kind>(item, [&](const ThinTerm &term) {
      term.produce<Kind::kCols>(producer, item.row, item.col);
    });
  }

  template <class Kind>
  DEVICE void add(Consumer &consumer, const Item &item, Accumulators<Kind::kCols> &sums) const {
    each_term<Kind>(item, [&](const ThinTerm &term) { term.add_masked(consumer, item, sums); });
  }
};

} // namespace
