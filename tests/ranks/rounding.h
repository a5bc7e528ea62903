/* A whole weight quantised in one process, by the formats' definitions and with none of the
 * runtime's code. */
#ifndef TESTS_RANKS_ROUNDING_H
#define TESTS_RANKS_ROUNDING_H

#include "ranks/layers.h"

/* Which elements of the stored weight have one scale. */
typedef enum sharing { UNROUNDED, WHOLE_TENSOR, ROW_BLOCKS, COLUMN_BLOCKS } sharing;

/* The arrays have an entry for each element. */
typedef struct rounded {
  float scale;        /* of a whole tensor */
  uint8_t *exponents; /* of blocks */
  uint8_t *codes;
  double *values; /* what the codes stand for, before they are narrowed to the weight's type */
} rounded;

rounded round_weight(const double *weight, tilemlp_shape shape, sharing how);
void free_rounded(rounded weight);

/* For a weight that no other layer has. `keep` is the micro-batch's. */
sharing expected_sharing(layer_id which, int param, tilemlp_gather format, tilemlp_pass pass,
                         int64_t keep);

#endif
