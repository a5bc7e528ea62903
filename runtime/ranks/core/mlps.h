/* Adds an MLP: finds this rank's slice of each weight, and a context to run it with. */
#ifndef TILEMLP_RANKS_MLPS_H
#define TILEMLP_RANKS_MLPS_H

#include "ranks/tilemlp_ranks.h"

extern const struct tilemlp_splitter tilemlp_tensor_splitter;
extern const struct tilemlp_codec tilemlp_fp8_codec;

/* The backends that a trainer need not link. Each is NULL where it has not. */
typedef struct tilemlp_backends {
  const struct tilemlp_splitter *splitter;
  const struct tilemlp_codec *codec;
} tilemlp_backends;

tilemlp_status tilemlp_add_mlp(tilemlp_ranks *ranks, tilemlp_backends backends,
                               tilemlp_bundle bundle, tilemlp_gather format,
                               const tilemlp_mlp_options *options, int32_t *mlp);

#endif
