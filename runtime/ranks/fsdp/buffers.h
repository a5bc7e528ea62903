/* Buffers for whole weights and gradients. They are reused, so a step like the last one allocates
 * nothing. */
#ifndef TILEMLP_RANKS_BUFFERS_H
#define TILEMLP_RANKS_BUFFERS_H

#include "ranks/fsdp/format.h"
#include "ranks/transport/transport.h"

/* Each has its own order between the streams, so a buffer never changes its purpose. */
typedef enum tilemlp_purpose {
  TILEMLP_FOR_WEIGHTS, /* the collectives' stream writes it */
  TILEMLP_FOR_WIDENED, /* only the model's stream touches it */
  TILEMLP_FOR_CODES,   /* every rank's message; the model's stream has it first and last */
  TILEMLP_FOR_GRADS,   /* the model's stream writes it, and the collectives' stream has it last */
  TILEMLP_PURPOSES
} tilemlp_purpose;

/* The free buffers of one size and purpose. */
typedef struct tilemlp_shelf tilemlp_shelf;

typedef struct tilemlp_buffer {
  void *data;
  int64_t bytes;
  tilemlp_scaling scaling; /* of the codes that it holds, or was widened from */
  void *done;              /* event: the gather of its codes, or its reduction */

  /* The pool's. */
  tilemlp_shelf *shelf;
  struct tilemlp_buffer *next_made, *next_free;
  int64_t reduction; /* the number of the one that may still be using it, or 0 */
  int32_t group;     /* which that reduction was for */
} tilemlp_buffer;

typedef struct tilemlp_pool {
  tilemlp_transport *transport;
  tilemlp_shelf *shelves;
  tilemlp_buffer *buffers;
  int64_t bytes;
  int64_t reductions, finished_reductions;
} tilemlp_pool;

/* `*shelf` starts as NULL, and spares later calls with the same size and purpose a search. */
tilemlp_buffer *tilemlp_take_buffer(tilemlp_pool *pool, tilemlp_shelf **shelf,
                                    tilemlp_purpose purpose, int64_t bytes, const char *name);

/* Both clear `*buffer`, which may be NULL already. The second is for a buffer that the collectives
 * queued so far are still reducing. */
void tilemlp_return_buffer(tilemlp_buffer **buffer);
void tilemlp_return_after_reduction(tilemlp_pool *pool, tilemlp_buffer **buffer, int32_t group);

/* The collectives' stream is known to be idle. */
void tilemlp_reductions_finished(tilemlp_pool *pool);

void tilemlp_empty_pool(tilemlp_pool *pool);

#endif
