/* Predicts a schedule's time from the sizes and the machine: the waves of each launch, plus the
 * bytes that it moves. It only has to rank schedules. */
#pragma once

#include "plan.h"

/* In seconds. `working` grows as tiles get shorter; `idle`, in last waves, comes and goes. */
typedef struct tilemlp_cost {
  double working, idle;
} tilemlp_cost;

tilemlp_cost tilemlp_pass_cost(const tilemlp_plan *plan, uint32_t results, int64_t rows,
                               int64_t block);

/* What backward's open sums add to that. */
double tilemlp_sums_cost(const tilemlp_plan *plan, const tilemlp_schedule *schedule,
                         const tilemlp_layout *layout);
