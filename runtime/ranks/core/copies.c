#include "ranks/core/copies.h"

#include "ranks/core/state.h"
#include "ranks/status.h"

#include <inttypes.h>

static bool has_data_copies(const tilemlp_ranks_config *config) {
  return config->data.ranks > 1 && !config->fsdp;
}

static bool has_tensor_copies(const tilemlp_ranks_config *config, const tilemlp_parameter *one) {
  return config->tensor.ranks > 1 && !one->slice.split;
}

static void present_first(tilemlp_ranks *ranks, int32_t count) {
  const tilemlp_ranks_config *config = &ranks->transport.config;
  tilemlp_copies copies = {0};
  for (const tilemlp_parameter *one = ranks->parameters; one < ranks->parameters + count; one++) {
    if (has_data_copies(config)) copies.data = tilemlp_hash(copies.data, one->digest);
    if (has_tensor_copies(config, one)) copies.tensor = tilemlp_hash(copies.tensor, one->digest);
  }
  ranks->meeting.copies = copies;
}

void tilemlp_present_copies(tilemlp_ranks *ranks) {
  if (ranks->copies_checked) return;
  const tilemlp_ranks_config *config = &ranks->transport.config;
  for (int32_t i = 0; i < ranks->parameter_count; i++) {
    tilemlp_parameter *one = &ranks->parameters[i];
    if (!has_data_copies(config) && !has_tensor_copies(config, one)) continue;
    one->digest = tilemlp_digest(&ranks->transport, one->weights,
                                 one->shard_count * tilemlp_dtype_bytes(one->dtype));
  }
  present_first(ranks, ranks->parameter_count);
}

tilemlp_status tilemlp_compare_copies(tilemlp_ranks *ranks) {
  int32_t rank = 0, other = 0;
  ranks->copies_checked = !tilemlp_copies_differed(&ranks->meeting, &rank, &other);
  if (ranks->copies_checked) return tilemlp_ok();

  /* The first `equal` parameters are known to be equal, and the first `unequal` not to be. */
  int32_t equal = 0, unequal = ranks->parameter_count;
  while (unequal - equal > 1) {
    const int32_t middle = equal + ((unequal - equal) / 2);
    int32_t pair[2];
    present_first(ranks, middle);
    TILEMLP_TRY(tilemlp_meet(&ranks->meeting, &(tilemlp_demand){0}));
    if (tilemlp_copies_differed(&ranks->meeting, &pair[0], &pair[1])) {
      unequal = middle, rank = pair[0], other = pair[1];
    } else {
      equal = middle;
    }
  }
  return tilemlp_error(TILEMLP_PEER_ERROR,
                       "rank %" PRId32 " differs from rank %" PRId32
                       " in the values of %s: every copy must start from the same weights",
                       rank, other, ranks->parameters[equal].name);
}
