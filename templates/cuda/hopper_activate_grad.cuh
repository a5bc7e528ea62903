/* Backward's fused kernels: dA = dY Wd, and from it A, dG and dU. dA never reaches memory. */
#pragma once

#include "hopper_activate.cuh"

#ifndef LAYER_KERNEL_FUSE_RECOMPUTE
#define LAYER_KERNEL_FUSE_RECOMPUTE 1
#endif

namespace {

/* dA sums over hidden, so the down weight is K-major where it is stored as [units, hidden]. */
constexpr bool kDownKMajor = LAYER_IN_OUT != LAYER_TIE_DOWN;

struct BackprojectOperands {
  CUtensorMap dy, weight;

  const char *fill(const tilemlp_queue *queue, const tilemlp_product *backproject) {
    STEP(map_operand(queue, backproject->left[0], &dy));
    return map_operand(queue, backproject->right[0], &weight);
  }
};

template <int kUnits>
DEVICE void produce_backprojection(Producer &producer, const BackprojectOperands &from,
                                   const Item &item) {
  const Panel dy{&from.dy, item.row, kLeftBoxes, true, false};
  const Panel weight{&from.weight, item.col, kUnits / kBox, kDownKMajor, true};
#pragma unroll 1
  for (int step = 0; step < kHiddenSteps; step++) producer.load_step(step, dy, weight);
}

/* Recomputes G and U in the same kernel, so that they do not reach memory either. While the next
 * item's G and U are multiplied, this one's wait in registers and its dA in the warps' scratch. */
struct ActivateGradRecomputed {
  static constexpr int kUnits = kItemCols / 2;

  ProjectOperands project;
  BackprojectOperands backproject;
  tilemlp_pointwise out;
  Work<1> work;

  struct Epilogue {
    static constexpr int kSlices = Projection<kUnits>::kPatches;
    static constexpr bool kUnrolled = true;
    static_assert(kSlices * kPatchBytes <= kWarpScratchBytes);
    const tilemlp_pointwise &out;
    Projection<kUnits> projection{};
    Corner corner{};

    DEVICE void hold(const Consumer &consumer, const Item &item,
                     const Accumulators<kUnits> &value_grad) {
      __syncwarp();
#pragma unroll
      for (int patch = 0; patch < kSlices; patch++) {
        write_fragment(consumer.scratch() + (patch * kPatchBytes), round_patch(value_grad, patch));
      }
      __syncwarp();
      corner = Corner::of(consumer, item);
    }

    DEVICE void run_slice(const Consumer &consumer, int slice) {
      const uint32_t scratch = consumer.scratch() + (slice * kPatchBytes);
      const Chunk value_grad =
          bit_cast<Chunk>(read_swapped(scratch)); /* which frees that scratch */
      const Pre pre = projection.take(scratch);
      const Place here = corner.patch(slice);
      if (!here.inside(out.rows, out.units)) return;
      store_activation_grad<Aligned>(out, here.row, here.col, pre, value_grad);
    }
  };

  DEVICE void produce(Producer &producer, const Item &item) const {
    Projection<kUnits>::produce(producer, project, item);
    produce_backprojection<kUnits>(producer, backproject, item);
  }

  DEVICE void consume(Consumer &consumer, Mailbox &mailbox) const {
    Epilogue epilogue{out};
    while (const Item item = mailbox.receive()) {
      epilogue.projection.consume(consumer, project, item, epilogue);
      Accumulators<kUnits> value_grad;
      consumer.multiply<true, kDownKMajor>(value_grad, kHiddenSteps);
      epilogue.hold(consumer, item, value_grad);
    }
    consumer.drain(epilogue);
  }
};

/* Reads G and U from memory. They arrive in the warp's scratch several patches ahead of their use,
 * since there are no registers left to wait in. */
struct ActivateGradKept {
  static constexpr int kUnits = kItemCols;

  BackprojectOperands backproject;
  tilemlp_pointwise out;
  Work<1> work;

  struct Epilogue {
    static constexpr int kSlices = 2 * kUnits / kPatchCols;
    static constexpr bool kUnrolled = false;
    static constexpr int kAhead = kWarpScratchBytes / (kSides * kPatchBytes);
    const tilemlp_pointwise &out;
    Held<kSlices> held{};
    Corner corner{};

    static DEVICE uint32_t slot(const Consumer &consumer, unsigned patch, int side) {
      return consumer.scratch() + (((patch % kAhead * kSides) + side) * kPatchBytes);
    }

    /* Commits a group even if it is empty, so that a patch's group is always kAhead from the end.
     */
    DEVICE void fetch(const Consumer &consumer, int patch) const {
      const Place here = corner.patch(patch);
      if (patch < kSlices && here.inside(out.rows, out.units)) {
#pragma unroll
        for (int side = 0; side < kSides; side++) {
          ptx::copy_16_bytes_async(slot(consumer, patch, side) + (16 * ptx::lane()),
                                   Pre::address(out.pre, side, here.row, here.col));
        }
      }
      ptx::commit_copies();
    }

    DEVICE void hold(const Consumer &consumer, const Item &item,
                     const Accumulators<kUnits> &value_grad) {
#pragma unroll
      for (int patch = 0; patch < kSlices; patch++)
        held.fragments[patch] = round_patch(value_grad, patch);
      corner = Corner::of(consumer, item);
#pragma unroll
      for (int patch = 0; patch < kAhead; patch++) fetch(consumer, patch);
    }

    DEVICE void run_slice(const Consumer &consumer, int slice) {
      ptx::wait_for_copies<kAhead - 1>();
      Pre pre;
#pragma unroll
      for (int side = 0; side < kSides; side++) {
        pre.chunks[side] =
            bit_cast<Chunk>(ptx::load_shared(slot(consumer, slice, side) + (16 * ptx::lane())));
      }
      const Chunk value_grad = to_chunk(slot(consumer, slice, 0), held.take());
      __syncwarp();
      fetch(consumer, slice + kAhead);
      const Place here = corner.patch(slice);
      if (!here.inside(out.rows, out.units)) return;
      store_activation_grad<Aligned>(out, here.row, here.col, pre, value_grad);
    }
  };

  DEVICE void produce(Producer &producer, const Item &item) const {
    produce_backprojection<kUnits>(producer, backproject, item);
  }

  DEVICE void consume(Consumer &consumer, Mailbox &mailbox) const {
    Epilogue epilogue{out};
    while (const Item item = mailbox.receive()) {
      Accumulators<kUnits> value_grad;
      consumer.multiply<true, kDownKMajor>(value_grad, kHiddenSteps, epilogue);
      epilogue.hold(consumer, item, value_grad);
    }
    consumer.drain(epilogue);
  }
};

template <class Job>
const char *launch_activate_grad(const tilemlp_queue *queue, Job &job,
                                 const tilemlp_product *backproject,
                                 const tilemlp_pointwise *pointwise) {
  STEP(job.backproject.fill(queue, backproject));
  job.out = *pointwise;
  job.work.tilings[0] = Tiling::of(pointwise->rows, pointwise->units, Job::kUnits);
  return launch_job(queue, job);
}

inline const char *fused_activate_grad(const tilemlp_queue *queue, const tilemlp_product *project,
                                       const tilemlp_product *backproject,
                                       const tilemlp_pointwise *pointwise) {
  if (project && LAYER_KERNEL_FUSE_RECOMPUTE) {
    ActivateGradRecomputed job{};
    STEP(job.project.fill(queue, project));
    return launch_activate_grad(queue, job, backproject, pointwise);
  }
  if (project) {
    tilemlp_pointwise only_pre = *pointwise;
    only_pre.value.data = nullptr;
    STEP(fused_activate(queue, project, &only_pre));
  }
  ActivateGradKept job{};
  return launch_activate_grad(queue, job, backproject, pointwise);
}

} // namespace
