/* What the core asks of tensor/, which splits an MLP's units over the ranks of the tensor axis. It
 * is a table, so that a trainer without that axis links none of that code. */
#ifndef TILEMLP_RANKS_SPLITTER_H
#define TILEMLP_RANKS_SPLITTER_H

#include "ranks/core/kinds.h"

/* A tensor rank's part of a tensor: `runs` runs of `run` elements, `pitch` apart. */
typedef struct tilemlp_slice {
  int64_t start, run, pitch, runs;
  bool split; /* otherwise every tensor rank has all of it */
} tilemlp_slice;

/* What a rank asks of the tensor axis's tiles. */
typedef struct tilemlp_demand {
  int64_t tokens, most_rows, least_tiles;
} tilemlp_demand;

/* What they agree on. Each rank brings `rows` rows to each tile. */
typedef struct tilemlp_tiles {
  int64_t count, rows;
} tilemlp_tiles;

/* One pass of one MLP. The weights and gradients in `args` are this rank's slices. */
typedef struct tilemlp_split_call {
  const char *name;
  tilemlp_kind *kind;
  const tilemlp_shared_plan *shared; /* for one tile; NULL only after a failure */
  tilemlp_tiles tiles;
  int64_t tokens; /* this rank's */
  const tilemlp_args *args;
  bool backward;
} tilemlp_split_call;

/* The memory and the events of the tiles that are on their way between ranks. */
typedef struct tilemlp_exchange tilemlp_exchange;

typedef struct tilemlp_splitter {
  /* This rank's share of the units, and then of a parameter of a kind that is open for them. */
  tilemlp_status (*count_units)(const tilemlp_communicator *axis, const tilemlp_layer_facts *layer,
                                int64_t *units);
  tilemlp_slice (*slice)(const tilemlp_communicator *axis, const tilemlp_kind *kind, int param,
                         tilemlp_shape whole);

  tilemlp_exchange *(*create)(tilemlp_transport *transport, tilemlp_kinds *kinds);
  void (*destroy)(tilemlp_exchange *exchange);
  int64_t (*held_bytes)(const tilemlp_exchange *exchange);

  /* Narrows `demand` to what this rank can afford. Returns whether ranks with the same options may
   * differ in that. */
  bool (*propose)(tilemlp_exchange *exchange, const tilemlp_batch_options *options,
                  tilemlp_demand *demand);

  /* Takes the demand of all ranks, and leaves each kind's plan for one tile in its `agreed`. */
  tilemlp_tiles (*adopt)(tilemlp_exchange *exchange, const tilemlp_batch_options *options,
                         tilemlp_demand demand);

  void (*run)(tilemlp_exchange *exchange, const tilemlp_split_call *call);
} tilemlp_splitter;

#endif
