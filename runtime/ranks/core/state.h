/* What stands behind the two public handles. Only core/ sees it. */
#ifndef TILEMLP_RANKS_STATE_H
#define TILEMLP_RANKS_STATE_H

#include "ranks/core/meeting.h"
#include "ranks/core/parameter.h"
#include "ranks/core/ranges.h"

typedef struct tilemlp_mlp {
  char name[TILEMLP_NAME_BYTES];
  int32_t kind;
  int32_t parameters[TILEMLP_MAX_PARAMS]; /* -1 where it has none */
} tilemlp_mlp;

/* What the addresses of the tensors that were added have shown. */
typedef struct tilemlp_addresses {
  tilemlp_ranges ranges;                 /* by address; the numbers are parameters */
  bool were_reused;                      /* two different tensors have had the same one */
  char doubtful_tie[TILEMLP_NAME_BYTES]; /* one that its values could not confirm, or "" */
} tilemlp_addresses;

struct tilemlp_ranks {
  tilemlp_transport transport;
  tilemlp_meeting meeting;

  /* The model, which is fixed once a micro-batch has started. */
  tilemlp_parameter *parameters;
  tilemlp_mlp *mlps;
  tilemlp_kinds kinds;
  int32_t parameter_count, mlp_count, group_count;
  tilemlp_addresses addresses;
  tilemlp_ranges labels; /* the numbers are groups */
  bool started;
  bool copies_checked; /* every copy of a weight has been found equal */

  /* The backends, each NULL where it is not in use. */
  tilemlp_fsdp *fsdp;
  const tilemlp_splitter *splitter;
  tilemlp_exchange *exchange; /* the splitter's */

  const tilemlp_batch *in_backward;
  int64_t abandoned_steps;
};

struct tilemlp_batch {
  tilemlp_ranks *ranks;
  tilemlp_batch_options options;
  int64_t abandoned_steps;      /* as it was at the start */
  tilemlp_tiles tiles;          /* of the tensor axis */
  int32_t *awaited;             /* by parameter: the forward uses whose backward has not come */
  tilemlp_trail trail;          /* the same uses in order, under fsdp */
  tilemlp_shared_plan *plans[]; /* by kind; NULL where planning has failed */
};

#endif
