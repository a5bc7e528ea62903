/* Adapters' terms in a product: low * factor, as more steps after an item's main loop.
 *
 * A step takes a stage of the same ring, and one slice of one term's rank. So rank 16 costs a
 * quarter of an ordinary step's arithmetic. */
#pragma once

#include "cuda/sm90/adapters/boxes.cuh"

namespace {

struct ThinTerms {
  struct Term {
    CUtensorMap low, factor;
    tilemlp_mask mask;
  };

  Term terms[2];
  int first_steps, steps; /* of the first term, and of both */

  /* A term without data has no steps. */
  const char *fill(const tilemlp_queue *queue, int index, const tilemlp_thin_term &from) {
    if (!from.low.data) return nullptr;
    steps += ceil_div(static_cast<int>(from.low.cols), kRankSlice);
    if (index == 0) first_steps = steps;
    terms[index].mask = from.mask;
    TRY(map_16_bit(queue, from.low, kBox, &terms[index].low));
    return map_16_bit(queue, from.factor, kRankSlice, &terms[index].factor);
  }

  /* With two shares, each term is for its own half of the item's columns, and zeros from past the
   * rank go to the other half. A wgmma on only some of the accumulators would be shorter, but makes
   * the compiler serialise the main loop. */
  template <int kCols, int kShares>
  DEVICE void produce(Producer &producer, int row, int col) const {
    constexpr int kBoxes = ceil_div(kCols, kBox), kEach = kBoxes / kShares;
    constexpr int kPastTheRank = ceil_div(LAYER_MAX_RANK, kRankSlice) * kRankSlice;
    ptx::wait_for_previous_grid(); /* which may still be writing `low` */
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
      const Ring ring{producer.ring.count++};
      const int index = step >= first_steps;
      const int rank = (index ? step - first_steps : step) * kRankSlice;
      ptx::barrier_wait(ring.empty(), ring.parity() ^ 1);
      if (ptx::elect()) {
        ptx::arrive_expecting(ring.full(), (kLeftBoxes * kBoxBytes) + (kBoxes * kFactorBoxBytes));
#pragma unroll
        for (int i = 0; i < kLeftBoxes; i++) {
          ptx::tma_load(ring.tiles() + (i * kBoxBytes), &terms[index].low, rank, row + (i * kBox),
                        ring.full());
        }
#pragma unroll
        for (int i = 0; i < kBoxes; i++) {
          const bool own = kShares == 1 || i / kEach == index;
          ptx::tma_load(factor_box(ring, i), &terms[index].factor, col + (i % kEach * kBox),
                        own ? rank : kPastTheRank, ring.full());
        }
      }
    }
  }

  template <bool kMayBeMasked, int kCount>
  DEVICE void add(Consumer &consumer, const Item &item, float (&sums)[kCount]) const {
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
      const tilemlp_mask &mask = terms[step >= first_steps].mask;
      ptx::barrier_wait(consumer.ring.full(), consumer.ring.parity());
      if (kMayBeMasked && mask.threshold) {
        add_masked(consumer, item, mask, sums);
      } else {
        multiply(consumer, 0, sums, true);
      }
      consumer.ring.count++;
      consumer.release_previous();
    }
  }

private:
  static DEVICE uint32_t factor_box(const Ring &ring, int box) {
    return ring.tiles() + (kLeftBoxes * kBoxBytes) + (box * kFactorBoxBytes);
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

  /* Under dropout a term passes through registers of its own, a box at a time. There are some to
   * spare just now, since the epilogue has finished with the item before. */
  template <int kCount>
  static DEVICE void add_masked(const Consumer &consumer, const Item &item,
                                const tilemlp_mask &mask, float (&sums)[kCount]) {
    const int row = Corner::of(consumer, item).patch(0).row;
    const uint64_t keys[] = {mask_key(&mask, row), mask_key(&mask, row + kPatchRows)};
    const uint32_t first_pair = ((mask.col + item.col) / 2) + (ptx::lane() % 4);
    const auto add_box = [&](int box, auto &term) {
      multiply(consumer, box, term, false);
#pragma unroll
      for (int i = 0; i < static_cast<int>(sizeof term / sizeof(float)); i++) {
        const int first = box * kBox / 2;
        const uint32_t bits = mask_bits(keys[i / 2 % 2], first_pair + first + (i / 4 * 4));
        if (keeps(mask, bits, i % 2)) sums[first + i] += term[i];
      }
    };
#pragma unroll
    for (int box = 0; box < 2 * kCount / kBox; box++) {
      Accumulators<kBox> term;
      add_box(box, term);
    }
    if constexpr (2 * kCount % kBox != 0) { /* an item that is 224 wide ends in half a box */
      Accumulators<kBox / 2> term;
      add_box(2 * kCount / kBox, term);
    }
  }
};

/* The terms of kCount products that share an item, side by side. Only dA's has a mask. */
template <int kCount, bool kMayBeMasked> struct SideBySideTerms {
  ThinTerms terms;

  const char *fill(const tilemlp_queue *queue, const tilemlp_product *products) {
    for (int i = 0; i < kCount; i++) TRY(terms.fill(queue, i, products[i].thin[0]));
    return nullptr;
  }

  DEVICE void produce(Producer &producer, int row, int col) const {
    terms.produce<kItemCols, kCount>(producer, row, col);
  }

  DEVICE void add(Consumer &consumer, const Item &item, Accumulators<kItemCols> &sums) const {
    terms.add<kMayBeMasked>(consumer, item, sums);
  }
};

/* The terms of Y or dX. A launch has no more than one of the two. */
struct SummedTerms {
  ThinTerms terms;
  int product; /* its index in the launch */

  const char *fill(const tilemlp_queue *queue, int index, const tilemlp_product &from) {
    if (from.thin[0].low.data) product = index;
    for (int i = 0; i < TILEMLP_MAX_TERMS; i++) TRY(terms.fill(queue, i, from.thin[i]));
    return nullptr;
  }

  /* Other kinds of product than theirs get no code for it. */
  template <class Kind> static DEVICE constexpr bool fits() {
    return Kind::kLeftKMajor && Kind::kCols == LAYER_KERNEL_WIDTH;
  }

  template <class Kind> DEVICE void produce(Producer &producer, const Item &item) const {
    if (fits<Kind>() && item.product == product) {
      terms.produce<Kind::kCols, 1>(producer, item.row, item.col);
    }
  }

  template <class Kind>
  DEVICE void add(Consumer &consumer, const Item &item, Accumulators<Kind::kCols> &sums) const {
    if (fits<Kind>() && item.product == product) terms.add<true>(consumer, item, sums);
  }
};

} // namespace
