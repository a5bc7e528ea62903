/* The routed rows of Y or of dX, stored one after the other for combine() to add up. */
#pragma once

#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/experts/producers.cuh"

namespace {

template <bool kWeightKMajor> struct RoutedRows {
  static constexpr bool kGathers = false, kSumsRows = false;
  static constexpr int kCols = LAYER_KERNEL_WIDTH;

  CUtensorMap left[TILEMLP_MAX_TERMS], weights[TILEMLP_MAX_TERMS];
  int terms, term_steps;
  tilemlp_matrix out;
  Work<1> work;

  struct Epilogue {
    static constexpr int kSlices = 2 * kCols / kPatchCols, kUnroll = kSlices;
    const tilemlp_matrix &out;
    Held<kSlices> held{};
    Corner corner{};

    DEVICE void prepare_slice(int /*slice*/) const {}

    DEVICE void run_slice(const Consumer &consumer, int slice) {
      const Place here = corner.patch(slice);
      const Chunk chunk = to_chunk(consumer.scratch(), held.take());
      if (here.inside(out.rows, LAYER_HIDDEN)) store_chunk(at(out, here.row, here.col), chunk);
    }
  };

  /* An item's last rows may be the next expert's. They reach no other row, and are not stored. */
  DEVICE void produce(Producer &producer, const Item &item) const {
    if (work.waits) ptx::wait_for_previous_grid();
    with_sharing(item, [&](bool common) {
#pragma unroll 1
      for (int term = 0; term < terms; term++) {
        const Panel rows{&left[term], item.row, kLeftBoxes, true, false};
        const Panel weight{&weights[term], item.col, ceil_div(kCols, kBox),
                           kWeightKMajor,  common,   item.expert};
#pragma unroll 1
        for (int step = 0; step < term_steps; step++) producer.load_step(step, rows, weight);
      }
    });
  }

  DEVICE void consume(Consumer &consumer, Mailbox &mailbox) const {
    Epilogue epilogue{out};
    while (const Item item = mailbox.receive()) {
      Accumulators<kCols> sums;
      consumer.multiply<true, kWeightKMajor>(sums, terms * term_steps, epilogue);
#pragma unroll
      for (int i = 0; i < Epilogue::kSlices; i++) epilogue.held.fragments[i] = round_patch(sums, i);
      epilogue.corner = Corner::of(consumer, item);
    }
    consumer.drain(epilogue);
  }

  static const char *start(const tilemlp_queue *queue, const tilemlp_product &product, bool waits) {
    RoutedRows job{};
    for (int i = 0; i < product.terms; i++) {
      TRY(map_rows(queue, product.left[i], &job.left[i]));
      TRY(map_weights(queue, product, i, &job.weights[i]));
    }
    job.term_steps = static_cast<int>(ceil_div<int64_t>(product.left[0].cols, kStepDepth));
    job.terms = product.terms;
    job.out = product.sum.out;
    job.work = {*product.group.routing, 1, ceil_div(LAYER_HIDDEN, kCols), waits, nullptr};
    return launch_job(queue, job);
  }
};

} // namespace
