/* The layer sees only the exchange's slots, so the caller's own buffers are checked here. */
#ifndef TILEMLP_RANKS_ROWS_H
#define TILEMLP_RANKS_ROWS_H

#include "ranks/core/splitter.h"

tilemlp_status tilemlp_check_rows(const tilemlp_split_call *call);

#endif
