/* Checks a call's arguments before anything is written. */
#pragma once

#include "../plan/plan.h"

/* Also copies `given` into `args` with its defaults filled in, and says which path it takes. */
tilemlp_status tilemlp_check_args(const tilemlp_plan *plan, const tilemlp_args *given,
                                  bool backward, tilemlp_args *args, bool *fused);
