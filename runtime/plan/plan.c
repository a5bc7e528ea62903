/* A plan's options, checked and completed. schedule.c chooses its tiles. */
#include "plan.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Keeps every byte count far inside 64 bits. */
#define MAX_TOKENS (INT64_C(1) << 36)

static tilemlp_status check_numbers(const tilemlp_plan_options *options) {
  const int64_t tokens = options->tokens;
  TILEMLP_REFUSE_IF(tokens < 0, "tokens is negative: %" PRId64, tokens);
  TILEMLP_REFUSE_IF(tokens > MAX_TOKENS, "tokens is %" PRId64 "; the limit is %" PRId64, tokens,
                    MAX_TOKENS);
  TILEMLP_REFUSE_IF(options->block < 0, "block is negative: %" PRId64, options->block);
  TILEMLP_REFUSE_IF(options->keep < TILEMLP_KEEP_NONE, "keep is negative: %" PRId64, options->keep);
  TILEMLP_REFUSE_IF((unsigned)options->path > TILEMLP_PATH_LIBRARY, "path is unknown: %d",
                    (int)options->path);

  const tilemlp_tile_kind kind = options->tile.kind;
  const int64_t value = options->tile.value;
  TILEMLP_REFUSE_IF((unsigned)kind > TILEMLP_TILE_COUNT, "tile.kind is unknown: %d", (int)kind);
  TILEMLP_REFUSE_IF(kind == TILEMLP_TILE_SPEC && value, "tile.value is set, but tile.kind is not");
  TILEMLP_REFUSE_IF(kind == TILEMLP_TILE_BUDGET && value < 0,
                    "the tile budget is negative: %" PRId64, value);
  TILEMLP_REFUSE_IF((kind == TILEMLP_TILE_ROWS || kind == TILEMLP_TILE_COUNT) && value <= 0,
                    "tile %s must be positive, but is %s: %" PRId64,
                    kind == TILEMLP_TILE_ROWS ? "rows" : "count", value ? "negative" : "zero",
                    value);
  return TILEMLP_SUCCESS;
}

static tilemlp_status check_gradient_type(const tilemlp_layer *layer, tilemlp_dtype dtype,
                                          const char *name) {
  TILEMLP_REFUSE_IF(dtype != TILEMLP_NONE && dtype != TILEMLP_FP32 && dtype != layer->dtype,
                    "the gradient of %s has dtype %s, but must be fp32 or the weights' %s", name,
                    tilemlp_dtype_name(dtype), tilemlp_dtype_name(layer->dtype));
  return TILEMLP_SUCCESS;
}

static tilemlp_status choose_gradients(tilemlp_plan *plan) {
  const tilemlp_layer *layer = plan->context->layer;
  TILEMLP_TRY(check_gradient_type(layer, plan->options.dx, "x"));
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    const tilemlp_dtype dtype = plan->options.grads[i];
    if (dtype == TILEMLP_NONE) continue;
    const char *name = tilemlp_param_name((tilemlp_param)i);
    TILEMLP_TRY(check_gradient_type(layer, dtype, name));
    TILEMLP_REFUSE_IF(plan->context->shapes[i].rows == 0,
                      "a gradient is wanted for %s, which %s does not have", name, layer->name);
    plan->gradients |= TILEMLP_FOR(i);
    if (dtype != TILEMLP_FP32 && !plan->options.lasting_carry) plan->carried |= TILEMLP_FOR(i);
  }
  TILEMLP_REFUSE_IF(plan->options.routing_grad && !layer->routes,
                    "routing_grad is wanted, but %s has no routing", layer->name);
  if (plan->options.routing_grad) plan->gradients |= TILEMLP_FOR(TILEMLP_ROUTING);
  if (plan->options.dx != TILEMLP_NONE) plan->gradients |= TILEMLP_FOR(TILEMLP_DX);
  return TILEMLP_SUCCESS;
}

static tilemlp_status choose_path(tilemlp_plan *plan) {
  const tilemlp_path path = plan->options.path;
  const char *why_not = plan->context->device.why_not_fused;
  const int64_t block = plan->options.block;
  if (!why_not && block < plan->context->intermediate && block % TILEMLP_VECTOR_ELEMENTS) {
    why_not = "block is not a multiple of 8";
  }
  if (why_not && path == TILEMLP_PATH_FUSED) {
    return tilemlp_fail(TILEMLP_UNSUPPORTED, "the fused path is not available: %s", why_not);
  }
  plan->fused = !why_not && path != TILEMLP_PATH_LIBRARY;
  return TILEMLP_SUCCESS;
}

static void choose_kept_rows(tilemlp_plan *plan) {
  const tilemlp_context *context = plan->context;
  const int64_t alignment = context->layer->alignment;
  if (plan->options.keep <= 0 || !(plan->gradients & context->layer->keep_needs)) return;
  const int64_t least_bytes = tilemlp_place_saved(context, alignment, NULL, NULL);
  int64_t rows = smaller(plan->all_rows, plan->options.keep / least_bytes * alignment);

  /* A cut through the middle of a fused kernel's item would cost more than its rows save. */
  if (plan->fused && rows < plan->all_rows) rows -= rows % context->device.fused.item_rows;
  plan->kept_rows = rows;
  plan->saved_bytes = tilemlp_place_saved(context, rows, NULL, NULL);
}

tilemlp_status tilemlp_plan_create(tilemlp_context *context, const tilemlp_plan_options *options,
                                   tilemlp_plan **plan) {
  TILEMLP_REFUSE_IF(!context, "context is null");
  TILEMLP_REFUSE_IF(!plan, "the plan pointer is null");
  TILEMLP_TRY(tilemlp_check_size(options, offsetof(tilemlp_plan_options, lasting_carry),
                                 sizeof *options, "options"));
  TILEMLP_TRY(check_numbers(options));

  const tilemlp_layer *layer = context->layer;
  tilemlp_plan draft = {.context = context, .all_rows = options->tokens * larger(layer->routes, 1)};
  memcpy(&draft.options, options, options->size);
  if (options->tile.kind == TILEMLP_TILE_SPEC) draft.options.tile = layer->tile;
  if (options->keep == TILEMLP_KEEP_SPEC) draft.options.keep = layer->keep;
  if (layer->check_options)
    TILEMLP_TRY(layer->check_options(&draft.options, context->intermediate));
  TILEMLP_TRY(choose_gradients(&draft));
  TILEMLP_TRY(choose_path(&draft));
  choose_kept_rows(&draft);
  TILEMLP_TRY(tilemlp_choose_tiles(&draft));

  tilemlp_plan *made = malloc(sizeof *made);
  if (!made) return tilemlp_fail(TILEMLP_OUT_OF_MEMORY, "no host memory for a plan");
  *made = draft;
  *plan = made;
  return TILEMLP_SUCCESS;
}

tilemlp_status tilemlp_plan_describe(const tilemlp_plan *plan, tilemlp_plan_info *info) {
  TILEMLP_REFUSE_IF(!plan, "plan is null");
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
      .tiles = ceil_div(plan->all_rows, schedule->rows),
      .block = schedule->block,
      .blocks = ceil_div(plan->context->intermediate, schedule->block),
      .blocks_outer = schedule->blocks_outer,
      .kept_rows = plan->kept_rows,
  };
  for (int i = 0; i < layer->gradients_count; i++) {
    if (!layer->gradients[i].small && plan->backward_layout.sums[i].bytes) {
      info->sum_bytes = schedule->sum_bytes;
    }
  }
  return TILEMLP_SUCCESS;
}

void tilemlp_plan_destroy(tilemlp_plan *plan) { free(plan); }
