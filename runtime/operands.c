/* Turns the program's views into pointers and strides, for one tile of one call. */
#include "tilemlp_internal.h"

/* A view's whole storage. */
typedef struct storage {
  const void *data;
  int64_t stride, element_bytes;
} storage;

/* A tile-sized window that starts at token `row` and unit `unit` of the storage. */
static tilemlp_matrix window(const tilemlp_call *call, const tilemlp_tile *tile,
                             const tilemlp_view *view, storage whole, int64_t row, int64_t unit) {
  const tilemlp_layer *layer = call->plan->context->layer;
  const int64_t offset = (tilemlp_axis_start(view->rows, row, unit) * whole.stride) +
                         tilemlp_axis_start(view->cols, row, unit);
  return (tilemlp_matrix){.data = whole.data ? (char *)whole.data + (offset * whole.element_bytes)
                                             : NULL,
                          .rows = tilemlp_extent(layer, view->rows, tile->rows, tile->units),
                          .cols = tilemlp_extent(layer, view->cols, tile->rows, tile->units),
                          .stride = whole.stride};
}

static tilemlp_matrix of_tokens(const tilemlp_call *call, const tilemlp_tile *tile,
                                const tilemlp_view *view, const void *data, tilemlp_dtype dtype) {
  const storage whole = {data, call->plan->context->layer->hidden, tilemlp_dtype_bytes(dtype)};
  return window(call, tile, view, whole, tile->row, 0);
}

static tilemlp_matrix of_param(const tilemlp_call *call, const tilemlp_tile *tile,
                               const tilemlp_view *view, const void *data, tilemlp_dtype dtype) {
  const tilemlp_context *context = call->plan->context;
  storage whole = {data, context->shapes[view->index].cols, tilemlp_dtype_bytes(dtype)};
  if (view->packing == TILEMLP_ODD_ROWS) {
    whole.data = (const char *)data + (whole.stride * whole.element_bytes);
  }
  if (view->packing == TILEMLP_EVEN_ROWS || view->packing == TILEMLP_ODD_ROWS) whole.stride *= 2;
  const int64_t first = view->packing == TILEMLP_SECOND_HALF ? context->intermediate : 0;
  return window(call, tile, view, whole, 0, first + tile->unit);
}

/* One of several buffers of `rows` x `units` that follow each other from `first`. */
static storage nth_buffer(const tilemlp_call *call, const tilemlp_view *view, const char *first,
                          int64_t rows, int64_t units) {
  const tilemlp_layer *layer = call->plan->context->layer;
  const int64_t stride = tilemlp_extent(layer, view->cols, 0, tilemlp_buffer_stride(units));
  const int64_t size = tilemlp_dtype_bytes(layer->dtype);
  return (storage){first + (view->index * rows * stride * size), stride, size};
}

static tilemlp_matrix of_buffer(const tilemlp_call *call, const tilemlp_tile *tile,
                                const tilemlp_view *view, int64_t offset) {
  const storage whole =
      nth_buffer(call, view, call->body + offset, call->buffer_rows, call->buffer_units);
  return window(call, tile, view, whole, tile->buffer_row, 0);
}

static tilemlp_matrix of_saved(const tilemlp_call *call, const tilemlp_tile *tile,
                               const tilemlp_view *view) {
  const storage whole = nth_buffer(call, view, call->args->saved, call->plan->kept_rows,
                                   call->plan->context->intermediate);
  return window(call, tile, view, whole, tile->row, tile->unit);
}

/* dG and dU overwrite G and U, unless those are kept, and A overwrites dA. */
tilemlp_matrix tilemlp_resolve(const tilemlp_call *call, const tilemlp_tile *tile,
                               const tilemlp_view *view) {
  const tilemlp_args *args = call->args;
  const tilemlp_plan_options *options = &call->plan->options;
  const tilemlp_dtype dtype = call->plan->context->layer->dtype;
  switch (view->source) {
  case TILEMLP_SOURCE_X:
    return of_tokens(call, tile, view, args->x, dtype);
  case TILEMLP_SOURCE_Y:
    return of_tokens(call, tile, view, args->y, options->partial ? TILEMLP_FP32 : dtype);
  case TILEMLP_SOURCE_DY:
    return of_tokens(call, tile, view, args->dy, dtype);
  case TILEMLP_SOURCE_DX:
    return of_tokens(call, tile, view, args->dx, options->dx);
  case TILEMLP_SOURCE_WEIGHT:
    return of_param(call, tile, view, args->weights[view->index], dtype);
  case TILEMLP_SOURCE_GRAD:
    return of_param(call, tile, view, args->grads[view->index], options->grads[view->index]);
  case TILEMLP_SOURCE_PRE:
    if (tile->row < call->plan->kept_rows) return of_saved(call, tile, view);
    return of_buffer(call, tile, view, 0);
  case TILEMLP_SOURCE_PRE_GRAD:
    return of_buffer(call, tile, view, 0);
  default:
    return of_buffer(call, tile, view, call->value_offset);
  }
}

tilemlp_matrix tilemlp_transpose_if(bool transpose, tilemlp_matrix matrix) {
  if (!transpose) return matrix;
  return (tilemlp_matrix){matrix.data,   matrix.cols, matrix.rows,
                          matrix.stride, true,        matrix.scales};
}

/* A factor, stored as it is, but seen with the axis `kept` down its rows or else across them. */
static tilemlp_matrix of_factor(const tilemlp_call *call, const tilemlp_tile *tile,
                                const tilemlp_view *view, tilemlp_axis kept, bool across) {
  if (call->plan->context->layer->fp8) {
    const tilemlp_axis depth = tilemlp_summed_axis(view, kept);
    return tilemlp_transpose_if(across, tilemlp_resolve_copy(call, tile, view, depth));
  }
  return tilemlp_transpose_if((view->rows == kept) == across, tilemlp_resolve(call, tile, view));
}

tilemlp_product tilemlp_resolve_step(const tilemlp_call *call, const tilemlp_tile *tile,
                                     const tilemlp_step *step) {
  const tilemlp_view *out = step->out;
  tilemlp_product product = {
      .sum = {.out = tilemlp_resolve(call, tile, out),
              .fp32 = call->plan->context->layer->dtype == TILEMLP_FP32 ||
                      (out->source == TILEMLP_SOURCE_Y && call->plan->options.partial)},
      .terms = tilemlp_term_count(step),
      .bias = step->bias ? tilemlp_resolve(call, tile, step->bias).data : NULL,
      .bias_scale = step->bias_scale};
  for (int i = 0; i < product.terms; i++) {
    product.left[i] = of_factor(call, tile, step->terms[i][0], out->rows, false);
    product.right[i] = of_factor(call, tile, step->terms[i][1], out->cols, true);
  }
  return product;
}

tilemlp_pointwise tilemlp_resolve_pointwise(const tilemlp_call *call, const tilemlp_tile *tile) {
  const tilemlp_context *context = call->plan->context;
  if (context->layer->fp8) return tilemlp_resolve_fp8_pointwise(call, tile);
  tilemlp_pointwise pointwise = {.rows = tile->rows, .units = tile->units};
  for (int i = 0; i < context->projections; i++) {
    pointwise.pre[i] = tilemlp_resolve(call, tile, context->project[i]->out);
    pointwise.pre_grad[i] = of_buffer(call, tile, context->project[i]->out, 0);
  }
  pointwise.value = tilemlp_resolve(call, tile, context->backproject->out);
  pointwise.value_grad = pointwise.value;
  return pointwise;
}

tilemlp_sum tilemlp_resolve_gradient(const tilemlp_call *call, const tilemlp_tile *tile,
                                     const tilemlp_step *step) {
  const bool is_dx = step->out->source == TILEMLP_SOURCE_DX;
  return (tilemlp_sum){.out = tilemlp_resolve(call, tile, step->out),
                       .fp32 = tilemlp_wanted(call->plan, step) == TILEMLP_FP32,
                       .add = is_dx ? call->args->add_dx : call->args->add_grads[step->out->index]};
}

tilemlp_matrix tilemlp_resolve_open_sum(const tilemlp_call *call, const tilemlp_tile *tile,
                                        const tilemlp_step *step) {
  const tilemlp_plan *plan = call->plan;
  const tilemlp_open_sum *sum = &plan->layout.sums[step - plan->context->layer->steps];
  const storage whole = {call->body + sum->offset,
                         tilemlp_open_shape(plan, &plan->schedule, step->out).cols, sum->bytes};
  if (plan->schedule.blocks_outer) return window(call, tile, step->out, whole, tile->row, 0);
  return window(call, tile, step->out, whole, 0, tile->unit);
}
