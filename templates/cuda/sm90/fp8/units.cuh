/* The FP8 kernels whose items are tokens by units: A in forward, and in backward dA and then the
 * derivative, beside G and U that are recomputed or were kept. A slice is 16 units. */
#pragma once

#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/fp8/activate.cuh"

#if LAYER_ADAPTER
#include "cuda/sm90/adapters/scaled_terms.cuh"
#endif

#include <type_traits>

namespace {

/* X or dY times `kWeights` weights side by side, which give `kEach` values per unit. */
template <int kWeights, int kEach> struct Factor {
  static constexpr int kUnits = kItemCols / kEach, kSlices = kUnits / kAlignment;
  static constexpr int kColsPerUnit = kEach / kWeights;

  struct Operands {
    CUtensorMap tokens, weights[kWeights];
#if LAYER_ADAPTER
    ScaledTerms<kWeights, kEach == 1> adapters;
#endif

    const char *fill(const tilemlp_queue *queue, const tilemlp_product *products) {
      for (int i = 0; i < kWeights; i++) TRY(map_operand(queue, products[i].right[0], &weights[i]));
#if LAYER_ADAPTER
      TRY(adapters.fill(queue, products));
#endif
      return map_operand(queue, products->left[0], &tokens);
    }
  };

  Held<kSlices> held[kEach];
#if LAYER_ADAPTER
  ItemScales scales;
#endif

  static DEVICE void produce(Producer &producer, const Operands &from, const Item &item) {
    const Panel tokens{&from.tokens, item.row, kLeftBoxes, true, false};
    const auto weight = [&](int i) {
      return Panel{&from.weights[i], item.col * kColsPerUnit, kItemCols / kWeights / kBox, true,
                   true};
    };
#pragma unroll 1
    for (int step = 0; step < kHiddenSteps; step++) {
      if constexpr (kWeights == 2) {
        producer.load_step(step, tokens, weight(0), weight(1));
      } else {
        producer.load_step(step, tokens, weight(0));
      }
    }
#if LAYER_ADAPTER
    from.adapters.produce(producer, item.row, item.col * kColsPerUnit);
#endif
  }

  /* Multiplies while `epilogue` runs, then holds the result. */
  template <class Epilogue>
  DEVICE void consume(Consumer &consumer, [[maybe_unused]] const Operands &from,
                      [[maybe_unused]] const Item &item, Epilogue &epilogue) {
#if LAYER_ADAPTER
    from.adapters.fetch_scales(consumer, item, item.col * kColsPerUnit, scales);
#endif
    Accumulators<kItemCols> sums;
    consumer.multiply<true, true>(sums, kHiddenSteps, epilogue);
#if LAYER_ADAPTER
    scales.apply<Epilogue::kLaterCopies>(consumer, sums);
    from.adapters.add(consumer, item, sums);
#endif
#pragma unroll
    for (int i = 0; i < kEach * kSlices; i++) {
      const bool paired = kColsPerUnit == 2;
      held[paired ? i % 2 : i / kSlices].fragments[paired ? i / 2 : i % kSlices] =
          round_fragment(sums, i);
    }
  }

  DEVICE void take(uint4 *fragments) {
#pragma unroll
    for (int i = 0; i < kEach; i++) fragments[i] = held[i].take();
  }
};

using Projection = Factor<LAYER_PROJECTIONS, kSides>;
using Backprojection = Factor<1, 1>;

enum class Role : uint8_t { kActivate, kBackproject, kRecomputedGrad, kKeptGrad };

template <Role kRole> struct UnitsJob {
  static constexpr bool kProjects = kRole == Role::kActivate || kRole == Role::kRecomputedGrad;
  static constexpr bool kDerives = kRole == Role::kRecomputedGrad || kRole == Role::kKeptGrad;
  using Multiplied = std::conditional_t<kProjects, Projection, Backprojection>;

  typename Multiplied::Operands operands;
  SliceScales::Sources sources;
  tilemlp_pointwise out;
  Work<1> work;

  DEVICE uint4 *kept_at(int side, const Place &here) const {
    return fragment_at(out.pre[LAYER_PAIRED ? 0 : side], here.row,
                       Codes::first_column(here.col, side));
  }

  /* The warp's fragments of dA fill the four pieces that it will write dG and dU to. */
  DEVICE uint4 *value_grad_at(const Place &here) const {
    const int lane = ptx::lane();
    tilemlp_matrix half = out.value_grad_halves[0];
    if (lane >= kAlignment) half.data = out.value_grad_halves[1].data;
    return codes_at(half, here.row + (lane % kAlignment), Codes::first_column(here.col, 0));
  }

  /* What a slice needs from memory waits in the warp's scratch, since there are no registers left
   * for it: its scales, then the fragments that this kernel does not multiply. */
  struct Epilogue {
    static constexpr int kSlices = Multiplied::kSlices, kAhead = 2;

    /* Sixteen copies of the activation would overflow the instruction cache. */
    static constexpr int kUnroll = kRole == Role::kBackproject ? kSlices : 8;
#if LAYER_ADAPTER
    static constexpr int kLaterCopies = kRole == Role::kBackproject ? 0 : kAhead;
#endif
    static constexpr int kSlotBytes = kWarpScratchBytes / kAhead;
    static_assert(SliceScales::kBytes + (kSides * kPatchBytes) <= kSlotBytes);

    const UnitsJob &job;
    Multiplied factor{};
    Corner corner{}, next{}; /* of the held item, and of the one being multiplied */

    DEVICE Place place(int slice) const {
      if (slice < kSlices) return {corner.row, corner.col + (slice * kAlignment)};
      return {next.row, next.col + ((slice - kSlices) * kAlignment)};
    }

    static DEVICE SliceScales slot(const Consumer &consumer, int slice) {
      return {consumer.scratch() + (slice % kAhead * kSlotBytes)};
    }

    static DEVICE uint32_t inbox(const SliceScales &slot, int index) {
      return slot.address + SliceScales::kBytes + (index * kPatchBytes) + (16 * ptx::lane());
    }

    /* Commits a group even if it is empty, so that a slice's is always kAhead from the end. */
    DEVICE void fetch(const Consumer &consumer, int slice) const {
      if (kRole == Role::kBackproject) return;
      const Place there = place(slice);
      const SliceScales to = slot(consumer, slice);
      __syncwarp();
      const bool exists = there.inside(job.out.rows, job.out.units);
      to.fetch(exists, job.sources, there.row, there.col);
      if (kRole == Role::kRecomputedGrad) {
        ptx::copy_16_bytes_async_if(exists, inbox(to, 0), job.value_grad_at(there));
      }
#pragma unroll
      for (int side = 0; side < (kRole == Role::kKeptGrad ? kSides : 0); side++) {
        ptx::copy_16_bytes_async_if(exists, inbox(to, side), job.kept_at(side, there));
      }
      ptx::commit_copies();
    }

    DEVICE void store(const SliceScales &scales, const Place &here, uint4 (&pre)[kSides],
                      uint4 value_grad) const {
      if constexpr (kRole == Role::kBackproject) {
        *job.value_grad_at(here) = value_grad;
        return;
      }
      ptx::wait_for_copies<kAhead - 1>();
      __syncwarp();
      if (kRole == Role::kRecomputedGrad) value_grad = ptx::load_shared(inbox(scales, 0));
#pragma unroll
      for (int side = 0; side < kSides; side++) {
        if (kRole == Role::kKeptGrad) pre[side] = ptx::load_shared(inbox(scales, side));
        if (kRole == Role::kActivate) {
          ptx::store_if(job.out.pre[0].data, job.kept_at(side, here), pre[side]);
        }
      }
      const Codes codes =
          kDerives ? Codes::activate_grad(pre, value_grad, scales) : Codes::activate(pre, scales);
      codes.store(job.out, here.row, here.col, kDerives);
    }

    DEVICE void prepare_slice(int /*slice*/) const {}

    DEVICE void run_slice(const Consumer &consumer, int slice) {
      uint4 pre[kSides] = {};
      uint4 value_grad{};
      factor.take(kProjects ? pre : &value_grad);
      const Place here = place(slice);
      if (here.inside(job.out.rows, job.out.units)) {
        store(slot(consumer, slice), here, pre, value_grad);
      }
      fetch(consumer, slice + kAhead);
    }
  };

  DEVICE void produce(Producer &producer, const Item &item) const {
    Multiplied::produce(producer, operands, item);
  }

  DEVICE void consume(Consumer &consumer, Mailbox &mailbox) const {
    Epilogue epilogue{*this};
    consume_fetching(consumer, mailbox, epilogue, Epilogue::kAhead, [&](const Item &item) {
      epilogue.factor.consume(consumer, operands, item, epilogue);
    });
  }

  static const char *launch(const tilemlp_queue *queue, const tilemlp_product *products,
                            const tilemlp_pointwise *pointwise) {
    UnitsJob job{};
    TRY(job.operands.fill(queue, products));
    job.sources = SliceScales::Sources::of(*pointwise, kDerives);
    job.out = *pointwise;
    job.work.tilings[0] = Tiling::of(pointwise->rows, pointwise->units, Multiplied::kUnits);
    return launch_job(queue, job);
  }
};

using Activate = UnitsJob<Role::kActivate>;
using Backproject = UnitsJob<Role::kBackproject>;
template <bool kKept>
using ActivateGrad = UnitsJob<kKept ? Role::kKeptGrad : Role::kRecomputedGrad>;

inline const char *fused_activate(const tilemlp_queue *queue, const tilemlp_product *project,
                                  const tilemlp_pointwise *pointwise) {
  return Activate::launch(queue, project, pointwise);
}

inline const char *fused_activate_grad(const tilemlp_queue *queue, const tilemlp_product *project,
                                       const tilemlp_product *backproject,
                                       const tilemlp_pointwise *pointwise) {
  if (!project) return ActivateGrad<true>::launch(queue, backproject, pointwise);
  TRY(Backproject::launch(queue, backproject, pointwise));
  return ActivateGrad<false>::launch(queue, project, pointwise);
}

} // namespace
