/* Which way the blocks of a quantised weight run in each pass. fsdp/codec.h describes the calls. */
#ifndef TILEMLP_RANKS_FORMATS_H
#define TILEMLP_RANKS_FORMATS_H

#include "ranks/core/layer.h"
#include "ranks/fsdp/format.h"
#include "ranks/tilemlp_ranks.h"

tilemlp_gather_format tilemlp_choose_format(tilemlp_gather gather, const tilemlp_layer_facts *layer,
                                            int param, int64_t cols, bool no_dx);
void tilemlp_share_format(tilemlp_gather_format *first, const tilemlp_gather_format *other);
tilemlp_scaling tilemlp_scaling_in(const tilemlp_gather_format *format, tilemlp_pass pass,
                                   int64_t keep);

#endif
