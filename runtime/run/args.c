/* Checks a call's arguments before anything is written. */
#include "../plan/plan.h"

#include <inttypes.h>
#include <string.h>

static void add_bytes(tilemlp_regions *all, tilemlp_region region) {
  if (region.bytes) all->list[all->count++] = region;
}

void tilemlp_add_region(tilemlp_regions *all, const char *prefix, const char *name,
                        const void *data, int64_t elements, tilemlp_dtype dtype) {
  const int64_t size = tilemlp_dtype_bytes(dtype);
  add_bytes(all, (tilemlp_region){prefix, name, data, elements * size, size});
}

static tilemlp_status check_bytes(const char *name, int64_t given, int64_t needed) {
  if (given >= needed) return TILEMLP_SUCCESS;
  return tilemlp_fail(TILEMLP_TOO_SMALL,
                      "%s has %" PRId64 " bytes, but the plan needs %" PRId64 " bytes", name, given,
                      needed);
}

/* A pointer that nothing would use is a mistake, most of all a gradient's. */
static tilemlp_status check_unused(const tilemlp_plan *plan, const tilemlp_args *args, int i,
                                   bool backward) {
  const char *name = tilemlp_param_name((tilemlp_param)i);
  TILEMLP_REFUSE_IF(args->weights[i] && plan->context->shapes[i].rows == 0,
                    "a weight is given for %s, which %s does not have", name,
                    plan->context->layer->name);
  TILEMLP_REFUSE_IF(backward && args->carries[i] && !has_lasting_carry(plan, i),
                    "a carry is given for %s, which needs lasting_carry and a 16-bit gradient",
                    name);
  TILEMLP_REFUSE_IF(backward && args->grads[i] && plan->options.grads[i] == TILEMLP_NONE,
                    "a gradient buffer is given for %s, but the plan does not want one", name);
  return TILEMLP_SUCCESS;
}

static void list_regions(const tilemlp_plan *plan, const tilemlp_args *args, bool backward,
                         tilemlp_regions *all) {
  const tilemlp_dtype dtype = plan->context->layer->dtype;
  const int64_t elements = args->tokens * plan->context->layer->hidden;
  tilemlp_add_region(all, "", "x", args->x, elements, dtype);
  if (backward) {
    const bool is_x = args->dy && args->dy == args->x;
    tilemlp_add_region(all, "", "dy", args->dy, is_x ? 0 : elements, dtype);
    tilemlp_add_region(all, "", "dx", args->dx, elements, plan->options.dx);
  } else {
    tilemlp_add_region(all, "", "y", args->y, elements,
                       plan->options.partial ? TILEMLP_FP32 : dtype);
  }
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    const char *name = tilemlp_param_name((tilemlp_param)i);
    const int64_t count = plan->context->shapes[i].rows * plan->context->shapes[i].cols;
    const int64_t bits = weight_bits(plan->context->layer, i);
    if (args->weights[i] || i != TILEMLP_DOWN_BIAS || !plan->options.partial) {
      add_bytes(all, (tilemlp_region){"the weight ", name, args->weights[i],
                                      ceil_div(count * bits, 8), ceil_div(bits, 8)});
    }
    if (!backward) continue;
    tilemlp_add_region(all, "the gradient of ", name, args->grads[i], count, wanted_type(plan, i));
    if (!has_lasting_carry(plan, i)) continue;
    add_bytes(all, (tilemlp_region){"the carry of ", name, args->carries[i], count, 1});
  }
  const int64_t size = tilemlp_dtype_bytes(dtype);
  add_bytes(all, (tilemlp_region){"", "saved", args->saved, plan->saved_bytes, size});
  add_bytes(all, (tilemlp_region){"", "workspace", args->workspace, plan->workspace_bytes, 1});
}

static tilemlp_status check_region(const tilemlp_region *one, const tilemlp_region *earlier) {
  const uintptr_t start = (uintptr_t)one->data;
  TILEMLP_REFUSE_IF(!one->data, "%s%s is null", one->prefix, one->name);
  TILEMLP_REFUSE_IF(start % (uintptr_t)one->alignment,
                    "%s%s is not aligned to its %" PRId64 "-byte elements", one->prefix, one->name,
                    one->alignment);
  for (const tilemlp_region *other = earlier; other < one; other++) {
    const uintptr_t other_start = (uintptr_t)other->data;
    TILEMLP_REFUSE_IF(start < other_start + (uintptr_t)other->bytes &&
                          other_start < start + (uintptr_t)one->bytes,
                      "%s%s overlaps %s%s", one->prefix, one->name, other->prefix, other->name);
  }
  return TILEMLP_SUCCESS;
}

tilemlp_status tilemlp_check_args(const tilemlp_plan *plan, const tilemlp_args *given,
                                  bool backward, tilemlp_args *args, bool *fused) {
  TILEMLP_REFUSE_IF(!plan, "plan is null");
  TILEMLP_TRY(tilemlp_check_size(given, offsetof(tilemlp_args, has_tokens), sizeof *args, "args"));
  memcpy(args, given, given->size);
  TILEMLP_REFUSE_IF(!args->has_tokens && args->tokens, "args.tokens is set, but has_tokens is not");
  TILEMLP_REFUSE_IF(args->tokens < 0 || args->tokens > plan->options.tokens,
                    "args.tokens is %" PRId64 ", but the plan serves 0 to %" PRId64, args->tokens,
                    plan->options.tokens);
  if (!args->has_tokens) args->tokens = plan->options.tokens;
  TILEMLP_TRY(check_bytes("workspace", args->workspace_bytes, plan->workspace_bytes));
  TILEMLP_TRY(check_bytes("saved", args->saved_bytes, plan->saved_bytes));
  TILEMLP_REFUSE_IF(backward && args->dx && plan->options.dx == TILEMLP_NONE,
                    "dx is given, but the plan does not want it");

  tilemlp_regions all = {.count = 0};
  list_regions(plan, args, backward, &all);
  const tilemlp_region *scalars = all.list + all.count; /* what the program adds, as a routing */
  const tilemlp_layer *layer = plan->context->layer;
  TILEMLP_REFUSE_IF(!layer->routes && (args->routing_indices || args->routing_weights),
                    "a routing is given, but %s takes none", layer->name);
  if (layer->check_args) TILEMLP_TRY(layer->check_args(&plan->options, args, backward, &all));
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) TILEMLP_TRY(check_unused(plan, args, i, backward));
  *fused = plan->fused && args->tokens > 0;
  for (const tilemlp_region *one = all.list; one < all.list + all.count; one++) {
    TILEMLP_TRY(check_region(one, all.list));
    const bool is_aligned = (uintptr_t)one->data % TILEMLP_VECTOR_BYTES == 0;
    if (!*fused || is_aligned || one >= scalars || one->data == args->workspace) continue;
    if (plan->options.path == TILEMLP_PATH_FUSED) {
      return tilemlp_fail(TILEMLP_UNSUPPORTED,
                          "%s%s is not 16-byte aligned, as the fused path needs", one->prefix,
                          one->name);
    }
    *fused = false;
  }
  return TILEMLP_SUCCESS;
}
