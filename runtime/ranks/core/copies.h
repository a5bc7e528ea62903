/* Ranks that hold copies of a weight apply the same updates to them, so copies that start unequal
 * never meet. They are compared before the first step. */
#ifndef TILEMLP_RANKS_COPIES_H
#define TILEMLP_RANKS_COPIES_H

#include "ranks/tilemlp_ranks.h"

/* Puts hashes of this rank's copies before the next meeting, until one has found them equal. */
void tilemlp_present_copies(tilemlp_ranks *ranks);

/* Call it after a meeting that has succeeded. If copies differed, it holds more to find which. */
tilemlp_status tilemlp_compare_copies(tilemlp_ranks *ranks);

#endif
