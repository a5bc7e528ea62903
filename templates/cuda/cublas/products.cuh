/* Products through cuBLAS, for any card, type and alignment. */
#pragma once

#include "cuda/cublas/lanes.cuh"

#if LAYER_BIAS
#include "cuda/cublas/bias.cuh"
#endif
#if LAYER_ADAPTER
#include "cuda/cublas/thin_terms.cuh"
#endif

namespace {

/* out (+)= the part of a product that starts at (row, col). */
inline const char *add_terms(const tilemlp_queue *queue, const tilemlp_product &product,
                             int64_t row, int64_t col, const tilemlp_matrix &out, bool fp32,
                             bool add) {
#if LAYER_ADAPTER
  for (int i = 0; i < TILEMLP_MAX_TERMS && product.thin[i].low.data; i++, add = true) {
    TRY(add_thin_term(queue, product.thin[i], row, col, {out, fp32, add, false, false, {}, 0}));
  }
#endif
  for (int i = 0; i < product.terms; i++) {
    for (int64_t done = 0, depth = 0; done < product.left[i].cols; done += depth, add = true) {
      depth = safe_depth(product.left[i].cols - done);
      TRY(gemm(state_of(queue), part_of(product.left[i], row, out.rows, done, depth),
               part_of(product.right[i], done, depth, col, out.cols), out, fp32, add));
    }
  }
  return nullptr;
}

/* Gives cuBLAS a queue's stream, and up to `bytes` at the start of its staging as a workspace. */
inline const char *lend_staging(const tilemlp_queue *queue, int64_t &bytes) {
  const State &state = state_of(queue);
  bytes = std::clamp(bytes - (bytes % kCublasBytes), kCublasBytes, state.advised_workspace);
  TRY(cublasSetStream(state.cublas, static_cast<cudaStream_t>(queue->stream)));
  return why_failed(cublasSetWorkspace(state.cublas, queue->staging, bytes));
}

/* The squarest of the panels, of at most `room` elements, that cover `out` in the fewest steps. */
inline tilemlp_shape panel_for(const tilemlp_matrix &out, int64_t room) {
  const int64_t step = room < (1 << 17) ? 32 : 256;
  std::pair<int64_t, tilemlp_shape> best{INT64_MAX, {}};
  for (int64_t cols = step; cols < out.cols + step && cols * step <= 2 * room; cols += step) {
    const int64_t rows = std::min(2 * room / cols / step, ceil_div(2 * out.rows, step)) * step / 2;
    const int64_t cost = (ceil_div(out.rows, rows) * ceil_div(out.cols, cols) * room) + rows + cols;
    if (cost < best.first) best = {cost, {rows, cols}};
  }
  return best.second;
}

/* Panels lie after cuBLAS's workspace. They are whole waves, so that no multiprocessor idles. */
inline const char *multiply_in_panels(Lanes &lanes, const tilemlp_product &product) {
  const tilemlp_matrix &out = product.sum.out;
  const int64_t room = (lanes.queues->staging_bytes - kCublasBytes) / kFloatBytes;
  const auto [height, width] = panel_for(out, room - (room < lanes.wave ? 0 : room % lanes.wave));
  for (int64_t row = 0; row < out.rows; row += height) {
    for (int64_t col = 0; col < out.cols; col += width) {
      const tilemlp_queue *queue = lanes.next();
      int64_t lent = queue->staging_bytes - (height * width * kFloatBytes);
      TRY(lend_staging(queue, lent));
      Addend panel{{static_cast<char *>(queue->staging) + lent, std::min(height, out.rows - row),
                    std::min(width, out.cols - col), width, false}};
      tilemlp_sum sum = product.sum;
      sum.out = part_of(out, row, panel.matrix.rows, col, panel.matrix.cols);
      if (sum.carry) sum.carry += (row * sum.carry_stride) + col;
#if LAYER_BIAS
      if (product.bias) panel.bias = static_cast<const Element *>(product.bias) + col;
      panel.bias_scale = product.bias_scale;
#endif
      TRY(add_terms(queue, product, row, col, panel.matrix, true, false));
      TRY(merge(queue, sum, panel));
    }
  }
  return nullptr;
}

/* cuBLAS knows no carry, and rounds a 16-bit result in every call. */
inline bool needs_panels(const tilemlp_product &product) {
  if (product.sum.fp32) return false;
#if LAYER_ADAPTER
  /* A thin term waits in the result, where it would be rounded together with what is there. */
  if (product.thin[0].low.data && product.sum.add) return true;
#if LAYER_BIAS
  if (product.thin[0].low.data && product.bias) return true;
#endif
#endif
  const int64_t depth = product.left[0].cols;
  return product.terms > 1 || safe_depth(depth) < depth || product.sum.carry;
}

inline const char *multiply_one(Lanes &lanes, const tilemlp_product &product) {
  if (needs_panels(product)) return multiply_in_panels(lanes, product);
  const tilemlp_queue *queue = lanes.next();
  int64_t lent = queue->staging_bytes;
  TRY(lend_staging(queue, lent));
#if LAYER_BIAS
  const tilemlp_sum &sum = product.sum;
  if (product.bias && sum.fp32) {
    TRY(merge(queue, sum, {{}, static_cast<const Element *>(product.bias), product.bias_scale}));
    return add_terms(queue, product, 0, 0, sum.out, true, true);
  }
  if (product.bias) {
    BiasedProduct biased;
    return biased.choose(queue, product) ? biased.multiply(queue, product)
                                         : multiply_in_panels(lanes, product);
  }
#endif
  return add_terms(queue, product, 0, 0, product.sum.out, product.sum.fp32, product.sum.add);
}

/* The caller's stream waits for the second lane even after a failure, since it uses the staging. */
inline const char *multiply_by_library(const tilemlp_queue *queue, const tilemlp_product *products,
                                       int count) {
  Lanes lanes{{*queue, *queue}};
  const bool has_panels = std::count_if(products, products + count, needs_panels) > 0;
  const bool starts_large =
      count > 1 && products->sum.out.rows * products->sum.out.cols > lanes.wave;
  if (has_panels || starts_large)
    TRY(lanes.fork(has_panels ? lanes.wave : kCublasBytes / kFloatBytes));
  const char *stopped = nullptr;
  for (int i = 0; i < count && !stopped; i++) stopped = multiply_one(lanes, products[i]);
  TRY(lanes.catch_up(0));
  return stopped;
}

} // namespace
