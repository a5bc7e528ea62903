/* What a schedule needs of memory, and where each part lies. */
#pragma once

#include "plan.h"

/* These return the bytes that a table's buffers take. Unless `tensors` is NULL, they also lay the
 * buffers out from `start`. */
int64_t tilemlp_place_buffers(const tilemlp_plan *plan, const tilemlp_schedule *schedule,
                              uint32_t results, char *start, tilemlp_tensor *tensors);
int64_t tilemlp_place_saved(const tilemlp_context *context, int64_t rows, char *start,
                            tilemlp_tensor *tensors);

/* How many launches add to each element of a gradient. */
int64_t tilemlp_contributions(const tilemlp_plan *plan, const tilemlp_schedule *schedule,
                              const tilemlp_gradient *gradient);

tilemlp_layout tilemlp_forward_layout(const tilemlp_plan *plan, const tilemlp_schedule *schedule);
tilemlp_layout tilemlp_backward_layout(const tilemlp_plan *plan, const tilemlp_schedule *schedule);

/* Forward's schedule for a call that leaves the fused path, in the same workspace. */
tilemlp_schedule tilemlp_fallback_schedule(const tilemlp_plan *plan);
