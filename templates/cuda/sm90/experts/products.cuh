/* Gives each of the experts' products to its kernel, and loads those kernels. */
#pragma once

#include "cuda/sm90/experts/gradients.cuh"
#include "cuda/sm90/experts/rows.cuh"
#include "cuda/sm90/experts/units.cuh"

namespace {

/* No product reads another's result. So only the first kernel waits for the one before it, and
 * each of the others fills the last wave of its own. */
inline const char *multiply_on_hopper(const tilemlp_queue *queue, const tilemlp_product *products,
                                      int count) {
  for (int done = 0, together = 1; done < count; done += together) {
    const tilemlp_product *next = products + done;
    const tilemlp_group &group = next->group;
    const bool waits = done == 0;

    /* The gate's and the up weight's gradients both gather x, and share it in L2. */
    const bool has_twin = done + 1 < count && next[1].group.gathers_left == group.gathers_left &&
                          next[1].group.gathers_right == group.gathers_right;
    together = has_twin && (group.gathers_left || group.gathers_right) ? 2 : 1;
    if (group.gathers_left) {
      TRY(WeightGradients<false>::start(queue, next, together, waits));
    } else if (group.gathers_right) {
      TRY(WeightGradients<true>::start(queue, next, together, waits));
    } else if (next->right[0].transposed) {
      TRY(RoutedRows<true>::start(queue, *next, waits));
    } else {
      TRY(RoutedRows<false>::start(queue, *next, waits));
    }
  }
  return nullptr;
}

inline const char *load_routed_jobs() {
  TRY(load_job<Routed<Activate>>());
  TRY(load_job<Routed<ActivateGrad<true>>>());
  TRY(load_job<Routed<ActivateGrad<false>>>());
  TRY(load_job<Routed<Backproject>>());
  TRY(load_job<WeightGradients<true>>());
  TRY(load_job<WeightGradients<false>>());
  TRY(load_job<RoutedRows<true>>());
  return load_job<RoutedRows<false>>();
}

} // namespace
