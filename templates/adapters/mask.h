/* What dropout drops, for C and CUDA alike.
 *
 * A mask is never stored. It is a hash of the seed, the weight, the token and the column, so every
 * kernel that meets an element finds the same answer, whatever the tiles. A row's key is hashed
 * once, and a cheaper hash of it gives 16 bits to each of two neighbouring columns. */
#ifndef TILEMLP_ADAPTERS_MASK_H
#define TILEMLP_ADAPTERS_MASK_H

#include "bundle/kernels.h"
#include "tilemlp_carry.h"

/* The mask of the part that starts at element (row, col). It runs on the host. */
static inline tilemlp_mask mask_from(tilemlp_mask mask, int64_t row, int64_t col) {
  mask.token += (uint64_t)row;
  mask.col += (uint32_t)col;
  return mask;
}

/* One step of SplitMix64. */
TILEMLP_INLINE uint64_t mask_mix(uint64_t bits) {
  bits += 0x9e3779b97f4a7c15U;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9U;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebU;
  return bits ^ (bits >> 31);
}

TILEMLP_INLINE uint64_t mask_key(const tilemlp_mask *mask, int64_t row) {
  const uint64_t seed = mask->seed + (mask->seed_offset ? *mask->seed_offset : 0);
  return mask_mix(mask_mix(seed) + ((mask->token + (uint64_t)row) * 4) + mask->weight);
}

/* The low half is for column 2 * pair of the whole input, and the high half for the next. */
TILEMLP_INLINE uint32_t mask_bits(uint64_t key, uint32_t pair) {
  uint32_t bits = (uint32_t)key + (pair * 0x9e3779b9U);
  bits = (bits ^ (bits >> 16)) * 0x21f0aaadU;
  bits = (bits ^ (bits >> 15) ^ (uint32_t)(key >> 32)) * 0x735a2d97U;
  return bits ^ (bits >> 15);
}

/* `col` counts from the mask's own first column. */
TILEMLP_INLINE bool mask_drops(const tilemlp_mask *mask, uint64_t key, int64_t col) {
  const uint32_t column = mask->col + (uint32_t)col;
  return ((mask_bits(key, column / 2) >> (column % 2 * 16)) & 0xffffU) < mask->threshold;
}

#endif
