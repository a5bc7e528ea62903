/* Sums of products with no activation: Y, or dX and the weights' gradients in one launch. */
#pragma once

#include "hopper_sum.cuh"

namespace {

/* The item width that covers `hidden` columns most cheaply. Narrow items load more per product,
 * which counts as 32 more columns. */
constexpr int best_item_cols(int hidden) {
  int best = kItemCols;
  for (const int cols : {224, 192, 128}) {
    if (ceil_div(hidden, cols) * (cols + 32) < ceil_div(hidden, best) * (best + 32)) best = cols;
  }
  return best;
}

constexpr int kHiddenCols = best_item_cols(LAYER_HIDDEN);

struct Products {
  struct Operands {
    CUtensorMap left[TILEMLP_MAX_TERMS], right[TILEMLP_MAX_TERMS];
    int steps, term_steps;
    bool left_k_major, right_k_major;
  };

  Operands operands[TILEMLP_MAX_PRODUCTS];
  Destination destinations[TILEMLP_MAX_PRODUCTS];
  Work<TILEMLP_MAX_PRODUCTS> work;

  DEVICE void produce(Producer &producer, const Item &item) const {
    const Operands &from = operands[item.product];
    const Tiling &tiling = work.tilings[item.product];
    Panel left{from.left, item.row, kLeftBoxes, from.left_k_major, tiling.side_by_side};
    Panel right{from.right, item.col, ceil_div(tiling.item_cols, kBox), from.right_k_major,
                !tiling.side_by_side};
#pragma unroll 1
    for (int done = 0, step = 0; done < from.steps; done++, step++) {
      if (step == from.term_steps) {
        step = 0;
        left.map++;
        right.map++;
      }
      producer.load_step(step, left, right);
    }
  }

  template <bool kLeftKMajor, bool kRightKMajor, int kCols>
  DEVICE void consume_item(Consumer &consumer, const Item &item, SumEpilogue &epilogue) const {
    Accumulators<kCols> sums;
    consumer.multiply<kLeftKMajor, kRightKMajor>(sums, operands[item.product].steps, epilogue);
    epilogue.hold(consumer, item, sums);
  }

  /* wgmma's shape and transposes are immediates, so each kind of product has its own loop. */
  DEVICE void consume(Consumer &consumer, Mailbox &mailbox) const {
    SumEpilogue epilogue{destinations};
    while (const Item item = mailbox.receive()) {
      const Operands &from = operands[item.product];
      if (from.left_k_major && from.right_k_major) {
        consume_item<true, true, kHiddenCols>(consumer, item, epilogue);
      } else if (from.left_k_major) {
        consume_item<true, false, kHiddenCols>(consumer, item, epilogue);
      } else if (kHiddenCols != kItemCols && work.tilings[item.product].item_cols == kHiddenCols) {
        consume_item<false, false, kHiddenCols>(consumer, item, epilogue);
      } else {
        consume_item<false, false, kItemCols>(consumer, item, epilogue);
      }
    }
    consumer.drain(epilogue);
  }

  /* A product's terms are equally deep and lie the same way. */
  const char *fill(const tilemlp_queue *queue, int index, const tilemlp_product &product) {
    Operands &from = operands[index];
    for (int i = 0; i < product.terms; i++) {
      STEP(map_operand(queue, product.left[i], &from.left[i]));
      STEP(map_operand(queue, product.right[i], &from.right[i]));
    }
    const auto needed = static_cast<int>(ceil_div<int64_t>(product.left[0].cols, kBox));
    from.term_steps = ceil_div(padded_steps(needed * product.terms), product.terms);
    from.steps = from.term_steps * product.terms;
    from.left_k_major = !product.left[0].transposed;
    from.right_k_major = product.right[0].transposed;

    /* Items are paired side by side only where that wastes fewer of them. */
    const tilemlp_matrix &out = product.sum.out;
    const int cols = out.cols == LAYER_HIDDEN ? kHiddenCols : kItemCols;
    const Tiling stacked = Tiling::of(out.rows, out.cols, cols);
    const Tiling abreast = Tiling::of(out.rows, out.cols, cols, true);
    work.tilings[index] = abreast.tickets() < 0.95 * stacked.tickets() ? abreast : stacked;
    destinations[index] = {product.sum, static_cast<const Element *>(product.bias),
                           product.bias_scale, cols / kPatchCols};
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
    STEP(job.fill(queue, ahead, products[i]));
  }
  return launch_job(queue, job);
}

} // namespace
