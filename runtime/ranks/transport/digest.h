/* Hashes of tensors on the host or the device. The host waits for the model's stream. */
#ifndef TILEMLP_RANKS_DIGEST_H
#define TILEMLP_RANKS_DIGEST_H

#include "ranks/transport/transport.h"

static inline uint64_t tilemlp_hash(uint64_t hash, uint64_t value) {
  const uint64_t spread = (hash + value + 1) * UINT64_C(0x9e3779b97f4a7c15);
  return spread ^ (spread >> 29);
}

uint64_t tilemlp_digest(tilemlp_transport *transport, const void *data, int64_t bytes);

typedef struct tilemlp_contents {
  uint64_t hash;
  bool uniform; /* the samples repeat one element, as a tensor of zeros or ones does */
} tilemlp_contents;

/* For a tensor that every rank is given. Each reads the same samples and its own share of the rest,
 * so together they see every byte, but none has to read a whole checkpoint. */
tilemlp_contents tilemlp_sample_contents(tilemlp_transport *transport, const void *data,
                                         int64_t count, tilemlp_dtype dtype);

#endif
