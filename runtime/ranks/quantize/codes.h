/* Shards to E4M3 codes and scales, and back, for C and CUDA alike. The work is cut into items that
 * are independent of each other, so all that a device adds is a loop over them.
 *
 * A NaN or an infinity makes its scale a NaN, and the codes under that scale zero. */
#ifndef TILEMLP_RANKS_CODES_H
#define TILEMLP_RANKS_CODES_H

#include "ranks/quantize/packs.h"
#include "tilemlp_fp8.h"

#include <float.h>

enum { TILEMLP_E4M3_MAX_EXPONENT = 8, TILEMLP_E8M0_NAN = 0xff };

/* ---- Scales ---- */

/* Magnitudes are compared as bits, which puts a NaN above an infinity, so neither is lost. */
TILEMLP_INLINE uint32_t tilemlp_larger(uint32_t largest, float value) {
  const uint32_t size = tilemlp_float_bits(value) & 0x7fffffffU;
  return size > largest ? size : largest;
}

TILEMLP_INLINE uint32_t tilemlp_largest_in(uint32_t largest, tilemlp_floats pack) {
  TILEMLP_EACH_LANE(i) largest = tilemlp_larger(largest, pack.lane[i]);
  return largest;
}

/* Takes the largest magnitude on any rank to 448. Blocks have no such scale. */
TILEMLP_INLINE float tilemlp_tensor_scale(const tilemlp_coding *job) {
  if (job->scaling != TILEMLP_PER_TENSOR) return 1;
  uint32_t largest = 0;
  for (int32_t rank = 0; rank < job->ranks; rank++) {
    largest = tilemlp_larger(largest, tilemlp_bits_float(job->maxima[rank * job->maxima_pitch]));
  }
  if (largest >= 0x7f800000U) return tilemlp_bits_float(0x7fc00000U);
  const float scale = tilemlp_divide(tilemlp_bits_float(largest), TILEMLP_E4M3_MAX);
  return tilemlp_bits_float(tilemlp_larger(tilemlp_float_bits(FLT_MIN), scale));
}

/* OCP's rule is 2^(floor(log2 largest) - 8), and E8M0 has the bias of fp32's exponent field. */
TILEMLP_INLINE uint8_t tilemlp_block_exponent(uint32_t largest) {
  const int32_t exponent = (int32_t)(largest >> 23) - TILEMLP_E4M3_MAX_EXPONENT;
  if (largest >= 0x7f800000U) return TILEMLP_E8M0_NAN;
  return (uint8_t)(exponent > 0 ? exponent : 0);
}

/* The first code is an fp32 subnormal, and the last a NaN: both have the leading fraction bit. */
TILEMLP_INLINE float tilemlp_e8m0_to_float(uint32_t exponent) {
  const uint32_t fraction = exponent == 0 || exponent == TILEMLP_E8M0_NAN ? 1U << 22 : 0;
  return tilemlp_bits_float((exponent << 23) | fraction);
}

TILEMLP_INLINE tilemlp_floats tilemlp_all_lanes(float value) {
  tilemlp_floats pack;
  TILEMLP_EACH_LANE(i) pack.lane[i] = value;
  return pack;
}

TILEMLP_INLINE tilemlp_floats tilemlp_block_scales(tilemlp_bytes exponents) {
  tilemlp_floats scales;
  TILEMLP_EACH_LANE(i) scales.lane[i] = tilemlp_e8m0_to_float(exponents.lane[i]);
  return scales;
}

/* ---- A message: a shard's codes, then its scales ---- */

TILEMLP_INLINE uint8_t *tilemlp_scales_in(const tilemlp_coding *job, uint8_t *message) {
  return message + (job->rows * job->cols);
}

TILEMLP_INLINE int64_t tilemlp_per_row(const tilemlp_coding *job, int64_t width) {
  return (job->cols + width - 1) / width;
}

/* The pack that starts at (row, col), which may lie past the end of its row. */
TILEMLP_INLINE tilemlp_floats tilemlp_read_shard(const tilemlp_coding *job, int64_t row,
                                                 int64_t col) {
  return tilemlp_load_floats(job->values, job->dtype, (row * job->cols) + col, job->cols - col);
}

TILEMLP_INLINE void tilemlp_encode(const tilemlp_coding *job, int64_t row, int64_t col,
                                   tilemlp_floats scales) {
  const tilemlp_floats values = tilemlp_read_shard(job, row, col);
  tilemlp_bytes codes;
  TILEMLP_EACH_LANE(i) {
    const uint8_t code = tilemlp_float_to_e4m3(tilemlp_divide(values.lane[i], scales.lane[i]));
    codes.lane[i] = tilemlp_is_nan(scales.lane[i]) ? 0 : code;
  }
  tilemlp_store_bytes(job->messages, (row * job->cols) + col, job->cols - col, codes);
}

/* ---- Items: coders.h counts them ---- */

TILEMLP_INLINE uint32_t tilemlp_measure_item(const tilemlp_coding *job, int64_t item,
                                             uint32_t largest) {
  return tilemlp_largest_in(largest, tilemlp_read_shard(job, 0, item * TILEMLP_PACK));
}

TILEMLP_INLINE void tilemlp_quantize_pack(const tilemlp_coding *job, int64_t item, float scale) {
  if (item == 0) *(float *)tilemlp_scales_in(job, job->messages) = scale;
  tilemlp_encode(job, 0, item * TILEMLP_PACK, tilemlp_all_lanes(scale));
}

TILEMLP_INLINE void tilemlp_quantize_row_block(const tilemlp_coding *job, int64_t item) {
  const int64_t row = item / tilemlp_per_row(job, TILEMLP_BLOCK);
  const int64_t first = item % tilemlp_per_row(job, TILEMLP_BLOCK) * TILEMLP_BLOCK;
  uint32_t largest = 0;
  for (int64_t col = first; col < first + TILEMLP_BLOCK; col += TILEMLP_PACK) {
    largest = tilemlp_largest_in(largest, tilemlp_read_shard(job, row, col));
  }
  const uint8_t exponent = tilemlp_block_exponent(largest);
  tilemlp_scales_in(job, job->messages)[item] = exponent;
  for (int64_t col = first; col < first + TILEMLP_BLOCK; col += TILEMLP_PACK) {
    tilemlp_encode(job, row, col, tilemlp_all_lanes(tilemlp_e8m0_to_float(exponent)));
  }
}

/* Eight blocks side by side, so that memory is still read along its rows. */
TILEMLP_INLINE void tilemlp_quantize_column_blocks(const tilemlp_coding *job, int64_t item) {
  const int64_t block_row = item / tilemlp_per_row(job, TILEMLP_PACK);
  const int64_t col = item % tilemlp_per_row(job, TILEMLP_PACK) * TILEMLP_PACK;
  const int64_t first = block_row * TILEMLP_BLOCK;
  uint32_t largest[TILEMLP_PACK] = {0};
  for (int64_t row = first; row < first + TILEMLP_BLOCK; row++) {
    const tilemlp_floats values = tilemlp_read_shard(job, row, col);
    TILEMLP_EACH_LANE(i) largest[i] = tilemlp_larger(largest[i], values.lane[i]);
  }
  tilemlp_bytes exponents;
  TILEMLP_EACH_LANE(i) exponents.lane[i] = tilemlp_block_exponent(largest[i]);
  tilemlp_store_bytes(tilemlp_scales_in(job, job->messages), (block_row * job->cols) + col,
                      job->cols - col, exponents);
  const tilemlp_floats scales = tilemlp_block_scales(exponents);
  for (int64_t row = first; row < first + TILEMLP_BLOCK; row++) {
    tilemlp_encode(job, row, col, scales);
  }
}

TILEMLP_INLINE void tilemlp_quantize_item(const tilemlp_coding *job, int64_t item,
                                          float tensor_scale) {
  if (job->scaling == TILEMLP_PER_TENSOR) tilemlp_quantize_pack(job, item, tensor_scale);
  if (job->scaling == TILEMLP_ALONG_ROWS) tilemlp_quantize_row_block(job, item);
  if (job->scaling == TILEMLP_ALONG_COLS) tilemlp_quantize_column_blocks(job, item);
}

TILEMLP_INLINE tilemlp_floats tilemlp_read_scales(const tilemlp_coding *job, uint8_t *message,
                                                  int64_t row, int64_t col) {
  const uint8_t *scales = tilemlp_scales_in(job, message);
  if (job->scaling == TILEMLP_PER_TENSOR) return tilemlp_all_lanes(*(const float *)scales);
  if (job->scaling == TILEMLP_ALONG_ROWS) {
    const int64_t block = (row * tilemlp_per_row(job, TILEMLP_BLOCK)) + (col / TILEMLP_BLOCK);
    return tilemlp_all_lanes(tilemlp_e8m0_to_float(scales[block]));
  }
  return tilemlp_block_scales(
      tilemlp_load_bytes(scales, (row / TILEMLP_BLOCK * job->cols) + col, job->cols - col));
}

/* One pack of the whole weight. The shards' padding is left out. */
TILEMLP_INLINE void tilemlp_widen_item(const tilemlp_coding *job, int64_t item) {
  const int64_t whole_row = item / tilemlp_per_row(job, TILEMLP_PACK);
  const int64_t col = item % tilemlp_per_row(job, TILEMLP_PACK) * TILEMLP_PACK;
  const int64_t index = (whole_row * job->cols) + col;
  const int64_t lanes = job->cols - col < job->count - index ? job->cols - col : job->count - index;

  uint8_t *message = job->messages + (whole_row / job->rows * job->message_bytes);
  const int64_t row = whole_row % job->rows;
  const tilemlp_bytes codes = tilemlp_load_bytes(message, (row * job->cols) + col, lanes);
  tilemlp_floats values = tilemlp_read_scales(job, message, row, col);
  TILEMLP_EACH_LANE(i) {
    values.lane[i] = tilemlp_multiply(values.lane[i], tilemlp_e4m3_to_float(codes.lane[i]));
  }
  tilemlp_store_floats(job->values, job->dtype, index, lanes, values);
}

#endif
