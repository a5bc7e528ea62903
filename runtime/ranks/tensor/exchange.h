/* The memory in which tiles pass between the ranks of the tensor axis: two slots, and then fp32
 * sums for the gradients that are narrower. */
#ifndef TILEMLP_RANKS_EXCHANGE_H
#define TILEMLP_RANKS_EXCHANGE_H

#include "ranks/core/splitter.h"

struct tilemlp_exchange {
  tilemlp_transport *transport;
  tilemlp_kinds *kinds;
  char *data;
  int64_t bytes;
  void *arrived[2]; /* events, by slot */
};

/* One tile's rows from all ranks. */
typedef struct tilemlp_slot {
  char *x, *dy;
  char *term; /* this rank's fp32 term of y or dx */
} tilemlp_slot;

typedef struct tilemlp_exchange_layout {
  tilemlp_slot slots[2];
  void *sums[TILEMLP_MAX_PARAMS]; /* NULL for a gradient that is fp32 itself, or is not wanted */
  int64_t bytes;
} tilemlp_exchange_layout;

tilemlp_exchange *tilemlp_create_exchange(tilemlp_transport *transport, tilemlp_kinds *kinds);
void tilemlp_destroy_exchange(tilemlp_exchange *exchange);

/* The tokens that one product sees when each rank brings `rows`. */
int64_t tilemlp_tile_tokens(const tilemlp_exchange *exchange, int64_t rows);

/* Enough for any of the MLPs. */
int64_t tilemlp_exchange_bytes(const tilemlp_exchange *exchange, int64_t rows);
void tilemlp_reserve_exchange(tilemlp_exchange *exchange, int64_t rows);

/* For rows that have been reserved. */
tilemlp_exchange_layout tilemlp_lay_out_exchange(const tilemlp_exchange *exchange,
                                                 const tilemlp_kind *kind, int64_t rows);

#endif
