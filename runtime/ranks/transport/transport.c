/* A transport's life, its memory and its record of failures. */
#include "ranks/transport/transport.h"

#include "ranks/status.h"

#include <inttypes.h>
#include <stdlib.h>

tilemlp_status tilemlp_note(tilemlp_transport *transport, tilemlp_status status) {
  if (!tilemlp_has_failed(transport)) transport->failure = status;
  return status;
}

tilemlp_status tilemlp_note_fatal(tilemlp_transport *transport, tilemlp_status status) {
  if (!tilemlp_is_broken(transport)) transport->broken = status;
  return tilemlp_note(transport, status);
}

void tilemlp_blame(tilemlp_transport *transport, const char *name, tilemlp_status status) {
  if (status.code == TILEMLP_OK) return;
  tilemlp_note(transport, tilemlp_error(status.code, "%s: %s", name, status.message));
}

void tilemlp_check_device(tilemlp_transport *transport, const char *failure) {
  if (!failure) return;
  tilemlp_note_fatal(transport, tilemlp_error(TILEMLP_DEVICE_ERROR, "the %s device failed: %s",
                                              transport->device->target, failure));
}

static void *checked_host(tilemlp_transport *transport, void *memory) {
  if (!memory)
    tilemlp_note_fatal(transport, tilemlp_error(TILEMLP_OUT_OF_MEMORY, "no host memory"));
  return memory;
}

void *tilemlp_allocate_host(tilemlp_transport *transport, size_t bytes) {
  return checked_host(transport, calloc(1, bytes ? bytes : 1));
}

void *tilemlp_grow(tilemlp_transport *transport, void *list, int32_t count, size_t item_bytes) {
  size_t capacity = 16;
  while (capacity <= (size_t)count) capacity *= 2;

  /* Asking for the same size again, as most calls do, costs next to nothing. */
  return checked_host(transport, realloc(list, capacity * item_bytes));
}

void *tilemlp_allocate(tilemlp_transport *transport, int64_t bytes, const char *name) {
  if (bytes == 0) return NULL;
  void *memory = transport->config.allocator.allocate(transport->config.allocator.state, bytes);
  if (!memory) {
    tilemlp_note_fatal(transport,
                       tilemlp_error(TILEMLP_OUT_OF_MEMORY,
                                     "cannot allocate %" PRId64 " bytes for %s", bytes, name));
  }
  return memory;
}

void tilemlp_free(tilemlp_transport *transport, void *memory) {
  if (memory) transport->config.allocator.free(transport->config.allocator.state, memory);
}

void tilemlp_open_transport(tilemlp_transport *transport, const tilemlp_ranks_config *config) {
  const tilemlp_device_operations *device = tilemlp_ranks_device();
  *transport =
      (tilemlp_transport){.config = *config,
                          .device = device,
                          .rank = (config->data.rank * config->tensor.ranks) + config->tensor.rank,
                          .count = config->data.ranks * config->tensor.ranks};
  if (!config->allocator.allocate) {
    transport->config.allocator = (tilemlp_allocator){NULL, device->allocate, device->free};
  }
  tilemlp_check_device(transport, device->open());
  if (!config->collective_stream) {
    tilemlp_check_device(transport, device->create_stream(&transport->own_stream));
    transport->config.collective_stream = transport->own_stream;
  }
  transport->window = device->allocate_pinned(TILEMLP_WINDOW_BYTES);
  if (!transport->window) tilemlp_check_device(transport, "no pinned host memory");
}

void tilemlp_close_transport(tilemlp_transport *transport) {
  transport->device->free_pinned(transport->window);
  transport->device->destroy_event(transport->fence);
  transport->device->destroy_stream(transport->own_stream);
}
