/* Sums of products with no activation: Y, or dX and the weights' gradients in one launch. */
#pragma once

#include "cuda/sm90/sum.cuh"

#if LAYER_FP8
#include "cuda/sm90/fp8/sum.cuh"
#endif
#if LAYER_ADAPTER
#include "cuda/sm90/adapters/terms.cuh"
#endif

namespace {

/* The width of the items of a result that is `hidden` wide. */
constexpr int kHiddenCols = LAYER_KERNEL_WIDTH;

template <bool kLeft, bool kRight, int kWidth> struct Kind {
  static constexpr bool kLeftKMajor = kLeft, kRightKMajor = kRight;
  static constexpr int kCols = kWidth;
};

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
    const Operands &from = operands[item.product];
    if constexpr (Format::kAlwaysKMajor) {
      if (kHiddenCols != kItemCols && work.tilings[item.product].item_cols == kHiddenCols) {
        body(Kind<true, true, kHiddenCols>{});
      } else {
        body(Kind<true, true, kItemCols>{});
      }
    } else if (from.left_k_major && from.right_k_major) {
      body(Kind<true, true, kHiddenCols>{});
    } else if (from.left_k_major) {
      body(Kind<true, false, kHiddenCols>{});
    } else if (kHiddenCols != kItemCols && work.tilings[item.product].item_cols == kHiddenCols) {
      body(Kind<false, false, kHiddenCols>{});
    } else {
      body(Kind<false, false, kItemCols>{});
    }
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
      const int steps = operands[item.product].terms * operands[item.product].term_steps;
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
    epilogue.prepare_drain();
    consumer.drain(epilogue);
  }

  /* A product's terms are equally deep and lie the same way. */
  const char *fill(const tilemlp_queue *queue, int index, const tilemlp_product &product) {
    Operands &from = operands[index];
    for (int i = 0; i < product.terms; i++) {
      TRY(map_operand(queue, product.left[i], &from.left[i]));
      TRY(map_operand(queue, product.right[i], &from.right[i]));
    }
#if LAYER_ADAPTER
    TRY(adapters.fill(queue, index, product));
#endif
    const auto needed = static_cast<int>(ceil_div<int64_t>(product.left[0].cols, kStepDepth));
    from.term_steps = ceil_div(padded_steps(needed * product.terms), product.terms);
    from.terms = product.terms;
    from.left_k_major = !product.left[0].transposed;
    from.right_k_major = product.right[0].transposed;

    /* A ticket's items go side by side only where that wastes fewer of them. */
    const tilemlp_matrix &out = product.sum.out;
    const int cols = out.cols == LAYER_HIDDEN ? kHiddenCols : kItemCols;
    const Tiling upright = Tiling::of(out.rows, out.cols, cols);
    const Tiling abreast = Tiling::of(out.rows, out.cols, cols, true);
    work.tilings[index] = abreast.tickets() < 0.95 * upright.tickets() ? abreast : upright;
    Destination &to = destinations[index];
    to.sum = product.sum;
    to.item_cols = cols;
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

/* The deepest products go first, and the shallow ones fill the gaps at the end. */
inline const char *multiply_on_hopper(const tilemlp_queue *queue, const tilemlp_product *products,
                                      int count) {
  const auto depth = [&](int i) { return products[i].left[0].cols * products[i].terms; };
  Products job{};
  for (int i = 0; i < count; i++) {
    int ahead = 0;
    for (int j = 0; j < count; j++) ahead += depth(j) > depth(i) || (depth(j) == depth(i) && j < i);
    TRY(job.fill(queue, ahead, products[i]));
  }
  return launch_job(queue, job);
}

} // namespace
