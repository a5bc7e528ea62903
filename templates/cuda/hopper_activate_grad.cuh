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

  DEVICE Chunk take(const Consumer &consumer) {
    return to_chunk(consumer.scratch() + (kSides * kPatchBytes), held.take());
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
    Place place{};

    DEVICE void run_slice(const Consumer &consumer, int slice) {
      const Pre pre = projection.take(consumer);
      const Chunk value_grad = backprojection.take(consumer);
      const Place here = place.patch(slice);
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
      epilogue.place = Place::of(consumer, item);
    }
    consumer.drain(epilogue);
  }
};

/* Reads G and U from memory, one slice ahead of their use. */
struct ActivateGradKept {
  static constexpr int kUnits = kItemCols;

  BackprojectOperands backproject;
  tilemlp_pointwise out;
  Work<1> work;

  struct Epilogue {
    static constexpr int kUnroll = 1;
    const tilemlp_pointwise &out;
    Backprojection<kUnits> backprojection{};
    Place place{};
    Pre pre[2] = {};

    DEVICE void fetch(int slice, int lower) {
      const Place here = place.patch((2 * slice) + lower);
      if (slice == kSlices || !here.inside(out.rows, out.units)) return;
      pre[lower].load<Aligned>(out.pre, here.row, here.col);
    }

    DEVICE void run_slice(const Consumer &consumer, int slice) {
#pragma unroll
      for (int lower = 0; lower < 2; lower++) {
        const Chunk value_grad = backprojection.take(consumer);
        const Place here = place.patch((2 * slice) + lower);
        if (here.inside(out.rows, out.units)) {
          store_activation_grad<Aligned>(out, here.row, here.col, pre[lower], value_grad);
        }
      }
      fetch(slice + 1, 0);
      fetch(slice + 1, 1);
    }
  };

  DEVICE void produce(Producer &producer, const Item &item) const {
    Backprojection<kUnits>::produce(producer, backproject, item);
  }

  DEVICE void consume(Consumer &consumer, Mailbox &mailbox) const {
    Epilogue epilogue{out};
    while (const Item item = mailbox.receive()) {
      epilogue.backprojection.consume(consumer, epilogue);
      epilogue.place = Place::of(consumer, item);
      epilogue.fetch(0, 0);
      epilogue.fetch(0, 1);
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
