#include "ranks/core/mlps.h"

#include "ranks/core/registry.h"
#include "ranks/core/state.h"
#include "ranks/fsdp/codec.h"
#include "ranks/status.h"

/* One call's arguments. */
typedef struct addition {
  tilemlp_backends backends;
  tilemlp_bundle bundle;
  tilemlp_gather format;
  tilemlp_mlp_options options;
} addition;

static tilemlp_status open_backends(tilemlp_ranks *ranks, const addition *added) {
  tilemlp_transport *transport = &ranks->transport;
  if (ranks->fsdp && added->format != TILEMLP_GATHER_DTYPE) {
    tilemlp_check_device(transport, added->backends.codec->open());
  }
  if (transport->config.tensor.ranks > 1 && !ranks->exchange) {
    if (!added->backends.splitter) {
      return tilemlp_error(
          TILEMLP_UNSUPPORTED,
          "config.tensor is set, but a ddp bundle links no tensor sharding: generate it with "
          "sharding = \"tensor\", or add the MLP with tilemlp_ranks_add_mlp");
    }
    ranks->splitter = added->backends.splitter;
    ranks->exchange = ranks->splitter->create(transport, &ranks->kinds);
  }
  return transport->broken;
}

/* Only a context shows where its layer may be cut, so the whole is opened first. */
static tilemlp_status open_for_this_rank(const tilemlp_ranks *ranks, tilemlp_kind *kind) {
  const tilemlp_transport *transport = &ranks->transport;
  TILEMLP_TRY(tilemlp_open_kind(kind, &transport->config, kind->bundle.intermediate));
  if (strcmp(kind->info.target, transport->device->target) != 0) {
    return tilemlp_error(TILEMLP_UNSUPPORTED, "%s is built for %s, but the ranks' runtime for %s",
                         kind->info.name, kind->info.target, transport->device->target);
  }
  if (!ranks->exchange) return tilemlp_ok();
  if (kind->facts.why_not_split) {
    return tilemlp_error(TILEMLP_UNSUPPORTED, "config.tensor cannot split %s: %s", kind->info.name,
                         kind->facts.why_not_split);
  }
  int64_t units = 0;
  TILEMLP_TRY(ranks->splitter->count_units(&transport->config.tensor, &kind->facts, &units));
  return tilemlp_open_kind(kind, &transport->config, units);
}

static int32_t find_kind(const tilemlp_kinds *kinds, const tilemlp_kind *wanted) {
  int32_t i = 0;
  for (; i < kinds->count; i++) {
    const tilemlp_kind *kind = &kinds->list[i];
    if (kind->bundle.create == wanted->bundle.create && kind->no_dx == wanted->no_dx &&
        kind->no_routing_grad == wanted->no_routing_grad &&
        memcmp(kind->frozen, wanted->frozen, sizeof kind->frozen) == 0) {
      break;
    }
  }
  return i;
}

static bool is_null_or(const void *given, const void *expected) {
  return !given || given == expected;
}

/* Whatever is given under a name that has no tensor of its own must repeat its owner's. */
static tilemlp_status check_names(const tilemlp_kind *kind, const tilemlp_mlp_options *options,
                                  const char *name) {
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    if (kind->info.shapes[i].rows > 0) continue;
    if (!options->weights[i] && !options->grads[i] && !options->carries[i]) continue;
    const tilemlp_param param = (tilemlp_param)i;
    const tilemlp_param owner = kind->facts.params[i].owner;
    if (owner == param) {
      return tilemlp_error(TILEMLP_BAD_ARGUMENT, "%s is given %s, which %s does not have", name,
                           tilemlp_param_name(param), kind->info.name);
    }
    const char *difference = NULL;
    if (!is_null_or(options->carries[i], options->carries[owner])) difference = "a different carry";
    if (!is_null_or(options->grads[i], options->grads[owner]))
      difference = "a different gradient buffer";
    if (options->weights[i] && (options->weights[i] != options->weights[owner] ||
                                options->frozen[i] != options->frozen[owner])) {
      difference = "differently";
    }
    if (!difference) continue;
    return tilemlp_error(TILEMLP_BAD_ARGUMENT, "%s.%s is tied to %s, but is given %s", name,
                         tilemlp_param_name(param), tilemlp_param_name(owner), difference);
  }
  return tilemlp_ok();
}

/* NF4's codes are frozen, and are held and gathered as if each four were one bf16. */
enum { CODES_PER_ELEMENT = 4 };

static tilemlp_status check_codes(const tilemlp_mlp_options *options, const char *name, int param,
                                  tilemlp_shape shape) {
  const char *weight = tilemlp_param_name((tilemlp_param)param);
  if (options->grads[param]) {
    return tilemlp_error(TILEMLP_BAD_ARGUMENT,
                         "%s.%s is given a gradient buffer, but NF4 weights are frozen", name,
                         weight);
  }
  if (shape.rows * shape.cols % CODES_PER_ELEMENT == 0) return tilemlp_ok();
  return tilemlp_error(TILEMLP_UNSUPPORTED, "%s.%s is NF4, and so needs a multiple of %d elements",
                       name, weight, CODES_PER_ELEMENT);
}

static tilemlp_parameter draft_weight(const tilemlp_ranks *ranks, const addition *added,
                                      const tilemlp_mlp *mlp, int param, tilemlp_shape whole) {
  const tilemlp_ranks_config *config = &ranks->transport.config;
  const tilemlp_kind *kind = &ranks->kinds.list[mlp->kind];
  const tilemlp_mlp_options *options = &added->options;
  char name[2 * TILEMLP_NAME_BYTES];
  (void)snprintf(name, sizeof name, "%s.%s", mlp->name, tilemlp_param_name((tilemlp_param)param));
  const tilemlp_dtype dtype = kind->facts.params[param].dtype;
  const tilemlp_shape codes = {1, whole.rows * whole.cols / CODES_PER_ELEMENT};
  tilemlp_parameter draft = tilemlp_draft(config, &(tilemlp_parameter_options){
                                                      .name = name,
                                                      .values = options->weights[param],
                                                      .shape = dtype ? whole : codes,
                                                      .dtype = dtype ? dtype : TILEMLP_BF16,
                                                      .frozen = options->frozen[param] || !dtype,
                                                      .grad = options->grads[param],
                                                      .distinct = options->distinct,
                                                  });
  draft.of_mlp = true;
  draft.mlp_carry = config->lasting_carry && tilemlp_dtype_bytes(draft.grad_dtype) == 2;
  if (!options->frozen[param]) draft.carry = options->carries[param];
  if (ranks->fsdp && added->format != TILEMLP_GATHER_DTYPE && dtype) {
    const tilemlp_codec *codec = added->backends.codec;
    draft.format = codec->choose(added->format, &kind->facts, param, kind->info.shapes[param].cols,
                                 options->no_dx);
    if (draft.format.scaling) draft.codec = codec;
  }
  if (ranks->exchange) draft.slice = ranks->splitter->slice(&config->tensor, kind, param, whole);
  return draft;
}

static tilemlp_status add_weights(tilemlp_ranks *ranks, const addition *added, tilemlp_mlp *mlp) {
  const tilemlp_kind *kind = &ranks->kinds.list[mlp->kind];
  TILEMLP_TRY(check_names(kind, &added->options, mlp->name));
  const tilemlp_config whole = added->bundle.config(0);
  tilemlp_parameter drafts[TILEMLP_MAX_PARAMS];
  int count = 0;
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    if (!whole.shapes[i].rows) continue;
    if (kind->facts.params[i].dtype == TILEMLP_NONE) {
      TILEMLP_TRY(check_codes(&added->options, mlp->name, i, whole.shapes[i]));
    }
    drafts[count++] = draft_weight(ranks, added, mlp, i, whole.shapes[i]);
  }
  int32_t numbers[TILEMLP_MAX_PARAMS] = {0};
  TILEMLP_TRY(tilemlp_register(ranks, drafts, count, added->options.group, numbers));
  for (int i = 0, next = 0; i < TILEMLP_MAX_PARAMS; i++) {
    mlp->parameters[i] = whole.shapes[i].rows ? numbers[next++] : -1;
  }
  return tilemlp_ok();
}

static tilemlp_status append_mlp(tilemlp_ranks *ranks, const addition *added, int32_t *number) {
  const tilemlp_mlp_options *options = &added->options;
  tilemlp_mlp *mlps = tilemlp_grow(&ranks->transport, ranks->mlps, ranks->mlp_count, sizeof *mlps);
  if (mlps) ranks->mlps = mlps;
  tilemlp_kind *kinds =
      tilemlp_grow(&ranks->transport, ranks->kinds.list, ranks->kinds.count, sizeof *kinds);
  if (kinds) ranks->kinds.list = kinds;
  if (!mlps || !kinds) return ranks->transport.broken;

  /* Both are drafted past the end of their lists, and counted only if all goes well. */
  tilemlp_kind *fresh = &kinds[ranks->kinds.count];
  *fresh = (tilemlp_kind){.bundle = added->bundle,
                          .no_dx = options->no_dx,
                          .no_routing_grad = options->no_routing_grad};
  memcpy(fresh->frozen, options->frozen, sizeof fresh->frozen);
  tilemlp_mlp *mlp = &mlps[ranks->mlp_count];
  *mlp = (tilemlp_mlp){.kind = find_kind(&ranks->kinds, fresh)};
  (void)snprintf(mlp->name, sizeof mlp->name, "%s", options->name ? options->name : "an MLP");

  tilemlp_status status =
      mlp->kind == ranks->kinds.count ? open_for_this_rank(ranks, fresh) : tilemlp_ok();
  if (status.code == TILEMLP_OK) status = add_weights(ranks, added, mlp);
  if (status.code != TILEMLP_OK) {
    tilemlp_close_kind(fresh);
    return status;
  }
  tilemlp_mention(&ranks->meeting, TILEMLP_TOPIC_SPECS, kinds[mlp->kind].info.fingerprint);
  tilemlp_mention(&ranks->meeting, TILEMLP_TOPIC_PARAMETERS, options->no_dx);
  if (fresh->context) ranks->kinds.count++;
  *number = ranks->mlp_count++;
  return tilemlp_ok();
}

static tilemlp_status check_and_add(tilemlp_ranks *ranks, addition *added,
                                    const tilemlp_mlp_options *options, int32_t *number) {
  TILEMLP_TRY(tilemlp_read_struct(&added->options, sizeof added->options, options,
                                  offsetof(tilemlp_mlp_options, grads), "options"));
  if (!number) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "the mlp pointer is null");
  if (!added->bundle.config || !added->bundle.create)
    return tilemlp_error(TILEMLP_BAD_ARGUMENT, "bundle is empty");
  if ((unsigned)added->format > TILEMLP_GATHER_MXFP8) {
    return tilemlp_error(TILEMLP_BAD_ARGUMENT, "the gather format is unknown: %d",
                         (int)added->format);
  }
  TILEMLP_TRY(open_backends(ranks, added));
  return append_mlp(ranks, added, number);
}

tilemlp_status tilemlp_add_mlp(tilemlp_ranks *ranks, tilemlp_backends backends,
                               tilemlp_bundle bundle, tilemlp_gather format,
                               const tilemlp_mlp_options *options, int32_t *mlp) {
  if (!ranks) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "ranks is null");
  addition added = {.backends = backends, .bundle = bundle, .format = format};
  return tilemlp_note(&ranks->transport, check_and_add(ranks, &added, options, mlp));
}

/* A weak reference takes nothing from an archive, but finds what the program has linked anyway. */
#pragma weak tilemlp_tensor_splitter

tilemlp_status tilemlp_ranks_add_whole_mlp(tilemlp_ranks *ranks, tilemlp_bundle bundle,
                                           const tilemlp_mlp_options *options, int32_t *mlp) {
  const tilemlp_backends linked = {.splitter = &tilemlp_tensor_splitter};
  return tilemlp_add_mlp(ranks, linked, bundle, TILEMLP_GATHER_DTYPE, options, mlp);
}
