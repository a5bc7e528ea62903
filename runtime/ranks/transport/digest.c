#include "ranks/transport/digest.h"

#include "ranks/integers.h"
#include "ranks/transport/streams.h"

#include <string.h>

enum { SAMPLES = 8, SAMPLE_BYTES = 8192 };

/* Waits for the copies into the window, and hashes its first bytes. */
static uint64_t hash_window(tilemlp_transport *transport, uint64_t hash, int64_t bytes) {
  tilemlp_drain(transport, transport->config.stream);
  if (tilemlp_is_broken(transport)) return hash;
  uint64_t word = 0;
  memset(transport->window + bytes, 0, (size_t)(tilemlp_round_up(bytes, sizeof word) - bytes));
  for (int64_t at = 0; at < bytes; at += sizeof word) {
    memcpy(&word, transport->window + at, sizeof word);
    hash = tilemlp_hash(hash, word);
  }
  return hash;
}

uint64_t tilemlp_digest(tilemlp_transport *transport, const void *data, int64_t bytes) {
  uint64_t hash = 0;
  for (int64_t at = 0; at < bytes; at += TILEMLP_WINDOW_BYTES) {
    const int64_t part = tilemlp_min(TILEMLP_WINDOW_BYTES, bytes - at);
    tilemlp_copy_bytes(transport, transport->window, (const char *)data + at, part,
                       transport->config.stream);
    hash = hash_window(transport, hash, part);
  }
  return hash;
}

tilemlp_contents tilemlp_sample_contents(tilemlp_transport *transport, const void *data,
                                         int64_t count, tilemlp_dtype dtype) {
  const int64_t size = tilemlp_dtype_bytes(dtype);
  const int64_t bytes = count * size;
  const int64_t sampled = tilemlp_min(bytes, SAMPLES * SAMPLE_BYTES);
  const int64_t pitch = tilemlp_max(count / SAMPLES * size, SAMPLE_BYTES);
  for (int64_t at = 0; at < sampled; at += SAMPLE_BYTES) {
    tilemlp_copy_bytes(transport, transport->window + at,
                       (const char *)data + (at / SAMPLE_BYTES * pitch),
                       tilemlp_min(SAMPLE_BYTES, sampled - at), transport->config.stream);
  }
  tilemlp_contents contents = {.hash = hash_window(transport, 0, sampled)};
  contents.uniform =
      memcmp(transport->window, transport->window + size, (size_t)(sampled - size)) == 0;
  if (sampled == bytes) return contents;

  const int64_t share = tilemlp_ceil_div(bytes, transport->count);
  const int64_t first = tilemlp_min(bytes, transport->rank * share);
  contents.hash +=
      tilemlp_digest(transport, (const char *)data + first, tilemlp_min(share, bytes - first));
  return contents;
}
