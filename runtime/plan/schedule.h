/* The planner: lists the schedules that a policy allows, and picks one by bytes and predicted time.
 *
 * Forward and backward share the workspace but not their tiles. Forward has no sums to keep open,
 * so it takes whole rows of units, as many as pay. Backward may also cut the units into blocks,
 * which keeps its tiles tall in a small budget. */
#pragma once

#include "plan.h"

/* Fills in a plan's schedules, layouts and workspace size. */
tilemlp_status tilemlp_choose_tiles(tilemlp_plan *plan);
