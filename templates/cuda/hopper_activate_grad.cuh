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

template <int kUnits> struct Backprojection {
  static constexpr int kPatches = 2 * kUnits / kPatchCols;

  Held<kPatches> held;

  static DEVICE void produce(Producer &producer, const BackprojectOperands &from,
                             const Item &item) {
    const Panel dy{&from.dy, item.row, kLeftBoxes, true, false};
    const Panel weight{&from.weight, item.col, kUnits / kBox, kDownKMajor, true};
#pragma unroll 1
    for (int step = 0; step < kHiddenSteps; step++) producer.load_step(step, dy, weight);
  }

  /* Multiplies while `epilogue` runs, then holds the result. */
  template <class Epilogue> DEVICE void consume(Consumer &consumer, Epilogue &epilogue) {
    Accumulators<kUnits> sums;
    consumer.multiply<true, kDownKMajor>(sums, kHiddenSteps, epilogue);
#pragma unroll
    for (int patch = 0; patch < kPatches; patch++) held.fragments[patch] = round_patch(sums, patch);
  }
};

/* Recomputes G and U in the same kernel, so that they stay in registers too. All three are held
 * only during the next item's dA, whose accumulators are half as many as those of G and U. */
struct ActivateGradRecomputed {
  static constexpr int kUnits = kItemCols / 2;

  ProjectOperands project;
  BackprojectOperands backproject;
  tilemlp_pointwise out;
  Work<1> work;

  struct Epilogue {
    static constexpr int kUnroll = kSlices;
    static_assert(Projection<kUnits>::kPatches == kSlices);
    const tilemlp_pointwise &out;
    Projection<kUnits> projection{};
    Backprojection<kUnits> backprojection{};
    Corner corner{};

    DEVICE void run_slice(const Consumer &consumer, int slice) {
      const Pre pre = projection.take(consumer);
      const Chunk value_grad =
          to_chunk(consumer.scratch() + (kSides * kPatchBytes), backprojection.held.take());
      const Place here = corner.patch(slice);
      if (!here.inside(out.rows, out.units)) return;
      store_activation_grad<Aligned>(out, here.row, here.col, pre, value_grad);
    }
  };

  DEVICE void produce(Producer &producer, const Item &item) const {
    Backprojection<kUnits>::produce(producer, backproject, item);
    Projection<kUnits>::produce(producer, project, item);
  }

  DEVICE void consume(Consumer &consumer, Mailbox &mailbox) const {
    Epilogue epilogue{out};
    while (const Item item = mailbox.receive()) {
      epilogue.backprojection.consume(consumer, epilogue);
      epilogue.projection.consume(consumer, project, item, NoEpilogue{});
      epilogue.corner = Corner::of(consumer, item);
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
    static constexpr int kUnroll = 1;
    static constexpr int kAhead = kWarpScratchBytes / (kSides * kPatchBytes);
    const tilemlp_pointwise &out;
    Backprojection<kUnits> backprojection{};
    Corner corner{};

    static DEVICE uint32_t slot(const Consumer &consumer, unsigned patch, int side) {
      return consumer.scratch() + (((patch % kAhead * kSides) + side) * kPatchBytes);
    }

    /* Commits a group even if it is empty, so that a patch's group is always kAhead from the end.
     */
    DEVICE void fetch(const Consumer &consumer, int patch) const {
      const Place here = corner.patch(patch);
      if (patch < Backprojection<kUnits>::kPatches && here.inside(out.rows, out.units)) {
#pragma unroll
        for (int side = 0; side < kSides; side++) {
          ptx::copy_16_bytes_async(slot(consumer, patch, side) + (16 * ptx::lane()),
                                   Pre::address(out.pre, side, here.row, here.col));
        }
      }
      ptx::commit_copies();
    }

    DEVICE void start(const Consumer &consumer, const Item &item) {
      corner = Corner::of(consumer, item);
#pragma unroll
      for (int patch = 0; patch < kAhead; patch++) fetch(consumer, patch);
    }

    DEVICE void run_slice(const Consumer &consumer, int slice) {
#pragma unroll
      for (int lower = 0; lower < 2; lower++) {
        const int patch = (2 * slice) + lower;
        ptx::wait_for_copies<kAhead - 1>();
        Pre pre;
#pragma unroll
        for (int side = 0; side < kSides; side++) {
          pre.chunks[side] =
              bit_cast<Chunk>(ptx::load_shared(slot(consumer, patch, side) + (16 * ptx::lane())));
        }
        const Chunk value_grad = to_chunk(slot(consumer, patch, 0), backprojection.held.take());
        __syncwarp();
        fetch(consumer, patch + kAhead);
        const Place here = corner.patch(patch);
        if (!here.inside(out.rows, out.units)) continue;
        store_activation_grad<Aligned>(out, here.row, here.col, pre, value_grad);
      }
    }
  };

  DEVICE void produce(Producer &producer, const Item &item) const {
    Backprojection<kUnits>::produce(producer, backproject, item);
  }

  DEVICE void consume(Consumer &consumer, Mailbox &mailbox) const {
    Epilogue epilogue{out};
    while (const Item item = mailbox.receive()) {
      epilogue.backprojection.consume(consumer, epilogue);
      epilogue.start(consumer, item);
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
