/* The weights' gradients, each summed over its expert's rows in the tile.
 *
 * x or dy is always the left factor, which is the one that a block loads for itself alone. So where
 * a weight has the hidden dimension along its rows' length, its items are stored transposed. */
#pragma once

#include "cuda/sm90/experts/producers.cuh"
#include "cuda/sm90/experts/whole_sum.cuh"

namespace {

template <bool kTransposed> struct WeightGradients {
  static constexpr bool kGathers = true, kSumsRows = true;
  static constexpr int kCols = kItemCols;

  CUtensorMap factors[TILEMLP_MAX_PROJECTIONS]; /* dG and dU, or A */
  const Element *source;                        /* x or dy */
  tilemlp_sum sums[TILEMLP_MAX_PROJECTIONS];    /* the first expert's */
  tilemlp_group groups[TILEMLP_MAX_PROJECTIONS];
  Work<TILEMLP_MAX_PROJECTIONS> work;

  static DEVICE int steps_of(const Item &item) { return max(1, ceil_div(item.count, kStepDepth)); }

  /* The last step ends with the expert's last row, so the first one starts early. Those terms lie
   * before the expert's layer, where TMA reads zeros and not the rows of the expert before. */
  static DEVICE int first_term(const Item &item) {
    return item.count - (steps_of(item) * kStepDepth);
  }

  DEVICE void gather(Gatherer &gatherer, const Item &item) const {
    gatherer.gather_down(work.routing, source, item, first_term(item));
  }

  DEVICE void produce(Producer &producer, const Item &item) const {
    if (work.waits) ptx::wait_for_previous_grid();
    const int steps = steps_of(item);
    with_sharing(item, [&](bool common) {
      const Panel factor{&factors[item.product], item.col, kCols / kBox, false, common, item.first,
                         first_term(item)};
#pragma unroll 1
      for (int step = 0; step < steps; step++) producer.load_step(step, factor);
    });
  }

  DEVICE bool is_whole(const Item &item) const {
    const tilemlp_sum &sum = sums[item.product];
    return item.has(Item::kOpens) && item.has(Item::kCloses) && !sum.fp32 && !sum.add && !sum.carry;
  }

  DEVICE void consume(Consumer &consumer, Mailbox &mailbox) const {
    std::conditional_t<kTransposed, TransposedSumEpilogue, SumEpilogue> share;
    WholeSumEpilogue<kTransposed> whole{sums, groups, share.held};
    bool holds_whole = true;
    while (const Item item = mailbox.receive()) {
      Accumulators<kCols> totals;
      if (holds_whole) {
        consumer.multiply<false, false>(totals, steps_of(item), whole);
      } else {
        consumer.multiply<false, false>(totals, steps_of(item), share);
      }

      holds_whole = uniform(is_whole(item));
      whole.corner = {item.row + (consumer.warp * kWarpRows), item.col, INT_MAX};
      whole.product = item.product;
      whole.expert = item.expert;
      if (holds_whole) {
        whole.hold(totals);
      } else {
        share.hold(consumer, totals);
        share.to =
            cursor_of<kTransposed>(expert_sum(sums[item.product], &groups[item.product],
                                              item.expert, item.has(Item::kOpens),
                                              item.has(Item::kCloses), item.has(Item::kSecondSlot)),
                                   whole.corner);
      }
    }
    if (holds_whole) {
      consumer.drain(whole);
    } else {
      consumer.drain(share);
    }
  }

  static const char *start(const tilemlp_queue *queue, const tilemlp_product *products, int count,
                           bool waits) {
    WeightGradients job{};
    for (int i = 0; i < count; i++) {
      const tilemlp_product &product = products[i];
      TRY(map_rows(queue, kTransposed ? product.left[0] : product.right[0], &job.factors[i]));
      job.sums[i] = product.sum;
      job.groups[i] = product.group;
    }
    const tilemlp_routing &routing = *products->group.routing;
    TRY(find_tokens(routing, kTransposed ? products->right[0] : products->left[0], &job.source));
    const int64_t units = kTransposed ? products->sum.out.rows : products->sum.out.cols;
    const auto across = static_cast<int>(ceil_div<int64_t>(units, kCols));
    job.work = {routing, count, across, waits, nullptr};
    return launch_job(queue, job);
  }
};

} // namespace
