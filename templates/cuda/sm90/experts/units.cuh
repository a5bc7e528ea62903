/* The kernels whose items are routed rows by units: the dense layer's, fed by other producers. */
#pragma once

#include "cuda/sm90/activate_grad.cuh"
#include "cuda/sm90/experts/producers.cuh"

#include <type_traits>

namespace {

template <class Dense> struct Routed : Dense {
  using Factor = typename Dense::Factor;
  static constexpr bool kGathers = true, kSumsRows = false;
  static constexpr bool kProjects = std::is_same_v<Factor, Projection>;
  static constexpr int kCols = Factor::kUnits,
                       kWeights = kProjects && LAYER_PROJECTIONS == 2 ? 2 : 1;

  CUtensorMap weights[kWeights];
  const Element *source; /* x or dy */

  DEVICE void gather(Gatherer &gatherer, const Item &item) const {
    gatherer.gather_across(this->work.routing, source, item);
  }

  DEVICE void produce(Producer &producer, const Item &item) const {
    const int col = kProjects ? Projection::first_col(item) : item.col;
    with_sharing(item, [&](bool common) {
      const auto weight = [&](int i) {
        constexpr int kBoxes = kItemCols / kWeights / kBox;
        return Panel{&weights[i], col, kBoxes, Factor::kWeightKMajor, common, item.expert};
      };
#pragma unroll 1
      for (int step = 0; step < kHiddenSteps; step++) {
        if constexpr (kWeights == 2) {
          producer.load_step(step, weight(0), weight(1));
        } else {
          producer.load_step(step, weight(0));
        }
      }
    });
  }
};

template <class Dense>
const char *launch_over_units(const tilemlp_queue *queue, const tilemlp_product *products,
                              const tilemlp_pointwise *pointwise) {
  using Job = Routed<Dense>;
  Job job{};
  for (int i = 0; i < Job::kWeights; i++) {
    TRY(map_weights(queue, products[i], 0, &job.weights[i]));
#if LAYER_BIAS
    if constexpr (Job::kProjects) {
      job.operands.biases[i] = static_cast<const Element *>(products[i].bias);
      job.operands.cols = static_cast<int>(products[i].sum.out.cols);
      job.operands.bias_stride = products[i].group.bias_stride;
    }
#endif
  }
  TRY(find_tokens(*products->group.routing, products->left[0], &job.source));
  job.out = *pointwise;
  const auto across = static_cast<int>(ceil_div<int64_t>(pointwise->units, Job::kCols));
  job.work = {*products->group.routing, 1, across, true, nullptr};
  return launch_job(queue, job);
}

} // namespace
