/* Inputs to the device and results back, a window at a time. Results are compared on the way. */
#ifndef TILEMLP_CHECK_TRANSFER_H
#define TILEMLP_CHECK_TRANSFER_H

#include "check/device.h"
#include "check/reference.h"

enum { WINDOW_ELEMENTS = 1 << 24 };

/* Elements [start, start + count) of some tensor, on the host. */
typedef struct window {
  encoded *bits; /* room for WINDOW_ELEMENTS */
  int64_t start, count;
} window;

/* Moves on through a tensor of `size` elements; false after its end. */
static bool advance(window *view, int64_t size) {
  view->start += view->count;
  view->count = clamp(size - view->start, 0, WINDOW_ELEMENTS);
  return view->count > 0;
}

typedef struct draw_job {
  window view;
  const random_tensor *tensor;
  const bool *zero_rows;
} draw_job;

static void draw_window(const share *part) {
  const draw_job job = *(const draw_job *)part->job;
  for (int64_t i = part->begin; i < part->end; i++) {
    const int64_t index = job.view.start + i;
    const bool zero = job.zero_rows && job.zero_rows[index / HIDDEN];
    job.view.bits[i] = zero ? 0 : job.tensor->bits[palette_entry(job.tensor, index)];
  }
}

/* `zero_rows` may be NULL. */
static void *upload(window empty, const random_tensor *tensor, int64_t size,
                    const bool *zero_rows) {
  encoded *device = device_allocate(size * ENCODED_BYTES);
  draw_job job = {empty, tensor, zero_rows};
  while (advance(&job.view, size)) {
    in_parallel(draw_window, &job, job.view.count);
    device_copy(device + job.view.start, job.view.bits, job.view.count * ENCODED_BYTES);
  }
  return device;
}

/* What elements start, start + step, ... of a result should be. */
typedef struct expected_slice {
  int64_t start, step, count;
  const double *values;
} expected_slice;

typedef struct expectation {
  int count;
  expected_slice slices[2 * MAX_SAMPLES]; /* one tensor may hold both gate and up */
  double least_size_squared;              /* that its error is to be measured against */
} expectation;

static void expect(expectation *all, expected_slice slice) { all->slices[all->count++] = slice; }

/* Unlike fmax, it keeps a NaN. */
static double at_least(double size_squared, const expectation *all) {
  return size_squared < all->least_size_squared ? all->least_size_squared : size_squared;
}

static expectation expect_rows(const reference *exact, bool backward) {
  expectation all = {0};
  for (int64_t i = 0; i < exact->tokens.count; i++) {
    const token_rows *rows = &exact->token_results[i];
    expect(&all, (expected_slice){exact->tokens.indices[i] * HIDDEN, 1, HIDDEN,
                                  backward ? rows->backward : rows->forward});
  }
  return all;
}

static expectation expect_factor_gradient(const reference *exact, tilemlp_param param) {
  expectation all = {0};
  for (role r = FIRST_ROLE; r < ROLES; r++) {
    const adapter_place whole = adapter_of(r, 0);
    if (whole.shared == param && (r != GATE || adapter_of(UP, 0).shared != param)) {
      all.least_size_squared = exact->least_size_squared[r];
      for (int64_t k = 0; k < whole.rank; k++) {
        expect(&all, (expected_slice){k * whole.shared_by_rank, whole.shared_by_hidden, HIDDEN,
                                      exact->shared_grads[r][k]});
      }
    }
    if (whole.own != param || (r == GATE && LAYER_TIE_GATE)) continue;
    for (int64_t i = 0; i < exact->units.count; i++) {
      const adapter_place at = adapter_of(r, exact->units.indices[i]);
      expect(&all, (expected_slice){at.start, at.step, at.rank, exact->unit_grads[i].own[r]});
    }
  }
  return all;
}

static expectation expect_gradient(const reference *exact, tilemlp_param param) {
  if (is_factor(param)) return expect_factor_gradient(exact, param);
  expectation all = {0};
  if (param == TILEMLP_DOWN_BIAS) {
    expect(&all, (expected_slice){0, 1, EXPERTS * HIDDEN, (double *)exact->down_bias_grad});
  }
  for (role r = FIRST_ROLE; r < ROLES; r++) {
    if (owner_of(r) != r) continue;
    for (int64_t i = 0; i < exact->units.count; i++) {
      const place at = place_of(r, exact->units.indices[i]);
      const unit_slices *grads = &exact->unit_grads[i];
      if (at.weight == param) {
        expect(&all, (expected_slice){at.start, at.step, HIDDEN, grads->weights[r]});
      } else if (r != DOWN && at.bias == param) {
        expect(&all, (expected_slice){at.bias_index, 1, 1, &grads->biases[r]});
      }
    }
  }
  return all;
}

typedef struct comparison {
  window view;
  int64_t not_finite;                 /* in the whole result */
  double error_squared, size_squared; /* over the expected slices */
} comparison;

static void count_not_finite(const share *part) {
  comparison *found = part->job;
  int32_t count = 0;
  for (int64_t i = part->begin; i < part->end; i++) count += !is_finite(found->view.bits[i]);
  pthread_mutex_lock(part->lock);
  found->not_finite += count;
  pthread_mutex_unlock(part->lock);
}

static void compare_slice(comparison *found, const expected_slice *slice) {
  for (int64_t i = 0; i < slice->count; i++) {
    const int64_t at = slice->start + (i * slice->step) - found->view.start;
    if (at < 0 || at >= found->view.count) continue;
    const double error = decode(found->view.bits[at]) - slice->values[i];
    found->error_squared += error * error;
    found->size_squared += slice->values[i] * slice->values[i];
  }
}

static comparison compare(window empty, const encoded *device, int64_t size,
                          const expectation *all) {
  comparison found = {.view = empty};
  while (advance(&found.view, size)) {
    device_copy(found.view.bits, device + found.view.start, found.view.count * ENCODED_BYTES);
    in_parallel(count_not_finite, &found, found.view.count);
    for (int i = 0; i < all->count; i++) compare_slice(&found, &all->slices[i]);
  }
  return found;
}

#endif
