/* Eight neighbouring elements or bytes, for C and CUDA alike. A whole, aligned pack moves in one
 * access. Of any other, only the first `lanes` are touched, and the rest read as zero. */
#ifndef TILEMLP_RANKS_PACKS_H
#define TILEMLP_RANKS_PACKS_H

#include "ranks/quantize/coders.h"
#include "ranks/transport/floats.h"

#include <stdalign.h>

typedef struct tilemlp_floats {
  alignas(16) float lane[TILEMLP_PACK];
} tilemlp_floats;

typedef struct tilemlp_halves {
  alignas(16) uint16_t lane[TILEMLP_PACK];
} tilemlp_halves;

typedef struct tilemlp_bytes {
  alignas(8) uint8_t lane[TILEMLP_PACK];
} tilemlp_bytes;

/* Loops over a pack have a fixed length, so that on a GPU it stays in registers. */
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares i
#define TILEMLP_EACH_LANE(i) for (int i = 0; i < TILEMLP_PACK; i++)

/* Every buffer starts on 16 bytes. */
TILEMLP_INLINE bool tilemlp_is_whole_pack(int64_t index, int64_t lanes) {
  return lanes >= TILEMLP_PACK && index % TILEMLP_PACK == 0;
}

TILEMLP_INLINE tilemlp_floats tilemlp_load_floats(const void *data, tilemlp_dtype dtype,
                                                  int64_t index, int64_t lanes) {
  tilemlp_floats pack;
  if (!tilemlp_is_whole_pack(index, lanes)) {
    TILEMLP_EACH_LANE(i) pack.lane[i] = i < lanes ? tilemlp_load_float(data, dtype, index + i) : 0;
    return pack;
  }
  if (dtype == TILEMLP_FP32) return ((const tilemlp_floats *)data)[index / TILEMLP_PACK];
  const tilemlp_halves halves = ((const tilemlp_halves *)data)[index / TILEMLP_PACK];
  if (dtype == TILEMLP_BF16) {
    TILEMLP_EACH_LANE(i) pack.lane[i] = tilemlp_widen_half(halves.lane[i], TILEMLP_BF16);
  } else {
    TILEMLP_EACH_LANE(i) pack.lane[i] = tilemlp_widen_half(halves.lane[i], TILEMLP_FP16);
  }
  return pack;
}

TILEMLP_INLINE void tilemlp_store_floats(void *data, tilemlp_dtype dtype, int64_t index,
                                         int64_t lanes, tilemlp_floats pack) {
  if (!tilemlp_is_whole_pack(index, lanes)) {
    TILEMLP_EACH_LANE(i) {
      if (i < lanes) tilemlp_store_float(data, dtype, index + i, pack.lane[i]);
    }
    return;
  }
  if (dtype == TILEMLP_FP32) {
    ((tilemlp_floats *)data)[index / TILEMLP_PACK] = pack;
    return;
  }
  tilemlp_halves halves;
  if (dtype == TILEMLP_BF16) {
    TILEMLP_EACH_LANE(i) halves.lane[i] = tilemlp_narrow_half(pack.lane[i], TILEMLP_BF16);
  } else {
    TILEMLP_EACH_LANE(i) halves.lane[i] = tilemlp_narrow_half(pack.lane[i], TILEMLP_FP16);
  }
  ((tilemlp_halves *)data)[index / TILEMLP_PACK] = halves;
}

TILEMLP_INLINE tilemlp_bytes tilemlp_load_bytes(const uint8_t *data, int64_t index, int64_t lanes) {
  if (tilemlp_is_whole_pack(index, lanes)) return *(const tilemlp_bytes *)(data + index);
  tilemlp_bytes pack;
  TILEMLP_EACH_LANE(i) pack.lane[i] = i < lanes ? data[index + i] : 0;
  return pack;
}

TILEMLP_INLINE void tilemlp_store_bytes(uint8_t *data, int64_t index, int64_t lanes,
                                        tilemlp_bytes pack) {
  if (tilemlp_is_whole_pack(index, lanes)) {
    *(tilemlp_bytes *)(data + index) = pack;
    return;
  }
  TILEMLP_EACH_LANE(i) {
    if (i < lanes) data[index + i] = pack.lane[i];
  }
}

#endif
