/* What adapters and NF4 weights add to a call: parameters in types of their own, and constants. */
#ifndef TILEMLP_CHECK_ADAPTERS_H
#define TILEMLP_CHECK_ADAPTERS_H

#include "check/transfer.h"

static void *upload_and_free(void *host, int64_t bytes) {
  void *device = device_allocate(bytes);
  device_copy(device, host, bytes);
  free(host);
  return device;
}

static void *upload_floats(const random_tensor *tensor, int64_t size) {
  float *floats = allocate_zeros(size, sizeof *floats);
  for (int64_t i = 0; i < size; i++) floats[i] = (float)value_at(tensor, i);
  return upload_and_free(floats, size * (int64_t)sizeof *floats);
}

static void *upload_codes(const random_tensor *tensor, int64_t size) {
  uint8_t *codes = allocate_zeros(size / 2, 1);
  for (int64_t i = 0; i < size; i++) {
    codes[i / 2] |= (uint8_t)(palette_entry(tensor, i) % NF4_CODES << (i % 2 ? 0 : 4));
  }
  return upload_and_free(codes, (size + 1) / 2);
}

static void *upload_param(window empty, const problem *inputs, int param, int64_t size) {
  const random_tensor *tensor = &inputs->params[param];
  if (tensor->nf4_size > 0) return upload_codes(tensor, size);
  if (LAYER_FP32_FACTORS && is_factor(param)) return upload_floats(tensor, size);
  return upload(empty, tensor, size, NULL);
}

/* As in a fine-tune: adapters leave the weights frozen. */
static tilemlp_dtype gradient_type(int param) {
  if (param <= TILEMLP_DOWN && (LAYER_ADAPTER || LAYER_NF4)) return TILEMLP_NONE;
  if (LAYER_FP32_FACTORS && is_factor(param)) return TILEMLP_FP32;
  return LAYER_DTYPE;
}

static comparison compare_floats(const float *device, int64_t size, const expectation *all) {
  float *floats = allocate_zeros(size, sizeof *floats);
  device_copy(floats, device, size * (int64_t)sizeof *floats);
  comparison found = {0};
  for (int64_t i = 0; i < size; i++) found.not_finite += !is_finite_float(&floats[i]);
  for (const expected_slice *slice = all->slices; slice < all->slices + all->count; slice++) {
    for (int64_t i = 0; i < slice->count; i++) {
      found.error_squared += pow(floats[slice->start + (i * slice->step)] - slice->values[i], 2);
      found.size_squared += pow(slice->values[i], 2);
    }
  }
  free(floats);
  return found;
}

#if LAYER_NF4
static const float *upload_series(const random_tensor *tensor, int64_t count,
                                  float (*term)(const random_tensor *, int64_t)) {
  float *floats = allocate_zeros(count, sizeof *floats);
  for (int64_t i = 0; i < count; i++) floats[i] = term(tensor, i);
  return upload_and_free(floats, count * (int64_t)sizeof *floats);
}

static float scale_of_block(const random_tensor *tensor, int64_t block) {
  return nf4_scale(tensor, nf4_scale_entry(tensor, block));
}

static tilemlp_nf4_scales upload_scales(const random_tensor *tensor, int64_t size, bool nested) {
  const int64_t blocks = (size + NF4_BLOCK - 1) / NF4_BLOCK;
  tilemlp_nf4_scales scales = {.block = NF4_BLOCK};
  if (!nested) {
    scales.absmax = upload_series(tensor, blocks, scale_of_block);
    return scales;
  }
  uint8_t *bytes = allocate_zeros(blocks, 1);
  for (int64_t i = 0; i < blocks; i++) bytes[i] = (uint8_t)nf4_scale_entry(tensor, i);
  scales.absmax = upload_and_free(bytes, blocks);
  scales.nested_block = NF4_GROUP;
  scales.nested_absmax = upload_series(tensor, (blocks / NF4_GROUP) + 1, nf4_group_scale);
  scales.nested_code = upload_series(tensor, NF4_GROUP, nf4_byte_level);
  scales.offset = upload_series(tensor, 1, nf4_offset);
  return scales;
}
#endif

/* Down has plain scales and the other weights double quantisation, so that both are checked. */
static void give_constants(tilemlp_args *args, const problem *inputs, const tilemlp_shape *shapes) {
  (void)args, (void)inputs, (void)shapes;
#if LAYER_ADAPTER
  static const tilemlp_adapter_args adapter = {
      .scales = {ADAPTER_SCALE, ADAPTER_SCALE, ADAPTER_SCALE, ADAPTER_SCALE}};
  args->adapter = &adapter;
#endif
#if LAYER_NF4
  tilemlp_nf4_args *nf4 = allocate_zeros(1, sizeof *nf4);
  for (int weight = 0; weight <= TILEMLP_DOWN; weight++) {
    const int64_t size = shapes[weight].rows * shapes[weight].cols;
    if (size == 0) continue;
    nf4->scales[weight] = upload_scales(&inputs->params[weight], size, weight != TILEMLP_DOWN);
  }
  args->nf4 = nf4;
#endif
}

static void free_constants(const tilemlp_args *args) {
  (void)args;
#if LAYER_NF4
  for (int weight = 0; weight <= TILEMLP_DOWN; weight++) {
    const tilemlp_nf4_scales *its = &args->nf4->scales[weight];
    const void *parts[] = {its->absmax, its->nested_absmax, its->nested_code, its->offset};
    for (int i = 0; i < 4; i++) device_free((void *)parts[i]);
  }
  free((void *)args->nf4);
#endif
}

#endif
