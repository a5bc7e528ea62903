/* Sums of products with no activation: Y, or dX and the weights' gradients in one launch. */
#pragma once

#include "cuda/sm90/batches.cuh"
#include "cuda/sm90/sum.cuh"

#if LAYER_KERNEL_WIDTH < 256 || LAYER_ADDS_WIDTH
#include "cuda/sm90/widths.cuh"
#endif
#if LAYER_FP8
#include "cuda/sm90/fp8/sum.cuh"
#endif
#if LAYER_ADAPTER
#include "cuda/sm90/adapters/terms.cuh"
#endif

namespace {

template <bool kLeft, bool kRight, int kWidth> struct Kind {
  static constexpr bool kLeftKMajor = kLeft, kRightKMajor = kRight;
  static constexpr int kCols = kWidth;
};

template <bool kLeft, bool kRight, int kWidest, class Body>
DEVICE void with_width(int cols, Body body) {
  if (kNarrowCols < kWidest && cols == kNarrowCols) return body(Kind<kLeft, kRight, kNarrowCols>{});
  body(Kind<kLeft, kRight, kWidest>{});
}

struct Products {
  struct Operands {
    CUtensorMap left[TILEMLP_MAX_TERMS], right[TILEMLP_MAX_TERMS];
    int terms, term_steps;
    bool left_k_major, right_k_major;
  };

  Operands operands[TILEMLP_MAX_PRODUCTS];
  Destination destinations[TILEMLP_MAX_PRODUCTS];
  Work<TILEMLP_MAX_PRODUCTS> work;
#if LAYER_ADAPTER
  SummedTerms adapters;
#endif

  /* wgmma's shape and transposes are immediates, so each kind of product has its own loops. */
  template <class Body> DEVICE void with_kind(const Item &item, Body body) const {
    const int cols = work.tilings[item.product].item_cols;
#if LAYER_FP8
    with_width<true, true, kItemCols>(cols, body); /* its copies are all K-major */
#else
    const Operands &from = operands[item.product];
    if (from.left_k_major && from.right_k_major) {
      with_width<true, true, kHiddenCols>(cols, body);
    } else if (from.left_k_major) {
      with_width<true, false, kHiddenCols>(cols, body);
    } else {
      with_width<false, false, kItemCols>(cols, body);
    }
#endif
  }

  template <class K, bool kSideBySide>
  DEVICE void produce_terms(Producer &producer, const Item &item) const {
    const Operands &from = operands[item.product];
#pragma unroll 1
    for (int term = 0; term < from.terms; term++) {
      const Panel left{&from.left[term], item.row, kLeftBoxes, K::kLeftKMajor, kSideBySide};
      const Panel right{&from.right[term], item.col, ceil_div(K::kCols, kBox), K::kRightKMajor,
                        !kSideBySide};
#pragma unroll 1
      for (int step = 0; step < from.term_steps; step++) producer.load_step(step, left, right);
    }
  }

  DEVICE void produce(Producer &producer, const Item &item) const {
#if LAYER_SUMS_BESIDE
    if (!work.follows_sums) ptx::wait_for_previous_grid();
#else
    ptx::wait_for_previous_grid();
#endif
    with_kind(item, [&](auto kind) {
      if (work.tilings[item.product].side_by_side) {
        produce_terms<decltype(kind), true>(producer, item);
      } else {
        produce_terms<decltype(kind), false>(producer, item);
      }
#if LAYER_ADAPTER
      adapters.produce<decltype(kind)>(producer, item);
#endif
    });
  }

  DEVICE void consume(Consumer &consumer, Mailbox &mailbox) const {
#if LAYER_SUMS_BESIDE
    if (!work.follows_sums) ptx::wait_for_previous_grid();
#else
    ptx::wait_for_previous_grid();
#endif
    SumEpilogue epilogue;
#if LAYER_FP8
    ItemScales scales;
#endif
    while (const Item item = mailbox.receive()) {
      const int steps = work.steps[item.product];
      const Destination &to = destinations[item.product];
      const Corner corner = Corner::of(consumer, item);
      with_kind(item, [&](auto kind) {
        using K = decltype(kind);
        Accumulators<K::kCols> sums;
#if LAYER_FP8
        scales.fetch(consumer, to, corner);
        multiply_in_runs(consumer, sums, steps, epilogue);
        scales.apply(consumer, sums);
#else
        consumer.multiply<K::kLeftKMajor, K::kRightKMajor>(sums, steps, epilogue);
#endif
#if LAYER_ADAPTER
        adapters.add<K>(consumer, item, sums);
#endif
        epilogue.hold(consumer, sums);
      });
      epilogue.to = Cursor::of(to, corner);
    }
    consumer.drain(epilogue);
  }

  /* A product's terms are equally deep and lie the same way. */
  const char *fill(const tilemlp_queue *queue, int index, const Batch &batch) {
    const tilemlp_product &product = *batch.product;
    Operands &from = operands[index];
    for (int i = 0; i < product.terms; i++) {
      TRY(map_operand(queue, product.left[i], &from.left[i]));
      TRY(map_operand(queue, product.right[i], &from.right[i]));
    }
#if LAYER_ADAPTER
    TRY(adapters.fill(queue, index, product));
#endif
    from.term_steps = batch.steps / product.terms;
    from.terms = product.terms;
    from.left_k_major = !product.left[0].transposed;
    from.right_k_major = product.right[0].transposed;
    work.tilings[index] = batch.tiling;
    work.steps[index] = batch.steps;
    Destination &to = destinations[index];
    to.sum = product.sum;
    to.item_cols = batch.tiling.item_cols;
#if LAYER_BIAS
    to.bias = static_cast<const Element *>(product.bias);
#endif
#if LAYER_FP8
    to.row_scales = product.row_scales;
    to.col_scales = product.col_scales;
#endif
    return nullptr;
  }
};

/* Brings what an item is added to into L2. Even and odd lanes have the two blocks' items. Otherwise
 * the last items' epilogues, which have no loop to hide in, would all ask memory for it at once. */
DEVICE void prefetch(const Products &job, const Item &item) {
  const Destination &to = job.destinations[item.product];
  const tilemlp_sum &sum = to.sum;
  const int part = ptx::lane() / kClusterSize;
  const int col = item.col + (part % 8 * kPatchCols);
  if (!sum.add || sum.fp32 || col >= sum.out.cols || col >= item.col + to.item_cols) return;
#pragma unroll 1
  for (int row = item.row + (part / 8); row < item.row + kItemRows && row < sum.out.rows;
       row += 2) {
    ptx::prefetch(at(sum.out, row, col));
    if (sum.read_carry && part % 2 == 0) ptx::prefetch(sum.carry + (row * sum.carry_stride) + col);
  }
}

inline const char *multiply_on_hopper(const tilemlp_queue *queue, const tilemlp_product *products,
                                      int count) {
  Batches batches{};
  for (const tilemlp_product *next = products; next < products + count; next++) {
    batches.add(Batch::of(*next, next->sum.out.cols == LAYER_HIDDEN ? kHiddenCols : kItemCols));
  }
#if LAYER_KERNEL_WIDTH < 256 || LAYER_ADDS_WIDTH
  choose_widths(batches, state_of(queue).multiprocessors / kClusterSize);
#endif
  Products job{};
  for (int i = 0; i < batches.count; i++) TRY(job.fill(queue, i, batches.of[i]));
#if LAYER_FP8
  /* The next tile starts with casts that only its projections read, so they fill this last wave. */
  TRY(launch_job(queue, job));
  state_of(queue).admits_cast = true;
  return nullptr;
#else
  return launch_job(queue, job);
#endif
}

} // namespace
