/* The form in which fsdp gathers a weight. */
#ifndef TILEMLP_RANKS_FORMAT_H
#define TILEMLP_RANKS_FORMAT_H

#include <stdbool.h>
#include <stdint.h>

enum { TILEMLP_BLOCK = 32 }; /* the elements that share an MXFP8 scale */

/* Which elements of a stored weight share a scale. */
typedef enum tilemlp_scaling {
  TILEMLP_UNSCALED, /* it is gathered in its own type */
  TILEMLP_PER_TENSOR,
  TILEMLP_ALONG_ROWS, /* a block of neighbours in a row; a row's last block may be short */
  TILEMLP_ALONG_COLS
} tilemlp_scaling;

/* Zeroed, the weight goes as it is. */
typedef struct tilemlp_gather_format {
  tilemlp_scaling scaling; /* forward's */

  /* Only with blocks. */
  int64_t cols;         /* of this tensor rank's slice */
  bool may_transpose;   /* backward may gather it with blocks along the other axis */
  bool projects;        /* x is multiplied by it, so backward needs forward's blocks to recompute */
  bool spec_recomputes; /* which it may do under its spec's `keep` */
} tilemlp_gather_format;

#endif
