/* Forward's fused kernel: A = f(X Wg^T, X Wu^T). G and U reach memory only if they are kept. */
#pragma once

#include "hopper_project.cuh"

namespace {

struct Activate {
  static constexpr int kUnits = kItemCols / kSides;

  ProjectOperands project;
  tilemlp_pointwise out;
  Work<1> work;

  struct Epilogue {
    static constexpr int kSlices = Projection<kUnits>::kPatches;
    static constexpr bool kUnrolled = true;
    const tilemlp_pointwise &out;
    Projection<kUnits> projection{};
    Corner corner{};

    DEVICE void run_slice(const Consumer &consumer, int slice) {
      const Pre pre = projection.take(consumer.scratch());
      const Place here = corner.patch(slice);
      if (!here.inside(out.rows, out.units)) return;
      if (out.pre[0].data) pre.store<Aligned>(out.pre, here.row, here.col);
      if (out.value.data) store_activation<Aligned>(out, here.row, here.col, pre);
    }
  };

  DEVICE void produce(Producer &producer, const Item &item) const {
    Projection<kUnits>::produce(producer, project, item);
  }

  DEVICE void consume(Consumer &consumer, Mailbox &mailbox) const {
    Epilogue epilogue{out};
    while (const Item item = mailbox.receive()) {
      epilogue.projection.consume(consumer, project, item, epilogue);
      epilogue.corner = Corner::of(consumer, item);
    }
    consumer.drain(epilogue);
  }
};

inline const char *fused_activate(const tilemlp_queue *queue, const tilemlp_product *project,
                                  const tilemlp_pointwise *pointwise) {
  Activate job{};
  STEP(job.project.fill(queue, project));
  job.out = *pointwise;
  job.work.tilings[0] = Tiling::of(pointwise->rows, pointwise->units, Activate::kUnits);
  return launch_job(queue, job);
}

} // namespace
