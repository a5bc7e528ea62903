/* The FP8 kernels whose items are tokens by units: A in forward, and in backward dA and then the
 * derivative, beside G and U that are recomputed or were kept. A slice is 16 units. */
#pragma once

#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/fp8/places.cuh"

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

  template <class Fetch>
  static DEVICE void produce(Producer &producer, const Operands &from, const Item &item,
                             Fetch with_last_step) {
    const Panel tokens{&from.tokens, item.row, kLeftBoxes, true, false};
    const auto weight = [&](int i) {
      return Panel{&from.weights[i], item.col * kColsPerUnit, kItemCols / kWeights / kBox, true,
                   true};
    };
#pragma unroll 1
    for (int step = 0; step < kHiddenSteps; step++) {
      if (step == kHiddenSteps - 1) with_last_step();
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
  Table::Sources sources;
  tilemlp_pointwise out;
  Copies copies;
  int64_t kept_apart; /* the fragments from the first projection's kept values to the second's */
  Work<1> work;

  /* A warp's fragments of an item in memory: the G and U that are kept, or else dA. */
  struct Fragments {
    static constexpr bool kKept = kRole == Role::kActivate || kRole == Role::kKeptGrad;
    static constexpr int kCount = kKept ? kSides : 1;

    uint4 *first = nullptr;
    int units = 0; /* that the result has from there on */

    static DEVICE Fragments of(const tilemlp_pointwise &out, const Corner &corner) {
      const int col = first_column(corner.col, 0);
      const int lane = ptx::lane();
      Fragments all;
      all.units =
          corner.row < static_cast<int>(out.rows) ? static_cast<int>(out.units) - corner.col : 0;
      if constexpr (kKept) {
        all.first = fragment_at(out.pre[0], corner.row, col);
      } else {
        /* dA fills the four pieces that the warp will write dG and dU to. */
        tilemlp_matrix half = out.value_grad_halves[0];
        if (lane >= kAlignment) half.data = out.value_grad_halves[1].data;
        all.first = codes_at(half, corner.row + (lane % kAlignment), col);
      }
      return all;
    }

    DEVICE uint4 *at(const UnitsJob &job, int unit, int side) const {
      const int spans = first_column(unit, side) / kAlignment;
      return first + (side * job.kept_apart) + (spans * (kKept ? 32 : kSlab));
    }
  };

  /* The fragments that this kernel does not multiply wait in the lower half of the consumers'
   * scratch, since there are no registers left for them. */
  struct Epilogue {
    static constexpr int kSlices = Multiplied::kSlices;
    static constexpr int kInboxBytes = kWarpScratchBytes / 2;
    static constexpr int kAhead = kDerives ? kInboxBytes / (Fragments::kCount * kPatchBytes) : 0;

    /* Sixteen copies of the activation would overflow the instruction cache. */
    static constexpr int kUnroll = kRole == Role::kBackproject ? kSlices : 8;
#if LAYER_ADAPTER
    static constexpr int kLaterCopies = kAhead;
#endif

    const UnitsJob &job;
    Multiplied factor{};
    Corner corner{}, next{}; /* of the held item, and of the one being multiplied */
    uint32_t items = ~0U;    /* before the held one */
    Fragments fragments{};
    SliceScales scales{};
    CodePlaces places{};
    int units = 0; /* that the result has from the corner on */

    DEVICE uint32_t inbox(int slice, int side) const {
      const int slot = (slice % kAhead * Fragments::kCount) + side;
      return shared_base() + kScratchOffset + (threadIdx.x / 32 * kInboxBytes) +
             (slot * kPatchBytes) + (16 * (threadIdx.x % 32));
    }

    /* Commits a group even if it is empty, so that a slice's is always kAhead from the end. */
    DEVICE void fetch(const Consumer & /*consumer*/, int slice) {
      if constexpr (kDerives) {
        if (slice % kSlices == 0) fragments = Fragments::of(job.out, slice ? next : corner);
        const int unit = slice % kSlices * kAlignment;
#pragma unroll
        for (int side = 0; side < Fragments::kCount; side++) {
          ptx::copy_16_bytes_async_if(unit < fragments.units, inbox(slice, side),
                                      fragments.at(job, unit, side));
        }
        ptx::commit_copies();
      }
    }

    DEVICE void prepare_slice(int slice) {
      if (slice > 0) return;
      const Fragments own = Fragments::of(job.out, corner);
      units = own.units;
      if (!kDerives) fragments = own;
      scales = SliceScales::of(Table::of_item(items++), corner.row % kItemRows);
      places = CodePlaces::of(job.copies, job.out.rows, corner.row, corner.col);
    }

    /* Forward stores the fragments that it keeps, and backward reads the other side's. */
    DEVICE void exchange(int slice, uint4 (&pre)[kSides], uint4 &value_grad) const {
      const int unit = slice * kAlignment;
      if constexpr (kDerives) {
        ptx::wait_for_copies<kAhead - 1>();
        __syncwarp(); /* before any lane writes over another's dA */
      }
#pragma unroll
      for (int side = 0; side < Fragments::kCount; side++) {
        if constexpr (kDerives) {
          (kProjects ? value_grad : pre[side]) = ptx::load_shared(inbox(slice, side));
        } else {
          ptx::store_if(unit < units && job.out.pre[0].data, fragments.at(job, unit, side),
                        pre[side]);
        }
      }
    }

    DEVICE void run_slice(const Consumer &consumer, int slice) {
      const int unit = scales.unit = slice * kAlignment;
      uint4 pre[kSides] = {};
      uint4 value_grad{};
      factor.take(kProjects ? pre : &value_grad);
      if (kRole == Role::kBackproject) {
        ptx::store_if(unit < units, fragments.at(job, unit, 0), value_grad);
        return;
      }
      if (slice == 0 && !kDerives) scales.load_tokens(2);
      exchange(slice, pre, value_grad);
      Codes codes{};
#pragma unroll
      for (int half = 0; half < 2; half++) {
        if (kDerives) {
          /* The fewer registers a kernel has to spare, the more often it reads these. */
          if (half == 0 || kRole == Role::kKeptGrad) scales.load_tokens(3);
          codes.activate_grad(half, pre, value_grad, scales);
        } else {
          codes.activate(half, pre, scales);
        }
      }
      places.store(job.copies, unit < units, unit, codes, kDerives);
      fetch(consumer, slice + kAhead);
    }
  };

  DEVICE void produce(Producer &producer, const Item &item) const {
    Multiplied::produce(producer, operands, item, [&] {
      if (kRole != Role::kBackproject) sources.fetch(producer, out, item, Multiplied::kUnits);
    });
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
    job.sources = Table::Sources::of(*pointwise, kDerives);
    job.copies = Copies::of(*pointwise);
    job.kept_apart = static_cast<uint4 *>(pointwise->pre[LAYER_PROJECTIONS - 1].data) -
                     static_cast<uint4 *>(pointwise->pre->data);
    job.out = *pointwise;
    job.work.tilings[0] = Tiling::of(pointwise->rows, pointwise->units, Multiplied::kUnits);
    job.work.steps[0] = kHiddenSteps;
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
