/* The FP8 recipe stated again in float64, rounding wherever a target does. It shares no code with
 * the recipe, the runtime or their conversions. */
#ifndef TESTS_FP8_MODEL_H
#define TESTS_FP8_MODEL_H

#include "support/problem.h"

/* All that does not depend on the plan. */
fp8_model *fp8_model_new(const problem *p);
void fp8_model_free(fp8_model *model);

/* Allocates and fills every result, for a backward in tiles of `tile_rows`. */
void fp8_model_solve(const problem *p, const tilemlp_plan_options *options, int64_t tile_rows,
                     double *results[SLOTS]);

#endif
