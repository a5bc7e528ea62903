/* What the kernels whose items are tokens by units have in common. Each multiplies one Factor of
 * the activation, a Projection or a Backprojection, summing over the hidden dimension. */
#pragma once

#include "cuda/sm90/epilogue.cuh"

namespace {

#if LAYER_DENSE_UNGATED
/* With no gate an item has twice the activations, in sixteen slices. So many copies of that code
 * are slow to reach a cold instruction cache. */
constexpr int kUnrolledActivations = 4;

/* A patch is taken from the factor before the steps that precede its slice, which hide its trip
 * through shared memory. Store::store then writes it. */
#else
/* Store::store takes one patch from the factor, and writes it if it is inside the result. */
#endif
template <class Multiplied, class Store> struct MultiplyAndStore {
  using Factor = Multiplied;

  typename Factor::Operands operands;
  tilemlp_pointwise out;
  Work<1> work;

  struct Epilogue {
#if LAYER_DENSE_UNGATED
    static constexpr int kSlices = Factor::kPatches, kUnroll = Store::kUnroll;
#else
    static constexpr int kSlices = Factor::kPatches, kUnroll = kSlices;
#endif
#if LAYER_BIAS
    static constexpr int kCopyGroups = 0; /* that it commits during an item */
#endif
    const tilemlp_pointwise &out;
    Factor factor{};
    Corner corner{};
#if LAYER_DENSE_UNGATED
    uint32_t scratch = 0;
    decltype(factor.take(0)) taken{};

    DEVICE void prepare_slice(int /*slice*/) { taken = factor.take(scratch); }

    DEVICE void run_slice(const Consumer & /*consumer*/, int slice) const {
      const Place here = corner.patch(slice);
      if (here.inside(out.rows, out.units)) Store::store(taken, out, here);
    }
#else

    DEVICE void prepare_slice(int /*slice*/) const {}

    DEVICE void run_slice(const Consumer &consumer, int slice) {
      const Place here = corner.patch(slice);
      Store::store(factor, consumer.scratch(), out, here, here.inside(out.rows, out.units));
    }
#endif
  };

  DEVICE void produce(Producer &producer, const Item &item) const {
    Factor::produce(producer, operands, item);
  }

  DEVICE void consume(Consumer &consumer, Mailbox &mailbox) const {
    Epilogue epilogue{out};
#if LAYER_DENSE_UNGATED
    epilogue.scratch = consumer.scratch();
#endif
    while (const Item item = mailbox.receive()) {
      epilogue.factor.consume(consumer, operands, item, epilogue);
#if LAYER_EXPERTS
      if (mailbox.waits) ptx::wait_for_previous_grid();
#else
      ptx::wait_for_previous_grid();
#endif
      epilogue.corner = Corner::of(consumer, item);
    }
    consumer.drain(epilogue);
  }
};

#if LAYER_EXPERTS
/* In experts/units.cuh, which gives the job its producers. */
template <class Job>
const char *launch_over_units(const tilemlp_queue *queue, const tilemlp_product *products,
                              const tilemlp_pointwise *pointwise);
#else
template <class Job>
const char *launch_over_units(const tilemlp_queue *queue, const tilemlp_product *products,
                              const tilemlp_pointwise *pointwise) {
  Job job{};
  TRY(job.operands.fill(queue, products));
  job.out = *pointwise;
  job.work.tilings[0] = Tiling::of(pointwise->rows, pointwise->units, Job::Factor::kUnits);
  job.work.steps[0] = kHiddenSteps;
  return launch_job(queue, job);
}
#endif

} // namespace
