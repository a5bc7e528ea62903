/* Tells from their addresses whether tensors are new, are ties, or overlap by mistake. */
#ifndef TILEMLP_RANKS_TIES_H
#define TILEMLP_RANKS_TIES_H

#include "ranks/core/parameter.h"

/* For the tensors of one call. Each gets the number of the parameter that it is tied to, or -1. */
tilemlp_status tilemlp_find_ties(tilemlp_ranks *ranks, tilemlp_parameter *drafts, int count,
                                 int32_t *ties);

/* Records where a parameter's tensor lies, and its gradient and carry if they are borrowed. */
void tilemlp_remember_addresses(tilemlp_ranks *ranks, int32_t parameter);

#endif
