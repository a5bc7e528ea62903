#include "support/nf4.h"

#include "support/device.h"
#include "support/numbers.h"

static const float levels[] = {-1.0F,         -0.696192801F, -0.525073051F,  -0.394917488F,
                               -0.284441382F, -0.18477343F,  -0.0910500363F, 0.0F,
                               0.0795802996F, 0.160930201F,  0.246112302F,   0.337915242F,
                               0.440709829F,  0.562617004F,  0.722956836F,   1.0F};

static uint8_t *draw_bytes(int64_t count, uint64_t stream) {
  uint8_t *bytes = allocate(count, 1);
  for (int64_t i = 0; i < count; ++i) bytes[i] = (uint8_t)(random_bits(stream, i) >> 56);
  return bytes;
}

static void draw_floats(nf4_weight *weight, int part, int64_t count, double mean, double deviation,
                        uint64_t stream) {
  float *floats = weight->parts[part] = allocate(count, sizeof *floats);
  weight->bytes[part] = 4 * count;
  for (int64_t i = 0; i < count; ++i) {
    floats[i] = (float)(mean + deviation * random_value(stream + (1 + part) * 100000ULL, i));
  }
}

nf4_weight nf4_draw(int64_t count, double deviation, bool nested, uint64_t stream) {
  const int64_t blocks = (count + 63) / 64;
  const double size = 1.9 * deviation;
  nf4_weight weight = {.codes = draw_bytes((count + 1) / 2, stream)};
  if (!nested) {
    draw_floats(&weight, ABSMAX, blocks, size, size / 4, stream);
    return weight;
  }
  weight.parts[ABSMAX] = draw_bytes(blocks, stream + 100000);
  weight.bytes[ABSMAX] = blocks;
  draw_floats(&weight, NESTED_ABSMAX, (blocks + 255) / 256, size / 2, size / 8, stream);
  draw_floats(&weight, NESTED_CODE, 256, 0, 0.5, stream);
  draw_floats(&weight, OFFSET, 1, size, 0, stream);
  return weight;
}

void nf4_free(nf4_weight *weight) {
  free(weight->codes);
  for (int part = 0; part < NF4_PARTS; ++part) free(weight->parts[part]);
}

static float float_in(const nf4_weight *weight, int part, int64_t index) {
  return ((const float *)weight->parts[part])[index];
}

float nf4_value(const nf4_weight *weight, int64_t index) {
  const uint8_t pair = weight->codes[index / 2];
  const float level = levels[index % 2 == 0 ? pair / 16 : pair % 16];
  if (!weight->parts[OFFSET]) return level * float_in(weight, ABSMAX, index / 64);
  const uint8_t byte = ((const uint8_t *)weight->parts[ABSMAX])[index / 64];
  const volatile float unfused =
      float_in(weight, NESTED_CODE, byte) * float_in(weight, NESTED_ABSMAX, index / 64 / 256);
  return level * (unfused + float_in(weight, OFFSET, 0));
}

tilemlp_nf4_scales nf4_upload(const nf4_weight *weight, buffer *parts) {
  for (int part = 0; part < NF4_PARTS && weight->parts[part]; ++part) {
    parts[part] = buffer_new(weight->bytes[part], 0);
    device_upload(parts[part].data, weight->parts[part], weight->bytes[part]);
  }
  return (tilemlp_nf4_scales){.block = 64,
                              .absmax = parts[ABSMAX].data,
                              .nested_block = weight->parts[OFFSET] ? 256 : 0,
                              .nested_absmax = (const float *)parts[NESTED_ABSMAX].data,
                              .nested_code = (const float *)parts[NESTED_CODE].data,
                              .offset = (const float *)parts[OFFSET].data};
}
