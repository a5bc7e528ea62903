/* A pass of an MLP whose units are split over ranks. For each tile the ranks gather their rows,
 * padded with zeros, each computes its term of the result, and the terms are summed:
 *
 *   collectives:  in 0 | in 1      | out 0, in 2 | out 1, in 3 | ...
 *   model:             | compute 0 | compute 1   | compute 2   | ...
 *
 * Tiles alternate between two slots. "in t" comes after "out t-2", which waits for "compute t-2",
 * so once a tile has arrived, its slot's last tile is done with. */
#ifndef TILEMLP_RANKS_PIPELINE_H
#define TILEMLP_RANKS_PIPELINE_H

#include "ranks/core/splitter.h"

void tilemlp_run_pipeline(tilemlp_exchange *exchange, const tilemlp_split_call *call);

#endif
