/* The calls that link every backend. A ddp bundle calls neither, so its trainer links none of
 * tensor/ and quantize/. */
#include "ranks/core/mlps.h"

tilemlp_status tilemlp_ranks_add_mlp_as(tilemlp_ranks *ranks, tilemlp_bundle bundle,
                                        tilemlp_gather format, const tilemlp_mlp_options *options,
                                        int32_t *mlp) {
  const tilemlp_backends all = {&tilemlp_tensor_splitter, &tilemlp_fp8_codec};
  return tilemlp_add_mlp(ranks, all, bundle, format, options, mlp);
}

tilemlp_status tilemlp_ranks_add_mlp(tilemlp_ranks *ranks, tilemlp_bundle bundle,
                                     const tilemlp_mlp_options *options, int32_t *mlp) {
  return tilemlp_ranks_add_mlp_as(ranks, bundle, TILEMLP_GATHER_DTYPE, options, mlp);
}
