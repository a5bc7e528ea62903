#include "ranks/tensor/exchange.h"

#include "ranks/integers.h"
#include "ranks/transport/streams.h"

#include <stdlib.h>

enum { PART_ALIGNMENT = 256 };

tilemlp_exchange *tilemlp_create_exchange(tilemlp_transport *transport, tilemlp_kinds *kinds) {
  tilemlp_exchange *exchange = tilemlp_allocate_host(transport, sizeof *exchange);
  if (exchange) *exchange = (tilemlp_exchange){.transport = transport, .kinds = kinds};
  return exchange;
}

void tilemlp_destroy_exchange(tilemlp_exchange *exchange) {
  tilemlp_free(exchange->transport, exchange->data);
  exchange->transport->device->destroy_event(exchange->arrived[0]);
  exchange->transport->device->destroy_event(exchange->arrived[1]);
  free(exchange);
}

int64_t tilemlp_tile_tokens(const tilemlp_exchange *exchange, int64_t rows) {
  const tilemlp_ranks_config *config = &exchange->transport->config;
  return config->replicated_tokens ? rows : rows * config->tensor.ranks;
}

/* Takes room after the first `*used` bytes of `data`, which may be NULL. */
static char *take_part(char *data, int64_t *used, int64_t count, tilemlp_dtype dtype) {
  char *part = data ? data + *used : NULL;
  *used += tilemlp_round_up(count * tilemlp_dtype_bytes(dtype), PART_ALIGNMENT);
  return part;
}

static tilemlp_exchange_layout lay_out(const tilemlp_exchange *exchange, const tilemlp_kind *kind,
                                       int64_t rows, char *data) {
  const tilemlp_dtype dtype = kind->info.dtype;
  const int64_t count = tilemlp_tile_tokens(exchange, rows) * kind->info.hidden;
  tilemlp_exchange_layout layout = {0};
  for (tilemlp_slot *slot = layout.slots; slot < layout.slots + 2; slot++) {
    slot->x = take_part(data, &layout.bytes, count, dtype);
    slot->dy = take_part(data, &layout.bytes, count, dtype);
    slot->term = take_part(data, &layout.bytes, count, TILEMLP_FP32);
  }
  if (tilemlp_grad_dtype(&exchange->transport->config, dtype) == TILEMLP_FP32) return layout;
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    const tilemlp_shape shape = kind->info.shapes[i];
    if (shape.rows == 0 || kind->frozen[i]) continue;
    layout.sums[i] = take_part(data, &layout.bytes, shape.rows * shape.cols, TILEMLP_FP32);
  }
  return layout;
}

tilemlp_exchange_layout tilemlp_lay_out_exchange(const tilemlp_exchange *exchange,
                                                 const tilemlp_kind *kind, int64_t rows) {
  return lay_out(exchange, kind, rows, exchange->data);
}

int64_t tilemlp_exchange_bytes(const tilemlp_exchange *exchange, int64_t rows) {
  int64_t most = 0;
  for (int32_t i = 0; i < exchange->kinds->count; i++) {
    most = tilemlp_max(most, lay_out(exchange, &exchange->kinds->list[i], rows, NULL).bytes);
  }
  return most;
}

void tilemlp_reserve_exchange(tilemlp_exchange *exchange, int64_t rows) {
  tilemlp_transport *transport = exchange->transport;
  const int64_t bytes = tilemlp_exchange_bytes(exchange, rows);
  if (bytes <= exchange->bytes) return;

  /* Earlier micro-batches may still use the old memory, and cudaFree waits with no timeout. */
  if (exchange->data) {
    tilemlp_drain(transport, transport->config.stream);
    tilemlp_drain(transport, transport->config.collective_stream);
  }
  if (tilemlp_is_broken(transport)) return;
  tilemlp_free(transport, exchange->data);
  exchange->data = tilemlp_allocate(transport, bytes, "the tensor axis's tiles");
  exchange->bytes = exchange->data ? bytes : 0;
}
