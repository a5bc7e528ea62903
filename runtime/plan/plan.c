/* A plan's options, checked and completed. schedule.c chooses its tiles. */
#include "plan.h"

#include "extent.h"
#include "layout.h"
#include "schedule.h"
#include "status.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Keeps every byte count far inside 64 bits. */
#define MAX_TOKENS (INT64_C(1) << 36)

static tilemlp_status check_counts(const tilemlp_plan_options *options) {
  if (options->tokens < 0) {
    return tilemlp_fail(TILEMLP_BAD_ARGUMENT, "tokens is negative: %" PRId64, options->tokens);
  }
  if (options->tokens > MAX_TOKENS) {
    return tilemlp_fail(TILEMLP_BAD_ARGUMENT, "tokens is %" PRId64 "; the limit is %" PRId64,
                        options->tokens, MAX_TOKENS);
  }
  if (options->block < 0) {
    return tilemlp_fail(TILEMLP_BAD_ARGUMENT, "block is negative: %" PRId64, options->block);
  }
  if (options->keep < TILEMLP_KEEP_NONE) {
    return tilemlp_fail(TILEMLP_BAD_ARGUMENT, "keep is negative: %" PRId64, options->keep);
  }
  return tilemlp_success();
}

static tilemlp_status check_tile(tilemlp_tile_policy tile) {
  switch (tile.kind) {
  case TILEMLP_TILE_SPEC:
    if (tile.value == 0) return tilemlp_success();
    return tilemlp_fail(TILEMLP_BAD_ARGUMENT, "tile.value is set, but tile.kind is not");
  case TILEMLP_TILE_AUTO:
    return tilemlp_success();
  case TILEMLP_TILE_BUDGET:
    if (tile.value >= 0) return tilemlp_success();
    return tilemlp_fail(TILEMLP_BAD_ARGUMENT, "the tile budget is negative: %" PRId64, tile.value);
  case TILEMLP_TILE_ROWS:
  case TILEMLP_TILE_COUNT:
    if (tile.value > 0) return tilemlp_success();
    return tilemlp_fail(TILEMLP_BAD_ARGUMENT, "tile %s must be positive, but is %s: %" PRId64,
                        tile.kind == TILEMLP_TILE_ROWS ? "rows" : "count",
                        tile.value ? "negative" : "zero", tile.value);
  default:
    return tilemlp_fail(TILEMLP_BAD_ARGUMENT, "tile.kind is unknown: %d", (int)tile.kind);
  }
}

static tilemlp_status check_gradient_type(const tilemlp_layer *layer, tilemlp_dtype dtype,
                                          const char *name) {
  if (dtype == TILEMLP_NONE || dtype == TILEMLP_FP32 || dtype == layer->dtype)
    return tilemlp_success();
  return tilemlp_fail(TILEMLP_BAD_ARGUMENT,
                      "the gradient of %s has dtype %s, but must be fp32 or the weights' %s", name,
                      tilemlp_dtype_name(dtype), tilemlp_dtype_name(layer->dtype));
}

/* A gradient asked for under a tied name becomes its owner's. */
static tilemlp_status choose_gradients(tilemlp_plan *plan) {
  const tilemlp_layer *layer = plan->context->layer;
  tilemlp_dtype *grads = plan->options.grads;
  TILEMLP_TRY(check_gradient_type(layer, plan->options.dx, "x"));
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    const tilemlp_dtype dtype = grads[i];
    if (dtype == TILEMLP_NONE) continue;
    const char *name = tilemlp_param_name((tilemlp_param)i);
    const tilemlp_param owner = tilemlp_owner(layer, (tilemlp_param)i);
    TILEMLP_TRY(check_gradient_type(layer, dtype, name));
    if (plan->context->shapes[owner].rows == 0) {
      return tilemlp_fail(TILEMLP_BAD_ARGUMENT,
                          "a gradient is wanted for %s, which %s does not have", name, layer->name);
    }
    if (grads[owner] != TILEMLP_NONE && grads[owner] != dtype) {
      return tilemlp_fail(TILEMLP_BAD_ARGUMENT,
                          "%s is tied to %s, but their gradients differ in dtype", name,
                          tilemlp_param_name(owner));
    }
    grads[i] = TILEMLP_NONE;
    grads[owner] = dtype;
    plan->gradients |= TILEMLP_FOR(owner);
  }
  if (plan->options.dx != TILEMLP_NONE) plan->gradients |= TILEMLP_FOR(TILEMLP_DX);
  return tilemlp_success();
}

static tilemlp_status insist_on_fused(tilemlp_plan *plan) {
  const tilemlp_layer *layer = plan->context->layer;
  const int64_t block = plan->options.block;
  if (plan->options.path == TILEMLP_PATH_LIBRARY) {
    return tilemlp_fail(TILEMLP_UNSUPPORTED, "%s computes in %s, which has no library path",
                        layer->name, layer->fused_only);
  }
  if (block < plan->context->intermediate && block % layer->alignment) {
    return tilemlp_fail(TILEMLP_UNSUPPORTED,
                        "block is %" PRId64 ", but %s needs a multiple of %" PRId64, block,
                        layer->fused_only, layer->alignment);
  }
  plan->fused = true;
  return tilemlp_success();
}

static tilemlp_status choose_path(tilemlp_plan *plan) {
  const tilemlp_path path = plan->options.path;
  if (path != TILEMLP_PATH_AUTO && path != TILEMLP_PATH_FUSED && path != TILEMLP_PATH_LIBRARY) {
    return tilemlp_fail(TILEMLP_BAD_ARGUMENT, "path is unknown: %d", (int)path);
  }
  if (plan->context->layer->fused_only) return insist_on_fused(plan);
  const char *why_not = plan->context->device.why_not_fused;
  const int64_t block = plan->options.block;
  if (!why_not && block < plan->context->intermediate && block % TILEMLP_VECTOR_ELEMENTS) {
    why_not = "block is not a multiple of 8";
  }
  if (why_not && path == TILEMLP_PATH_FUSED) {
    return tilemlp_fail(TILEMLP_UNSUPPORTED, "the fused path is not available: %s", why_not);
  }
  plan->fused = !why_not && path != TILEMLP_PATH_LIBRARY;
  return tilemlp_success();
}

static void choose_kept_rows(tilemlp_plan *plan) {
  const tilemlp_context *context = plan->context;
  const int64_t alignment = context->layer->alignment;
  if (plan->options.keep <= 0 || !(plan->gradients & context->layer->keep_needs)) return;
  const int64_t least_bytes = tilemlp_place_saved(context, alignment, NULL, NULL);
  int64_t rows = smaller(plan->options.tokens, plan->options.keep / least_bytes * alignment);

  /* A cut through the middle of a fused kernel's item would cost more than its rows save. */
  if (plan->fused && rows < plan->options.tokens) {
    rows -= rows % context->device.fused.item_rows;
  }
  plan->kept_rows = rows;
  plan->saved_bytes = tilemlp_place_saved(context, rows, NULL, NULL);
}

tilemlp_status tilemlp_plan_create(tilemlp_context *context, const tilemlp_plan_options *options,
                                   tilemlp_plan **plan) {
  if (!context) return tilemlp_fail(TILEMLP_BAD_ARGUMENT, "context is null");
  if (!plan) return tilemlp_fail(TILEMLP_BAD_ARGUMENT, "the plan pointer is null");
  TILEMLP_TRY(tilemlp_check_size(options, offsetof(tilemlp_plan_options, lasting_carry),
                                 sizeof *options, "options"));
  TILEMLP_TRY(check_counts(options));
  TILEMLP_TRY(check_tile(options->tile));

  tilemlp_plan draft = {.context = context};
  memcpy(&draft.options, options, options->size);
  if (options->tile.kind == TILEMLP_TILE_SPEC) draft.options.tile = context->layer->tile;
  if (options->keep == TILEMLP_KEEP_SPEC) draft.options.keep = context->layer->keep;
  TILEMLP_TRY(choose_gradients(&draft));
  TILEMLP_TRY(choose_path(&draft));
  choose_kept_rows(&draft);
  TILEMLP_TRY(tilemlp_choose_tiles(&draft));

  tilemlp_plan *made = malloc(sizeof *made);
  if (!made) return tilemlp_fail(TILEMLP_OUT_OF_MEMORY, "no host memory for a plan");
  *made = draft;
  *plan = made;
  return tilemlp_success();
}

tilemlp_status tilemlp_plan_describe(const tilemlp_plan *plan, tilemlp_plan_info *info) {
  if (!plan) return tilemlp_fail(TILEMLP_BAD_ARGUMENT, "plan is null");
  TILEMLP_TRY(tilemlp_check_size(info, sizeof *info, sizeof *info, "info"));
  const tilemlp_layer *layer = plan->context->layer;
  const tilemlp_schedule *schedule = &plan->backward;
  *info = (tilemlp_plan_info){
      .size = sizeof *info,
      .workspace_bytes = plan->workspace_bytes,
      .saved_bytes = plan->saved_bytes,
      .path = plan->fused ? TILEMLP_PATH_FUSED : TILEMLP_PATH_LIBRARY,
      .forward_rows = plan->forward.rows,
      .rows = schedule->rows,
      .tiles = ceil_div(plan->options.tokens, schedule->rows),
      .block = schedule->block,
      .blocks = ceil_div(plan->context->intermediate, schedule->block),
      .blocks_outer = schedule->blocks_outer,
      .kept_rows = plan->kept_rows,
  };
  for (int i = 0; i < layer->gradients.count; i++) {
    if (!layer->gradients.entries[i].small && plan->backward_layout.sums[i].bytes) {
      info->sum_bytes = schedule->sum_bytes;
    }
  }
  return tilemlp_success();
}

void tilemlp_plan_destroy(tilemlp_plan *plan) {
  free(plan);
}
