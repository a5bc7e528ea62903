/* The runtime's life, from a config that is checked to its destruction. */
#include "ranks/core/state.h"
#include "ranks/status.h"

#include <inttypes.h>
#include <stdlib.h>

static const double DEFAULT_TIMEOUT_SECONDS = 600;

static tilemlp_status complete_axis(tilemlp_communicator *axis, const char *name) {
  if (axis->ranks == 0 && axis->rank == 0 && !axis->run) axis->ranks = 1;
  if (axis->rank < 0 || axis->rank >= axis->ranks) {
    return tilemlp_error(TILEMLP_BAD_ARGUMENT, "config.%s is rank %" PRId32 " of %" PRId32, name,
                         axis->rank, axis->ranks);
  }
  if (axis->run || axis->ranks == 1) return tilemlp_ok();
  return tilemlp_error(TILEMLP_BAD_ARGUMENT, "config.%s.run is null", name);
}

static const char *why_impossible(const tilemlp_ranks_config *config) {
  const bool split = config->tensor.ranks > 1;
  if (config->borrow && config->fsdp) {
    return "borrow cannot go with fsdp, which keeps only a shard of each weight, in its own memory";
  }
  if (config->borrow && split) {
    return "borrow cannot go with a tensor axis, which packs each rank's slice of a weight into "
           "its own memory";
  }
  if (config->emit && config->fsdp) {
    return "emit cannot go with fsdp, whose shards need the runtime's own reduce-scatter";
  }
  if (config->emit && split) {
    return "emit cannot go with a tensor axis, on which a rank has only a slice of each gradient";
  }
  if (config->emit && config->mean) {
    return "mean cannot go with emit, which replaces the reduction that would divide: divide in "
           "emit";
  }
  if (config->lasting_carry && !config->grads_in_weights_type) {
    return "lasting_carry needs grads_in_weights_type: fp32 gradients have no carry";
  }
  return NULL;
}

/* By its bits, since -ffast-math assumes that there is no NaN. */
static bool is_negative_or_nan(double value) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return bits > UINT64_C(0x7ff) << 52 && bits != UINT64_C(1) << 63;
}

static tilemlp_status complete_config(tilemlp_ranks_config *config) {
  TILEMLP_TRY(complete_axis(&config->data, "data"));
  TILEMLP_TRY(complete_axis(&config->tensor, "tensor"));
  if (is_negative_or_nan(config->timeout_seconds)) {
    return tilemlp_error(TILEMLP_BAD_ARGUMENT, "config.timeout_seconds is %g, but must be positive",
                         config->timeout_seconds);
  }
  if (!config->allocator.allocate != !config->allocator.free) {
    return tilemlp_error(TILEMLP_BAD_ARGUMENT, "config.allocator needs both allocate and free");
  }
  const char *reason = why_impossible(config);
  if (reason) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "config.%s", reason);
  if (config->timeout_seconds == 0) config->timeout_seconds = DEFAULT_TIMEOUT_SECONDS;
  config->fsdp = config->fsdp && config->data.ranks > 1;
  return tilemlp_ok();
}

static void mention_config(tilemlp_meeting *meeting, const tilemlp_ranks_config *config) {
  const int32_t shared[] = {config->data.ranks,
                            config->tensor.ranks,
                            config->fsdp,
                            config->mean,
                            config->keep_gathered,
                            config->defer_reduction,
                            config->replicated_tokens,
                            config->grads_in_weights_type,
                            config->partial_sums_in_weights_type,
                            config->borrow,
                            config->emit != NULL,
                            config->lasting_carry};
  for (size_t i = 0; i < sizeof shared / sizeof *shared; i++) {
    tilemlp_mention(meeting, TILEMLP_TOPIC_CONFIG, (uint64_t)shared[i]);
  }
}

void tilemlp_ranks_destroy(tilemlp_ranks *ranks) {
  if (!ranks) return;
  tilemlp_transport *transport = &ranks->transport;
  if (ranks->fsdp) tilemlp_fsdp_destroy(ranks->fsdp);
  if (ranks->exchange) ranks->splitter->destroy(ranks->exchange);
  for (int32_t i = 0; i < ranks->parameter_count && !transport->config.borrow; i++) {
    tilemlp_free(transport, ranks->parameters[i].weights);
    tilemlp_free(transport, ranks->parameters[i].grad);
    tilemlp_free(transport, ranks->parameters[i].carry);
  }
  for (int32_t i = 0; i < ranks->kinds.count; i++) tilemlp_close_kind(&ranks->kinds.list[i]);
  tilemlp_clear_ranges(&ranks->addresses.ranges);
  tilemlp_clear_ranges(&ranks->labels);
  tilemlp_close_meeting(&ranks->meeting);
  tilemlp_close_transport(transport);
  free(ranks->parameters);
  free(ranks->kinds.list);
  free(ranks->mlps);
  free(ranks);
}

tilemlp_status tilemlp_ranks_create(const tilemlp_ranks_config *config, tilemlp_ranks **ranks) {
  if (!ranks) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "the ranks pointer is null");
  tilemlp_ranks_config filled;
  TILEMLP_TRY(tilemlp_read_struct(&filled, sizeof filled, config,
                                  offsetof(tilemlp_ranks_config, emit), "config"));
  TILEMLP_TRY(complete_config(&filled));

  tilemlp_ranks *made = calloc(1, sizeof *made);
  if (!made) return tilemlp_error(TILEMLP_OUT_OF_MEMORY, "no host memory for the ranks");
  tilemlp_open_transport(&made->transport, &filled);
  tilemlp_open_meeting(&made->meeting, &made->transport);
  mention_config(&made->meeting, &filled);
  if (filled.fsdp) made->fsdp = tilemlp_fsdp_create(&made->transport);

  const tilemlp_status status = made->transport.broken;
  if (status.code == TILEMLP_OK) {
    *ranks = made;
  } else {
    tilemlp_ranks_destroy(made);
  }
  return status;
}

tilemlp_status tilemlp_ranks_describe(const tilemlp_ranks *ranks, tilemlp_ranks_info *info) {
  if (!ranks) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "ranks is null");
  TILEMLP_TRY(tilemlp_check_size(info, sizeof *info, "info"));
  *info = (tilemlp_ranks_info){
      .size = sizeof *info,
      .parameters = ranks->parameter_count,
      .gathered_bytes = ranks->fsdp ? tilemlp_fsdp_bytes(ranks->fsdp) : 0,
      .exchange_bytes = ranks->exchange ? ranks->splitter->held_bytes(ranks->exchange) : 0,
      .broken = tilemlp_is_broken(&ranks->transport)};
  for (int32_t i = 0; i < ranks->parameter_count && !ranks->transport.config.borrow; i++) {
    const tilemlp_parameter *one = &ranks->parameters[i];
    const int64_t size = tilemlp_dtype_bytes(one->dtype) + tilemlp_dtype_bytes(one->grad_dtype);
    info->shard_bytes += one->shard_count * (one->carry ? size + 1 : size);
  }
  return tilemlp_ok();
}
