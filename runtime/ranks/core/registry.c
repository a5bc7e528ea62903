#include "ranks/core/registry.h"

#include "ranks/core/state.h"
#include "ranks/core/ties.h"
#include "ranks/integers.h"
#include "ranks/status.h"
#include "ranks/transport/streams.h"

#include <inttypes.h>

/* ---- Drafts ---- */

tilemlp_parameter tilemlp_draft(const tilemlp_ranks_config *config,
                                const tilemlp_parameter_options *options) {
  const tilemlp_shape shape = options->shape;
  tilemlp_parameter draft = {
      .values = options->values,
      .shape = options->transposed ? (tilemlp_shape){shape.cols, shape.rows} : shape,
      .dtype = options->dtype,
      .grad_dtype = options->frozen ? TILEMLP_NONE : tilemlp_grad_dtype(config, options->dtype),
      .distinct = options->distinct,
      .slice = {.runs = 1},
      .grad = options->frozen ? NULL : options->grad};
  (void)snprintf(draft.name, sizeof draft.name, "%s", options->name ? options->name : "a tensor");
  return draft;
}

static tilemlp_status check_borrowed(const tilemlp_parameter *draft) {
  if ((uintptr_t)draft->values % (uintptr_t)tilemlp_dtype_bytes(draft->dtype)) {
    return tilemlp_error(TILEMLP_BAD_ARGUMENT, "%s is not aligned to its elements", draft->name);
  }
  if (draft->grad_dtype == TILEMLP_NONE) return tilemlp_ok();
  if (!draft->grad) {
    return tilemlp_error(TILEMLP_BAD_ARGUMENT,
                         "%s has no gradient buffer, which config.borrow needs unless it is frozen",
                         draft->name);
  }
  if ((uintptr_t)draft->grad % (uintptr_t)tilemlp_dtype_bytes(draft->grad_dtype)) {
    return tilemlp_error(TILEMLP_BAD_ARGUMENT,
                         "the gradient of %s is not aligned to its %s elements", draft->name,
                         tilemlp_dtype_name(draft->grad_dtype));
  }
  if (!draft->mlp_carry == !draft->carry) return tilemlp_ok();
  return tilemlp_error(
      TILEMLP_BAD_ARGUMENT,
      draft->carry
          ? "%s is given a carry, which only a 16-bit gradient under config.lasting_carry has"
          : "%s has no carry, which config.lasting_carry needs under config.borrow",
      draft->name);
}

static tilemlp_status check_draft(const tilemlp_ranks_config *config,
                                  const tilemlp_parameter *draft) {
  const tilemlp_shape shape = draft->shape;
  if (!draft->values) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "%s has no values", draft->name);
  if (tilemlp_dtype_bytes(draft->dtype) == 0) {
    return tilemlp_error(TILEMLP_BAD_ARGUMENT, "%s needs a dtype: fp32, fp16 or bf16", draft->name);
  }
  if (shape.rows < 1 || shape.cols < 1 || shape.rows > (INT64_C(1) << 48) / shape.cols) {
    return tilemlp_error(TILEMLP_BAD_ARGUMENT, "%s cannot have the shape %" PRId64 " x %" PRId64,
                         draft->name, shape.rows, shape.cols);
  }
  if (config->borrow) return check_borrowed(draft);
  if (!draft->grad && !draft->carry) return tilemlp_ok();
  return tilemlp_error(TILEMLP_BAD_ARGUMENT, "%s is given a %s, but config.borrow is not set",
                       draft->name, draft->grad ? "gradient buffer" : "carry");
}

/* ---- Shards ---- */

static tilemlp_shard describe_shard(const tilemlp_ranks_config *config,
                                    const tilemlp_parameter *one) {
  const int64_t first = config->fsdp ? config->data.rank * one->shard_count : 0;
  return (tilemlp_shard){
      .size = sizeof(tilemlp_shard),
      .name = one->name,
      .values = one->values,
      .weights = one->weights,
      .grad = one->grad,
      .dtype = one->dtype,
      .grad_dtype = one->grad_dtype,
      .count = tilemlp_max(0, tilemlp_min(one->shard_count, one->count - first)),
      .first = first,
      .start = one->slice.start,
      .run = one->slice.run,
      .pitch = one->slice.pitch,
      .copy =
          (!config->fsdp && config->data.rank > 0) || (!one->slice.split && config->tensor.rank),
  };
}

static void load_shard(tilemlp_transport *transport, tilemlp_parameter *one) {
  void *stream = transport->config.stream;
  const int64_t size = tilemlp_dtype_bytes(one->dtype);
  const int64_t grad_bytes = one->shard_count * tilemlp_dtype_bytes(one->grad_dtype);
  one->weights = tilemlp_allocate(transport, one->shard_count * size, one->name);
  one->grad = tilemlp_allocate(transport, grad_bytes, one->name);
  if (!one->weights) return;
  tilemlp_fill(transport, one->grad, 0, grad_bytes, stream);

  const tilemlp_shard shard = describe_shard(&transport->config, one);
  char *to = one->weights;
  for (int64_t j = shard.first, end = shard.first + shard.count; j < end;) {
    const int64_t count = tilemlp_min(end - j, shard.run - (j % shard.run));
    const int64_t from = shard.start + (j / shard.run * shard.pitch) + (j % shard.run);
    tilemlp_copy_bytes(transport, to, (const char *)one->values + (from * size), count * size,
                       stream);
    to += count * size;
    j += count;
  }
  tilemlp_fill(transport, to, 0, (one->shard_count - shard.count) * size, stream);
  tilemlp_drain(transport, stream);
}

/* `grad` needs a carry if terms are added to it: by an MLP, or under fsdp by each micro-batch. */
static void provide_carry(tilemlp_transport *transport, tilemlp_parameter *one) {
  const tilemlp_ranks_config *config = &transport->config;
  if (one->carry || !config->lasting_carry || tilemlp_dtype_bytes(one->grad_dtype) != 2) return;
  if (config->fsdp ? config->defer_reduction : !one->mlp_carry) return;
  one->carry = tilemlp_allocate(transport, one->shard_count, one->name);
}

tilemlp_status tilemlp_check_number(const char *name, int32_t number, int32_t count) {
  if (number >= 0 && number < count) return tilemlp_ok();
  return tilemlp_error(TILEMLP_BAD_ARGUMENT, "there is no %s %" PRId32 ": %" PRId32 " were added",
                       name, number, count);
}

tilemlp_status tilemlp_ranks_shard(const tilemlp_ranks *ranks, int32_t parameter,
                                   tilemlp_shard *shard) {
  if (!ranks) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "ranks is null");
  TILEMLP_TRY(tilemlp_check_size(shard, sizeof *shard, "shard"));
  TILEMLP_TRY(tilemlp_check_number("parameter", parameter, ranks->parameter_count));
  *shard = describe_shard(&ranks->transport.config, &ranks->parameters[parameter]);
  return tilemlp_ok();
}

/* ---- Adding ---- */

/* Label 0 has a new group each time. */
static int32_t group_of_label(tilemlp_ranks *ranks, int32_t label) {
  const tilemlp_range key = {(uint32_t)label, 1, ranks->group_count};
  const tilemlp_range *found = tilemlp_find_range(&ranks->labels, key);
  if (found) return found->number;
  if (label) tilemlp_add_range(&ranks->transport, &ranks->labels, key);
  return ranks->group_count++;
}

static void hand_to_fsdp(tilemlp_fsdp *fsdp, const tilemlp_parameter *one) {
  tilemlp_sharded shard = {.weights = one->weights,
                           .dtype = one->dtype,
                           .count = one->count,
                           .shard_count = one->shard_count,
                           .group = one->group,
                           .format = one->format,
                           .codec = one->codec};
  memcpy(shard.name, one->name, sizeof shard.name);
  tilemlp_fsdp_add(fsdp, &shard);
}

static void append_parameter(tilemlp_ranks *ranks, const tilemlp_parameter *draft, int32_t group) {
  tilemlp_transport *transport = &ranks->transport;
  tilemlp_parameter *list =
      tilemlp_grow(transport, ranks->parameters, ranks->parameter_count, sizeof *list);
  if (!list) return;
  ranks->parameters = list;
  tilemlp_parameter *one = &list[ranks->parameter_count++];
  *one = *draft;
  one->group = group;
  if (!one->slice.split) one->slice = (tilemlp_slice){0, tilemlp_whole_count(one), 0, 1, false};
  one->count = one->shard_count = one->slice.runs * one->slice.run;
  if (ranks->fsdp)
    one->shard_count = tilemlp_fsdp_shard_count(ranks->fsdp, one->count, &one->format);
  if (transport->config.borrow) {
    one->weights = (void *)one->values;
  } else {
    load_shard(transport, one);
  }
  if (ranks->fsdp) hand_to_fsdp(ranks->fsdp, one);

  const int64_t shared[] = {one->shape.rows, one->shape.cols, one->dtype, one->grad_dtype, group};
  for (size_t i = 0; i < sizeof shared / sizeof *shared; i++) {
    tilemlp_mention(&ranks->meeting, TILEMLP_TOPIC_PARAMETERS, (uint64_t)shared[i]);
  }
  tilemlp_mention(&ranks->meeting, TILEMLP_TOPIC_GATHER, one->format.scaling);
}

static void tie_parameter(tilemlp_ranks *ranks, const tilemlp_parameter *draft, int32_t number) {
  tilemlp_parameter *one = &ranks->parameters[number];
  tilemlp_mention(&ranks->meeting, TILEMLP_TOPIC_TIES, (uint64_t)ranks->parameter_count);
  tilemlp_mention(&ranks->meeting, TILEMLP_TOPIC_TIES, (uint64_t)number);
  if (ranks->fsdp && draft->of_mlp) tilemlp_fsdp_share(ranks->fsdp, number, &draft->format);
  if (draft->carry) one->carry = draft->carry;
  one->mlp_carry |= draft->mlp_carry;
}

tilemlp_status tilemlp_register(tilemlp_ranks *ranks, tilemlp_parameter *drafts, int count,
                                int32_t label, int32_t *numbers) {
  if (ranks->started) {
    return tilemlp_error(TILEMLP_BAD_USAGE, "%s is added after the first micro-batch",
                         drafts->name);
  }
  TILEMLP_TRY(ranks->transport.broken);
  for (int i = 0; i < count; i++) TILEMLP_TRY(check_draft(&ranks->transport.config, &drafts[i]));
  TILEMLP_TRY(tilemlp_find_ties(ranks, drafts, count, numbers));

  int32_t group = TILEMLP_NO_GROUP;
  for (int i = 0; i < count; i++) {
    if (numbers[i] >= 0) {
      tie_parameter(ranks, &drafts[i], numbers[i]);
    } else {
      if (group == TILEMLP_NO_GROUP) group = group_of_label(ranks, label);
      numbers[i] = ranks->parameter_count;
      append_parameter(ranks, &drafts[i], group);
    }
    TILEMLP_TRY(ranks->transport.broken);
    provide_carry(&ranks->transport, &ranks->parameters[numbers[i]]);
    tilemlp_remember_addresses(ranks, numbers[i]);
  }
  return ranks->transport.broken;
}

static tilemlp_status add_parameter(tilemlp_ranks *ranks, const tilemlp_parameter_options *given,
                                    int32_t *parameter) {
  tilemlp_parameter_options options;
  TILEMLP_TRY(tilemlp_read_struct(&options, sizeof options, given,
                                  offsetof(tilemlp_parameter_options, grad), "options"));
  if (!parameter) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "the parameter pointer is null");
  tilemlp_parameter draft = tilemlp_draft(&ranks->transport.config, &options);
  int32_t number = 0;
  TILEMLP_TRY(tilemlp_register(ranks, &draft, 1, options.group, &number));
  *parameter = number;
  return tilemlp_ok();
}

tilemlp_status tilemlp_ranks_add_parameter(tilemlp_ranks *ranks,
                                           const tilemlp_parameter_options *options,
                                           int32_t *parameter) {
  if (!ranks) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "ranks is null");
  return tilemlp_note(&ranks->transport, add_parameter(ranks, options, parameter));
}
