/* A parameter's gradient, from its first term to the one time that it leaves.
 *
 * The terms add up in one place: in the gradient itself, or under fsdp in a whole buffer that the
 * parameter holds until the sum has left. */
#ifndef TILEMLP_RANKS_GRADIENTS_H
#define TILEMLP_RANKS_GRADIENTS_H

#include "ranks/tilemlp_ranks.h"

/* Where a backward use puts its term. Both pointers are NULL for a frozen parameter. */
typedef struct tilemlp_open_gradient {
  void *sum;
  int8_t *carry; /* NULL unless an MLP uses one */
  bool add;      /* they hold earlier terms */
} tilemlp_open_gradient;

tilemlp_open_gradient tilemlp_begin_term(tilemlp_ranks *ranks, int32_t parameter);

/* The micro-batch has no more terms. The sum leaves, unless it waits for a later micro-batch. */
void tilemlp_send_gradient(const tilemlp_batch *batch, int32_t parameter);

/* Sends what is still due at the end of a backward pass. */
void tilemlp_flush_gradients(const tilemlp_batch *batch);

/* The next backward starts a new sum. */
void tilemlp_forget_gradients(tilemlp_ranks *ranks);

#endif
