/* How the ranks of the tensor axis agree on tiles. Each says how many rows it can afford, and all
 * take the least. Fewer rows never need more memory, so one meeting is enough. core/splitter.h
 * describes the calls. */
#ifndef TILEMLP_RANKS_TILES_H
#define TILEMLP_RANKS_TILES_H

#include "ranks/core/splitter.h"

bool tilemlp_propose_tiles(tilemlp_exchange *exchange, const tilemlp_batch_options *options,
                           tilemlp_demand *demand);
tilemlp_tiles tilemlp_adopt_tiles(tilemlp_exchange *exchange, const tilemlp_batch_options *options,
                                  tilemlp_demand demand);

#endif
