/* One record per physical tensor, whatever names and MLPs it is added under. */
#include "internal.h"

#include <inttypes.h>
#include <stdio.h>

enum { SHARD_QUANTUM = 8 }; /* elements: every shard of a whole tensor starts on 16 bytes */

/* ---- Identity ---- */

static int64_t whole_count(const tilemlp_parameter *one) {
  return one->shape.rows * one->shape.cols;
}

static bool overlap(const tilemlp_parameter *a, const tilemlp_parameter *b) {
  const uintptr_t a_start = (uintptr_t)a->values;
  const uintptr_t b_start = (uintptr_t)b->values;
  return a_start < b_start + (uintptr_t)(whole_count(b) * tilemlp_dtype_bytes(b->dtype)) &&
         b_start < a_start + (uintptr_t)(whole_count(a) * tilemlp_dtype_bytes(a->dtype));
}

static tilemlp_gather format_of(const tilemlp_parameter *one) {
  if (one->travel.scaling == TILEMLP_UNSCALED) return TILEMLP_GATHER_DTYPE;
  return one->travel.scaling == TILEMLP_PER_TENSOR ? TILEMLP_GATHER_FP8 : TILEMLP_GATHER_MXFP8;
}

static const char *why_no_tie(const tilemlp_parameter *a, const tilemlp_parameter *b) {
  if (a->values != b->values) return "they start at different addresses";
  if (a->dtype != b->dtype) return "their types differ";
  if (a->shape.rows != b->shape.rows || a->shape.cols != b->shape.cols) {
    return "their shapes differ (for a transpose, set `transposed`)";
  }
  if (a->grad_dtype != b->grad_dtype) return "only one of them is frozen";
  if (a->slice.split != b->slice.split || a->slice.runs != b->slice.runs) {
    return "the tensor axis splits them differently";
  }
  if (a->of_mlp && format_of(a) != format_of(b)) {
    return b->of_mlp ? "they are gathered in different formats"
                     : "only the MLP gathers it as FP8 (add the MLP first, and both do)";
  }
  return NULL;
}

/* Refuses a draft that cannot be added. `tie` is the parameter that it is another name for, or -1.
 */
static tilemlp_status check_draft(const tilemlp_ranks *ranks, const tilemlp_parameter *draft,
                                  int32_t *tie) {
  const tilemlp_shape shape = draft->shape;
  *tie = -1;
  if (!draft->values) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "%s has no values", draft->name);
  if (tilemlp_dtype_bytes(draft->dtype) == 0) {
    return tilemlp_error(TILEMLP_BAD_ARGUMENT, "%s needs a dtype: fp32, fp16 or bf16", draft->name);
  }
  if (shape.rows < 1 || shape.cols < 1 || shape.rows > (INT64_C(1) << 48) / shape.cols) {
    return tilemlp_error(TILEMLP_BAD_ARGUMENT, "%s cannot have the shape %" PRId64 " x %" PRId64,
                         draft->name, shape.rows, shape.cols);
  }
  for (int32_t i = 0; i < ranks->parameter_count; i++) {
    if (!overlap(draft, &ranks->parameters[i])) continue;
    const char *why = why_no_tie(draft, &ranks->parameters[i]);
    if (why) {
      return tilemlp_error(TILEMLP_BAD_ARGUMENT, "%s overlaps %s, but is not a tie: %s",
                           draft->name, ranks->parameters[i].name, why);
    }
    *tie = i;
  }
  return tilemlp_ok();
}

/* ---- Shards ---- */

static tilemlp_shard describe_shard(const tilemlp_ranks *ranks, const tilemlp_parameter *one) {
  const tilemlp_ranks_config *config = &ranks->config;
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

static void load_shard(tilemlp_ranks *ranks, tilemlp_parameter *one) {
  void *stream = ranks->config.stream;
  const int64_t size = tilemlp_dtype_bytes(one->dtype);
  const int64_t grad_bytes = one->shard_count * tilemlp_dtype_bytes(one->grad_dtype);
  one->weights = tilemlp_allocate(ranks, one->shard_count * size, one->name);
  one->grad = tilemlp_allocate(ranks, grad_bytes, one->name);
  if (!one->weights) return;
  tilemlp_fill(ranks, one->grad, 0, grad_bytes, stream);

  const tilemlp_shard shard = describe_shard(ranks, one);
  char *to = one->weights;
  for (int64_t j = shard.first, end = shard.first + shard.count; j < end;) {
    const int64_t count = tilemlp_min(end - j, shard.run - (j % shard.run));
    const int64_t from = shard.start + (j / shard.run * shard.pitch) + (j % shard.run);
    tilemlp_copy_bytes(ranks, to, (const char *)one->values + (from * size), count * size, stream);
    to += count * size;
    j += count;
  }
  tilemlp_fill(ranks, to, 0, (one->shard_count - shard.count) * size, stream);
  tilemlp_drain(ranks, stream);
}

tilemlp_status tilemlp_ranks_shard(const tilemlp_ranks *ranks, int32_t parameter,
                                   tilemlp_shard *shard) {
  if (!ranks) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "ranks is null");
  TILEMLP_TRY(tilemlp_check_size(shard, sizeof *shard, "shard"));
  TILEMLP_TRY(tilemlp_check_number("parameter", parameter, ranks->parameter_count));
  *shard = describe_shard(ranks, &ranks->parameters[parameter]);
  return tilemlp_ok();
}

/* ---- Adding ---- */

/* A label's group. For label 0 that is the one made since there were `known`, if any. */
static int32_t find_group(tilemlp_ranks *ranks, int32_t label, int32_t known) {
  for (int32_t i = label ? 0 : known; i < ranks->group_count; i++) {
    if (ranks->groups[i].label == label) return i;
  }
  tilemlp_group *groups = tilemlp_grow(ranks, ranks->groups, ranks->group_count, sizeof *groups);
  if (!groups) return -1;
  ranks->groups = groups;
  groups[ranks->group_count] = (tilemlp_group){.label = label};
  return ranks->group_count++;
}

static void append(tilemlp_ranks *ranks, const tilemlp_parameter *draft, int32_t group) {
  tilemlp_parameter *list =
      tilemlp_grow(ranks, ranks->parameters, ranks->parameter_count, sizeof *list);
  if (!list) return;
  ranks->parameters = list;
  tilemlp_parameter *one = &list[ranks->parameter_count++];
  *one = *draft;
  one->group = group;
  if (!one->slice.split) one->slice = (tilemlp_slice){0, whole_count(one), 0, 1, false};
  one->count = one->shard_count = one->slice.runs * one->slice.run;
  if (ranks->config.fsdp) {
    /* A cut between bands of whole blocks goes through no block of either orientation. */
    const int64_t quantum = one->travel.cols ? TILEMLP_BLOCK * one->travel.cols : SHARD_QUANTUM;
    one->shard_count =
        tilemlp_round_up(tilemlp_ceil_div(one->count, ranks->config.data.ranks), quantum);
  }
  load_shard(ranks, one);

  const int64_t shared[] = {one->shape.rows, one->shape.cols, one->dtype, one->grad_dtype, group};
  for (size_t i = 0; i < sizeof shared / sizeof *shared; i++) {
    tilemlp_mix(ranks, TILEMLP_TOPIC_PARAMETERS, (uint64_t)shared[i]);
  }
  tilemlp_mix(ranks, TILEMLP_TOPIC_GATHER, one->travel.scaling);
}

tilemlp_parameter tilemlp_draft(const tilemlp_ranks *ranks,
                                const tilemlp_parameter_options *options) {
  const tilemlp_shape shape = options->shape;
  tilemlp_parameter draft = {
      .values = options->values,
      .shape = options->transposed ? (tilemlp_shape){shape.cols, shape.rows} : shape,
      .dtype = options->dtype,
      .grad_dtype = options->frozen ? TILEMLP_NONE : tilemlp_grad_dtype(ranks, options->dtype),
      .slice = {.runs = 1}};
  (void)snprintf(draft.name, sizeof draft.name, "%s", options->name ? options->name : "a tensor");
  return draft;
}

tilemlp_status tilemlp_register(tilemlp_ranks *ranks, const tilemlp_parameter *drafts, int count,
                                int32_t label, int32_t *numbers) {
  if (ranks->started) {
    return tilemlp_error(TILEMLP_BAD_USAGE, "%s is added after the first micro-batch",
                         drafts->name);
  }
  for (int i = 0; i < count; i++) {
    TILEMLP_TRY(check_draft(ranks, &drafts[i], &numbers[i]));
    for (int j = 0; j < i; j++) {
      if (!overlap(&drafts[i], &drafts[j])) continue;
      return tilemlp_error(TILEMLP_BAD_ARGUMENT, "%s overlaps %s, but the spec does not tie them",
                           drafts[i].name, drafts[j].name);
    }
  }
  const int32_t known_groups = ranks->group_count;
  for (int i = 0; i < count; i++) {
    if (numbers[i] >= 0) {
      tilemlp_mix(ranks, TILEMLP_TOPIC_TIES, (uint64_t)ranks->parameter_count);
      tilemlp_mix(ranks, TILEMLP_TOPIC_TIES, (uint64_t)numbers[i]);
      if (drafts[i].of_mlp)
        tilemlp_share_travel(&ranks->parameters[numbers[i]].travel, &drafts[i].travel);
      continue;
    }
    numbers[i] = ranks->parameter_count;
    const int32_t group = find_group(ranks, label, known_groups);
    if (group >= 0) append(ranks, &drafts[i], group);
  }
  return ranks->broken;
}

static tilemlp_status add_parameter(tilemlp_ranks *ranks, const tilemlp_parameter_options *options,
                                    int32_t *parameter) {
  TILEMLP_TRY(tilemlp_check_size(options, sizeof *options, "options"));
  if (!parameter) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "the parameter pointer is null");
  const tilemlp_parameter draft = tilemlp_draft(ranks, options);
  int32_t number = 0;
  TILEMLP_TRY(tilemlp_register(ranks, &draft, 1, options->group, &number));
  *parameter = number;
  return tilemlp_ok();
}

tilemlp_status tilemlp_ranks_add_parameter(tilemlp_ranks *ranks,
                                           const tilemlp_parameter_options *options,
                                           int32_t *parameter) {
  if (!ranks) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "ranks is null");
  return tilemlp_note(ranks, add_parameter(ranks, options, parameter));
}
