/* Backward's fused kernels, which end in A, dG and dU.
 *
 * The activation's derivative needs G, U and dA. One kernel multiplies one side and fetches the
 * other: dA beside G and U that were kept, or G and U beside a dA that was stored just before.
 * All three in one kernel would make dA's items 128 wide, where shared memory cannot feed the
 * tensor cores: that costs more than the one trip through memory. */
#pragma once

#include "cuda/sm90/backproject.cuh"
#include "cuda/sm90/project.cuh"

#if LAYER_EXPERTS
#include "cuda/sm90/experts/weighing.cuh"
#endif

#include <type_traits>

namespace {

/* Brings chunks from memory to the warp's scratch some patches ahead of their use, since there are
 * no registers left for them to wait in. Each thread fetches the chunks that it will use. */
template <int kChunks> struct Inbox {
  static constexpr int kAhead = kWarpScratchBytes / (kChunks * kPatchBytes);

  static DEVICE uint32_t slot(const Consumer &consumer, unsigned patch, int chunk = 0) {
    return consumer.scratch() + (((patch % kAhead * kChunks) + chunk) * kPatchBytes);
  }

  /* Commits a group even if it is empty, so that a patch's group is always kAhead from the end. */
  template <class Address>
  static DEVICE void fetch(const Consumer &consumer, int patch, bool exists, Address address) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kChunks; i++) {
      if (exists)
        ptx::copy_16_bytes_async(slot(consumer, patch, i) + (16 * ptx::lane()), address(i));
    }
    ptx::commit_copies();
  }

  /* Afterwards the patch's slot is free for other use, until the next fetch. */
  static DEVICE void read(const Consumer &consumer, int patch, Chunk *chunks) {
    ptx::wait_for_copies<kAhead - 1>();
#pragma unroll
    for (int i = 0; i < kChunks; i++) {
      chunks[i] = bit_cast<Chunk>(ptx::load_shared(slot(consumer, patch, i) + (16 * ptx::lane())));
    }
  }
};

template <bool kKept> struct ActivateGrad {
  using Factor = std::conditional_t<kKept, Backprojection, Projection>;
  using Fetched = Inbox<kKept ? kSides : 1>;

  typename Factor::Operands operands;
  tilemlp_pointwise out;
  Work<1> work;

  struct Epilogue {
#if LAYER_DENSE_UNGATED
    static constexpr int kSlices = Factor::kPatches, kUnroll = kUnrolledActivations;
#else
    static constexpr int kSlices = Factor::kPatches, kUnroll = kSlices;
#endif
#if LAYER_BIAS
    static constexpr int kCopyGroups = kSlices; /* that it commits during an item */
#endif
    static_assert(kSlices % Fetched::kAhead == 0);
    const tilemlp_pointwise &out;
    Factor factor{};
    Corner corner{}, next{}; /* of the held item, and of the one being multiplied */
#if LAYER_EXPERTS
    RowWeigher weigher{};
#endif

    DEVICE void fetch(const Consumer &consumer, int patch) const {
      const Place there = patch < kSlices ? corner.patch(patch) : next.patch(patch - kSlices);
      Fetched::fetch(consumer, patch, there.inside(out.rows, out.units), [&](int side) {
        return kKept ? Pre::address(out.pre, side, there.row, there.col)
                     : at(out.value_grad, there.row, there.col);
      });
    }

#if LAYER_EXPERTS
    DEVICE void prepare_slice(int slice) { weigher.prepare(out, corner.patch(slice)); }
#else
    DEVICE void prepare_slice(int /*slice*/) const {}
#endif

    DEVICE void run_slice(const Consumer &consumer, int slice) {
      Pre pre;
      Chunk value_grad;
      Fetched::read(consumer, slice, kKept ? pre.chunks : &value_grad);
      if constexpr (kKept) {
        value_grad = factor.take(Fetched::slot(consumer, slice));
      } else {
        pre = factor.take(Fetched::slot(consumer, slice));
      }
      fetch(consumer, slice + Fetched::kAhead);
      const Place here = corner.patch(slice);
#if LAYER_EXPERTS
      weigher.store(out, slice, here, pre, value_grad);
#else
      if (!here.inside(out.rows, out.units)) return;
      store_activation_grad(out, here.row, here.col, pre, value_grad);
#endif
    }
  };

  DEVICE void produce(Producer &producer, const Item &item) const {
    Factor::produce(producer, operands, item);
  }

  DEVICE void consume(Consumer &consumer, Mailbox &mailbox) const {
    Epilogue epilogue{out};
    consume_fetching(consumer, mailbox, epilogue, Fetched::kAhead, [&](const Item &item) {
      epilogue.factor.consume(consumer, operands, item, epilogue);
    });
  }
};

inline const char *fused_activate_grad(const tilemlp_queue *queue, const tilemlp_product *project,
                                       const tilemlp_product *backproject,
                                       const tilemlp_pointwise *pointwise) {
  if (!project) return launch_over_units<ActivateGrad<true>>(queue, backproject, pointwise);
  TRY(launch_over_units<Backproject>(queue, backproject, pointwise));
  return launch_over_units<ActivateGrad<false>>(queue, project, pointwise);
}

} // namespace
