/* Gradients are summed over tiles or blocks with more bits than they keep, and rounded once. */
#pragma once

#include "../plan/plan.h"

/* With no tokens, every weight's gradient is an empty sum. */
const char *tilemlp_clear_gradients(const tilemlp_call *call);
