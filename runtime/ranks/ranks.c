/* The runtime's life, its memory and its record of failures. */
#include "internal.h"

#include <inttypes.h>
#include <stdlib.h>

static const double DEFAULT_TIMEOUT_SECONDS = 600;

tilemlp_status tilemlp_note(tilemlp_ranks *ranks, tilemlp_status status) {
  if (!tilemlp_has_failed(ranks)) ranks->failure = status;
  return status;
}

tilemlp_status tilemlp_note_fatal(tilemlp_ranks *ranks, tilemlp_status status) {
  if (ranks->broken.code == TILEMLP_OK) ranks->broken = status;
  return tilemlp_note(ranks, status);
}

tilemlp_status tilemlp_check_number(const char *name, int32_t number, int32_t count) {
  if (number >= 0 && number < count) return tilemlp_ok();
  return tilemlp_error(TILEMLP_BAD_ARGUMENT, "there is no %s %" PRId32 ": %" PRId32 " were added",
                       name, number, count);
}

void tilemlp_mix(tilemlp_ranks *ranks, tilemlp_topic topic, uint64_t value) {
  const uint64_t spread = (ranks->hashes[topic] + value + 1) * UINT64_C(0x9e3779b97f4a7c15);
  ranks->hashes[topic] = spread ^ (spread >> 29);
}

void *tilemlp_grow(tilemlp_ranks *ranks, void *list, int32_t count, size_t item_bytes) {
  /* Asking for the same size again, as most calls do, costs next to nothing. */
  void *grown = realloc(list, (size_t)tilemlp_round_up(count + 1, 64) * item_bytes);
  if (!grown) tilemlp_note_fatal(ranks, tilemlp_error(TILEMLP_OUT_OF_MEMORY, "no host memory"));
  return grown;
}

void *tilemlp_allocate(tilemlp_ranks *ranks, int64_t bytes, const char *name) {
  if (bytes == 0) return NULL;
  void *memory = ranks->config.allocator.allocate(ranks->config.allocator.state, bytes);
  if (!memory) {
    tilemlp_note_fatal(ranks,
                       tilemlp_error(TILEMLP_OUT_OF_MEMORY,
                                     "cannot allocate %" PRId64 " bytes for %s", bytes, name));
  }
  return memory;
}

void tilemlp_free(tilemlp_ranks *ranks, void *memory) {
  if (memory) ranks->config.allocator.free(ranks->config.allocator.state, memory);
}

static tilemlp_status check_axis(tilemlp_communicator *axis, const char *name) {
  if (axis->ranks == 0 && axis->rank == 0 && !axis->run) axis->ranks = 1;
  if (axis->rank < 0 || axis->rank >= axis->ranks) {
    return tilemlp_error(TILEMLP_BAD_ARGUMENT, "config.%s is rank %" PRId32 " of %" PRId32, name,
                         axis->rank, axis->ranks);
  }
  if (axis->run || axis->ranks == 1) return tilemlp_ok();
  return tilemlp_error(TILEMLP_BAD_ARGUMENT, "config.%s.run is null", name);
}

static tilemlp_status complete_config(tilemlp_ranks_config *config) {
  TILEMLP_TRY(check_axis(&config->data, "data"));
  TILEMLP_TRY(check_axis(&config->tensor, "tensor"));
  if (!(config->timeout_seconds >= 0)) {
    return tilemlp_error(TILEMLP_BAD_ARGUMENT, "config.timeout_seconds is %g, but must be positive",
                         config->timeout_seconds);
  }
  if (!config->allocator.allocate != !config->allocator.free) {
    return tilemlp_error(TILEMLP_BAD_ARGUMENT, "config.allocator needs both allocate and free");
  }
  if (config->timeout_seconds == 0) config->timeout_seconds = DEFAULT_TIMEOUT_SECONDS;
  if (!config->allocator.allocate) {
    config->allocator.allocate = tilemlp_ranks_device()->allocate;
    config->allocator.free = tilemlp_ranks_device()->free;
  }
  config->fsdp = config->fsdp && config->data.ranks > 1;
  return tilemlp_ok();
}

static void open_device(tilemlp_ranks *ranks) {
  tilemlp_check_device(ranks, ranks->device->open());
  if (!ranks->config.collective_stream) {
    tilemlp_check_device(ranks, ranks->device->create_stream(&ranks->own_stream));
    ranks->config.collective_stream = ranks->own_stream;
  }
  const int64_t bytes = ranks->count * (int64_t)sizeof(tilemlp_report);
  ranks->device_reports = tilemlp_allocate(ranks, bytes, "the ranks' reports");
  ranks->reports = ranks->device->allocate_pinned(bytes);
  if (!ranks->reports) tilemlp_check_device(ranks, "no pinned host memory");
}

static void hash_config(tilemlp_ranks *ranks) {
  const tilemlp_ranks_config *config = &ranks->config;
  const int32_t shared[] = {config->data.ranks,
                            config->tensor.ranks,
                            config->fsdp,
                            config->mean,
                            config->keep_gathered,
                            config->defer_reduction,
                            config->replicated_tokens,
                            config->grads_in_weights_type,
                            config->partial_sums_in_weights_type};
  for (size_t i = 0; i < sizeof shared / sizeof *shared; i++) {
    tilemlp_mix(ranks, TILEMLP_TOPIC_CONFIG, (uint64_t)shared[i]);
  }
}

tilemlp_status tilemlp_ranks_create(const tilemlp_ranks_config *config, tilemlp_ranks **ranks) {
  if (!ranks) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "the ranks pointer is null");
  TILEMLP_TRY(tilemlp_check_size(config, sizeof *config, "config"));
  tilemlp_ranks_config filled = *config;
  TILEMLP_TRY(complete_config(&filled));

  tilemlp_ranks *made = calloc(1, sizeof *made);
  if (!made) return tilemlp_error(TILEMLP_OUT_OF_MEMORY, "no host memory for the ranks");
  made->config = filled;
  made->device = tilemlp_ranks_device();
  made->rank = (filled.data.rank * filled.tensor.ranks) + filled.tensor.rank;
  made->count = filled.data.ranks * filled.tensor.ranks;
  hash_config(made);
  open_device(made);

  const tilemlp_status status = made->broken;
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
  *info = (tilemlp_ranks_info){.size = sizeof *info,
                               .parameters = ranks->parameter_count,
                               .exchange_bytes = ranks->exchange_bytes,
                               .broken = ranks->broken.code != TILEMLP_OK};
  for (int32_t i = 0; i < ranks->parameter_count; i++) {
    const tilemlp_parameter *one = &ranks->parameters[i];
    info->shard_bytes +=
        one->shard_count * (tilemlp_dtype_bytes(one->dtype) + tilemlp_dtype_bytes(one->grad_dtype));
  }
  for (const tilemlp_buffer *buffer = ranks->buffers; buffer; buffer = buffer->next) {
    info->gathered_bytes += buffer->bytes;
  }
  return tilemlp_ok();
}

void tilemlp_ranks_destroy(tilemlp_ranks *ranks) {
  if (!ranks) return;
  const tilemlp_device_operations *device = ranks->device;
  while (ranks->buffers) {
    tilemlp_buffer *buffer = ranks->buffers;
    ranks->buffers = buffer->next;
    tilemlp_free(ranks, buffer->data);
    device->destroy_event(buffer->done);
    free(buffer);
  }
  for (int32_t i = 0; i < ranks->parameter_count; i++) {
    tilemlp_free(ranks, ranks->parameters[i].weights);
    tilemlp_free(ranks, ranks->parameters[i].grad);
  }
  for (int32_t i = 0; i < ranks->group_count; i++) device->destroy_event(ranks->groups[i].arrived);
  for (int32_t i = 0; i < ranks->kind_count; i++) {
    tilemlp_drop_plan(ranks->kinds[i].proposed);
    tilemlp_drop_plan(ranks->kinds[i].agreed);
    tilemlp_destroy(ranks->kinds[i].context);
  }
  tilemlp_free(ranks, ranks->maxima);
  tilemlp_free(ranks, ranks->exchange);
  tilemlp_free(ranks, ranks->device_reports);
  device->free_pinned(ranks->reports);
  device->destroy_event(ranks->tile_arrived[0]);
  device->destroy_event(ranks->tile_arrived[1]);
  device->destroy_event(ranks->fence);
  device->destroy_stream(ranks->own_stream);
  free(ranks->parameters);
  free(ranks->groups);
  free(ranks->kinds);
  free(ranks->mlps);
  free(ranks->route);
  free(ranks);
}
