/* One rank's memory, its two streams and its communicators, with a record of what has failed.
 *
 * A rank that has failed still takes part in every collective, so that the others reach the next
 * meeting and hear why. Most functions therefore return nothing, and note their failures here. */
#ifndef TILEMLP_RANKS_TRANSPORT_H
#define TILEMLP_RANKS_TRANSPORT_H

#include "ranks/tilemlp_ranks.h"
#include "ranks/transport/device.h"

enum { TILEMLP_NAME_BYTES = 96, TILEMLP_WINDOW_BYTES = 1 << 20 };

typedef struct tilemlp_transport {
  tilemlp_ranks_config config; /* defaults filled in; fsdp only if there are ranks to shard over */
  const tilemlp_device_operations *device;
  int32_t rank, count; /* over both axes; the tensor axis is the inner one */
  void *own_stream, *fence;
  unsigned char *window; /* pinned, for the host to look at tensors through */

  tilemlp_status failure; /* the first since the last meeting */
  tilemlp_status broken;  /* the first that no meeting can follow */
} tilemlp_transport;

void tilemlp_open_transport(tilemlp_transport *transport, const tilemlp_ranks_config *config);
void tilemlp_close_transport(tilemlp_transport *transport);

/* ---- Failures ---- */

static inline bool tilemlp_has_failed(const tilemlp_transport *transport) {
  return transport->failure.code != TILEMLP_OK;
}

static inline bool tilemlp_is_broken(const tilemlp_transport *transport) {
  return transport->broken.code != TILEMLP_OK;
}

/* Keeps a failure for the next meeting, and returns it. */
tilemlp_status tilemlp_note(tilemlp_transport *transport, tilemlp_status status);

/* Likewise for one after which this rank cannot take part in collectives. */
tilemlp_status tilemlp_note_fatal(tilemlp_transport *transport, tilemlp_status status);

/* Notes a failure under the name of what it happened to. */
void tilemlp_blame(tilemlp_transport *transport, const char *name, tilemlp_status status);

/* Notes what a device operation returned. */
void tilemlp_check_device(tilemlp_transport *transport, const char *failure);

/* ---- Memory: having none is fatal, and gives NULL ---- */

/* Zeroed, on the host. */
void *tilemlp_allocate_host(tilemlp_transport *transport, size_t bytes);

/* Makes room for one more item in a list of `count` on the host. */
void *tilemlp_grow(tilemlp_transport *transport, void *list, int32_t count, size_t item_bytes);

/* On the device. NULL for no bytes. */
void *tilemlp_allocate(tilemlp_transport *transport, int64_t bytes, const char *name);
void tilemlp_free(tilemlp_transport *transport, void *memory);

#endif
