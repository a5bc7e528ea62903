/* Adds an MLP: finds this rank's slice of each weight, and a context to run it with. */
#include "internal.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* Where a rank's units begin. Cuts fall on multiples of 8, which the fused path needs, or of 16 in
 * FP8, or on whole kernel tiles where that leaves the slices nearly even. */
static int64_t first_unit(const tilemlp_layer_facts *layer, int32_t rank, int32_t ranks) {
  const int64_t units = layer->units;
  int64_t quantum = 128;
  if (units / ranks < 8 * quantum) quantum = units / ranks < 8 ? 1 : 8;
  quantum = tilemlp_max(quantum, layer->unit_alignment);
  return tilemlp_min(units, tilemlp_ceil_div(units, quantum) * rank / ranks * quantum);
}

/* Whatever the layout, a weight is a number of stretches that each run once through all units. */
static tilemlp_slice slice_param(const tilemlp_communicator *axis, const tilemlp_kind *kind,
                                 int param, tilemlp_shape whole) {
  const tilemlp_param_facts *facts = &kind->facts.params[param];
  const int64_t count = whole.rows * whole.cols;

  /* The down bias has no units. It lives on the first rank alone, and so is added once. */
  if (!facts->has_units) return (tilemlp_slice){0, count, 0, axis->rank == 0, true};

  const int64_t runs = (facts->units_in_cols ? whole.rows : 1) * (facts->stacked ? 2 : 1);
  const int64_t units = kind->facts.units;
  const int64_t per_unit = count / runs / units;
  return (tilemlp_slice){first_unit(&kind->facts, axis->rank, axis->ranks) * per_unit,
                         kind->info.intermediate * per_unit, units * per_unit, runs, true};
}

static tilemlp_status open_slice(const tilemlp_ranks *ranks, tilemlp_bundle bundle, int64_t units,
                                 tilemlp_context **context) {
  tilemlp_config config = bundle.config(units);
  config.multiprocessors = ranks->config.multiprocessors;
  config.tf32 = ranks->config.tf32;
  return bundle.create(&config, context);
}

/* Only a context shows the layer, which says where it may be cut. So the whole is opened first. */
static tilemlp_status open_context(const tilemlp_ranks *ranks, tilemlp_bundle bundle,
                                   tilemlp_context **context) {
  if (!tilemlp_is_split(ranks)) return open_slice(ranks, bundle, bundle.intermediate, context);
  tilemlp_context *whole = NULL;
  TILEMLP_TRY(open_slice(ranks, bundle, bundle.intermediate, &whole));
  const tilemlp_layer_facts facts = tilemlp_layer_facts_of(whole);
  const tilemlp_layer_facts *layer = &facts;
  tilemlp_destroy(whole);

  const tilemlp_communicator *axis = &ranks->config.tensor;
  if (layer->units / layer->unit_alignment < axis->ranks) {
    return tilemlp_error(TILEMLP_UNSUPPORTED,
                         "%" PRId64 " intermediate units cannot be split over %" PRId32 " ranks%s",
                         layer->units, axis->ranks,
                         layer->unit_alignment > 1 ? ": in FP8 each needs 16" : "");
  }
  const int64_t first = first_unit(layer, axis->rank, axis->ranks);
  return open_slice(ranks, bundle, first_unit(layer, axis->rank + 1, axis->ranks) - first, context);
}

static int32_t find_kind(const tilemlp_ranks *ranks, const tilemlp_kind *wanted) {
  int32_t i = 0;
  for (; i < ranks->kind_count; i++) {
    const tilemlp_kind *kind = &ranks->kinds[i];
    if (kind->bundle.create == wanted->bundle.create && kind->no_dx == wanted->no_dx &&
        memcmp(kind->frozen, wanted->frozen, sizeof kind->frozen) == 0) {
      break;
    }
  }
  return i;
}

/* Whatever is given under a name that has no tensor of its own must repeat its owner's. */
static tilemlp_status check_names(const tilemlp_kind *kind, const tilemlp_mlp_options *options,
                                  const char *name) {
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    if (kind->info.shapes[i].rows > 0 || !options->weights[i]) continue;
    const tilemlp_param param = (tilemlp_param)i;
    const tilemlp_param owner = kind->facts.params[i].owner;
    if (owner == param) {
      return tilemlp_error(TILEMLP_BAD_ARGUMENT, "%s is given %s, which %s does not have", name,
                           tilemlp_param_name(param), kind->info.name);
    }
    if (options->weights[i] != options->weights[owner] ||
        options->frozen[i] != options->frozen[owner]) {
      return tilemlp_error(TILEMLP_BAD_ARGUMENT, "%s.%s is tied to %s, but is given differently",
                           name, tilemlp_param_name(param), tilemlp_param_name(owner));
    }
  }
  return tilemlp_ok();
}

static tilemlp_status add_weights(tilemlp_ranks *ranks, const tilemlp_kind *kind,
                                  tilemlp_gather format, const tilemlp_mlp_options *options,
                                  tilemlp_mlp *mlp) {
  if (strcmp(kind->info.target, ranks->device->target) != 0) {
    return tilemlp_error(TILEMLP_UNSUPPORTED, "%s is built for %s, but the ranks' runtime for %s",
                         kind->info.name, kind->info.target, ranks->device->target);
  }
  TILEMLP_TRY(check_names(kind, options, mlp->name));
  const tilemlp_config whole = kind->bundle.config(0);
  tilemlp_parameter drafts[TILEMLP_MAX_PARAMS];
  int count = 0;
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    if (whole.shapes[i].rows == 0) continue;
    char name[2 * TILEMLP_NAME_BYTES];
    (void)snprintf(name, sizeof name, "%s.%s", mlp->name, tilemlp_param_name((tilemlp_param)i));
    drafts[count] = tilemlp_draft(ranks, &(tilemlp_parameter_options){
                                             .name = name,
                                             .values = options->weights[i],
                                             .shape = whole.shapes[i],
                                             .dtype = whole.dtype,
                                             .frozen = options->frozen[i],
                                         });
    drafts[count].of_mlp = true;
    if (ranks->config.fsdp) {
      drafts[count].travel = tilemlp_choose_travel(kind, i, format, options->no_dx);
    }
    if (tilemlp_is_split(ranks)) {
      drafts[count].slice = slice_param(&ranks->config.tensor, kind, i, whole.shapes[i]);
    }
    count++;
  }
  int32_t numbers[TILEMLP_MAX_PARAMS] = {0};
  TILEMLP_TRY(tilemlp_register(ranks, drafts, count, options->group, numbers));
  for (int i = 0, next = 0; i < TILEMLP_MAX_PARAMS; i++) {
    mlp->parameters[i] = whole.shapes[i].rows ? numbers[next++] : -1;
  }
  return tilemlp_ok();
}

static tilemlp_status add_mlp(tilemlp_ranks *ranks, tilemlp_bundle bundle, tilemlp_gather format,
                              const tilemlp_mlp_options *options, int32_t *number) {
  TILEMLP_TRY(tilemlp_check_size(options, sizeof *options, "options"));
  if (!number) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "the mlp pointer is null");
  if (!bundle.config || !bundle.create)
    return tilemlp_error(TILEMLP_BAD_ARGUMENT, "bundle is empty");
  if ((unsigned)format > TILEMLP_GATHER_MXFP8) {
    return tilemlp_error(TILEMLP_BAD_ARGUMENT, "the gather format is unknown: %d", (int)format);
  }
  tilemlp_mlp *mlps = tilemlp_grow(ranks, ranks->mlps, ranks->mlp_count, sizeof *mlps);
  if (mlps) ranks->mlps = mlps;
  tilemlp_kind *kinds = tilemlp_grow(ranks, ranks->kinds, ranks->kind_count, sizeof *kinds);
  if (kinds) ranks->kinds = kinds;
  if (!mlps || !kinds) return ranks->broken;

  /* Both are drafted past the end of their lists, and counted only if all goes well. */
  tilemlp_kind *fresh = &kinds[ranks->kind_count];
  *fresh = (tilemlp_kind){.bundle = bundle, .no_dx = options->no_dx};
  memcpy(fresh->frozen, options->frozen, sizeof fresh->frozen);
  tilemlp_mlp *mlp = &mlps[ranks->mlp_count];
  *mlp = (tilemlp_mlp){.kind = find_kind(ranks, fresh)};
  (void)snprintf(mlp->name, sizeof mlp->name, "%s", options->name ? options->name : "an MLP");
  if (mlp->kind == ranks->kind_count) {
    TILEMLP_TRY(open_context(ranks, bundle, &fresh->context));
    fresh->facts = tilemlp_layer_facts_of(fresh->context);
    fresh->info = TILEMLP_INIT(tilemlp_context_info);
    (void)tilemlp_context_describe(fresh->context, &fresh->info);
  }

  const tilemlp_kind *kind = &kinds[mlp->kind];
  const tilemlp_status status = add_weights(ranks, kind, format, options, mlp);
  if (status.code != TILEMLP_OK) {
    tilemlp_destroy(fresh->context);
    return status;
  }
  tilemlp_mix(ranks, TILEMLP_TOPIC_SPECS, kind->info.fingerprint);
  tilemlp_mix(ranks, TILEMLP_TOPIC_PARAMETERS, options->no_dx);
  if (fresh->context) ranks->kind_count++;
  *number = ranks->mlp_count++;
  return tilemlp_ok();
}

tilemlp_status tilemlp_ranks_add_mlp_as(tilemlp_ranks *ranks, tilemlp_bundle bundle,
                                        tilemlp_gather format, const tilemlp_mlp_options *options,
                                        int32_t *mlp) {
  if (!ranks) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "ranks is null");
  return tilemlp_note(ranks, add_mlp(ranks, bundle, format, options, mlp));
}

tilemlp_status tilemlp_ranks_add_mlp(tilemlp_ranks *ranks, tilemlp_bundle bundle,
                                     const tilemlp_mlp_options *options, int32_t *mlp) {
  return tilemlp_ranks_add_mlp_as(ranks, bundle, TILEMLP_GATHER_DTYPE, options, mlp);
}
