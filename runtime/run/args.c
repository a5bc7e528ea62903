#include "args.h"

#include "../plan/status.h"

#include <inttypes.h>
#include <string.h>

typedef struct buffer {
  const char *prefix, *name; /* read together: "the gradient of " "up" */
  const void *data;
  int64_t bytes, alignment;
} buffer;

typedef struct buffers {
  buffer list[(3 * TILEMLP_MAX_PARAMS) + 5];
  int count;
} buffers;

/* Empty buffers may be anything, null included. */
static void add_buffer(buffers *all, const char *prefix, const char *name, const void *data,
                       int64_t elements, tilemlp_dtype dtype) {
  const int64_t size = tilemlp_dtype_bytes(dtype);
  if (elements * size == 0) return;
  all->list[all->count++] = (buffer){prefix, name, data, elements * size, size};
}

static tilemlp_status check_bytes(const char *name, int64_t given, int64_t needed) {
  if (given >= needed) return tilemlp_success();
  return tilemlp_fail(TILEMLP_TOO_SMALL,
                      "%s has %" PRId64 " bytes, but the plan needs %" PRId64 " bytes", name, given,
                      needed);
}

/* A pointer that nothing would use is a mistake, most of all a gradient's. */
static tilemlp_status check_unused(const tilemlp_plan *plan, const tilemlp_args *args,
                                   tilemlp_param param, bool backward) {
  const tilemlp_layer *layer = plan->context->layer;
  const tilemlp_param owner = tilemlp_owner(layer, param);
  const char *name = tilemlp_param_name(param);
  const void *weight = args->weights[param];
  const void *grad = backward ? args->grads[param] : NULL;
  if ((weight && weight != args->weights[owner]) || (grad && grad != args->grads[owner])) {
    return tilemlp_fail(TILEMLP_BAD_ARGUMENT,
                        "%s is tied to %s, so its pointers must be null or the same as those", name,
                        tilemlp_param_name(owner));
  }
  if (backward && args->add_grads[param] && !args->add_grads[owner]) {
    return tilemlp_fail(TILEMLP_BAD_ARGUMENT,
                        "%s is tied to %s, so add_grads must be set for that too", name,
                        tilemlp_param_name(owner));
  }
  if (weight && plan->context->shapes[owner].rows == 0) {
    return tilemlp_fail(TILEMLP_BAD_ARGUMENT, "a weight is given for %s, which %s does not have",
                        name, layer->name);
  }
  const void *carry = backward ? args->carries[param] : NULL;
  if (carry && (carry != args->carries[owner] || !has_lasting_carry(plan, (int)owner))) {
    return tilemlp_fail(TILEMLP_BAD_ARGUMENT,
                        "a carry is given for %s, but only a 16-bit gradient has one, in a plan "
                        "with lasting_carry",
                        name);
  }
  if (grad && plan->options.grads[owner] == TILEMLP_NONE) {
    return tilemlp_fail(TILEMLP_BAD_ARGUMENT,
                        "a gradient buffer is given for %s, but the plan does not want one", name);
  }
  return tilemlp_success();
}

static void list_buffers(const tilemlp_plan *plan, const tilemlp_args *args, bool backward,
                         buffers *all) {
  const tilemlp_dtype dtype = plan->context->layer->dtype;
  const int64_t elements = args->tokens * plan->context->layer->hidden;
  add_buffer(all, "", "x", args->x, elements, dtype);
  if (backward) {
    if (!args->dy || args->dy != args->x) add_buffer(all, "", "dy", args->dy, elements, dtype);
    add_buffer(all, "", "dx", args->dx, elements, plan->options.dx);
  } else {
    add_buffer(all, "", "y", args->y, elements, plan->options.partial ? TILEMLP_FP32 : dtype);
  }
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    const char *name = tilemlp_param_name((tilemlp_param)i);
    const int64_t count = plan->context->shapes[i].rows * plan->context->shapes[i].cols;
    if (args->weights[i] || i != TILEMLP_DOWN_BIAS || !plan->options.partial) {
      add_buffer(all, "the weight ", name, args->weights[i], count, dtype);
    }
    if (backward)
      add_buffer(all, "the gradient of ", name, args->grads[i], count, plan->options.grads[i]);
    if (backward && has_lasting_carry(plan, i)) {
      all->list[all->count++] = (buffer){"the carry of ", name, args->carries[i], count, 1};
    }
  }
  add_buffer(all, "", "saved", args->saved, plan->saved_bytes / tilemlp_dtype_bytes(dtype), dtype);
  if (plan->workspace_bytes) {
    all->list[all->count++] = (buffer){"", "workspace", args->workspace, plan->workspace_bytes, 1};
  }
}

static tilemlp_status check_buffer(const buffer *one, const buffer *earlier) {
  const uintptr_t start = (uintptr_t)one->data;
  if (!one->data) return tilemlp_fail(TILEMLP_BAD_ARGUMENT, "%s%s is null", one->prefix, one->name);
  if (start % (uintptr_t)one->alignment) {
    return tilemlp_fail(TILEMLP_BAD_ARGUMENT,
                        "%s%s is not aligned to its %" PRId64 "-byte elements", one->prefix,
                        one->name, one->alignment);
  }
  for (const buffer *other = earlier; other < one; other++) {
    const uintptr_t other_start = (uintptr_t)other->data;
    if (start < other_start + (uintptr_t)other->bytes &&
        other_start < start + (uintptr_t)one->bytes) {
      return tilemlp_fail(TILEMLP_BAD_ARGUMENT, "%s%s overlaps %s%s", one->prefix, one->name,
                          other->prefix, other->name);
    }
  }
  return tilemlp_success();
}

static tilemlp_status check_tokens(const tilemlp_plan *plan, const tilemlp_args *args) {
  if (!args->has_tokens && args->tokens) {
    return tilemlp_fail(TILEMLP_BAD_ARGUMENT, "args.tokens is set, but args.has_tokens is not");
  }
  if (args->tokens >= 0 && args->tokens <= plan->options.tokens) return tilemlp_success();
  return tilemlp_fail(TILEMLP_BAD_ARGUMENT,
                      "args.tokens is %" PRId64 ", but the plan serves 0 to %" PRId64, args->tokens,
                      plan->options.tokens);
}

tilemlp_status tilemlp_check_args(const tilemlp_plan *plan, const tilemlp_args *given,
                                  bool backward, tilemlp_args *args, bool *fused) {
  if (!plan) return tilemlp_fail(TILEMLP_BAD_ARGUMENT, "plan is null");
  TILEMLP_TRY(tilemlp_check_size(given, offsetof(tilemlp_args, has_tokens), sizeof *args, "args"));
  *args = (tilemlp_args){0};
  memcpy(args, given, given->size);
  TILEMLP_TRY(check_tokens(plan, args));
  if (!args->has_tokens) args->tokens = plan->options.tokens;
  TILEMLP_TRY(check_bytes("workspace", args->workspace_bytes, plan->workspace_bytes));
  TILEMLP_TRY(check_bytes("saved", args->saved_bytes, plan->saved_bytes));
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    TILEMLP_TRY(check_unused(plan, args, (tilemlp_param)i, backward));
  }
  if (backward && args->dx && plan->options.dx == TILEMLP_NONE) {
    return tilemlp_fail(TILEMLP_BAD_ARGUMENT, "dx is given, but the plan does not want it");
  }

  buffers all = {.count = 0};
  list_buffers(plan, args, backward, &all);
  *fused = plan->fused && args->tokens > 0;
  for (const buffer *one = all.list; one < all.list + all.count; one++) {
    TILEMLP_TRY(check_buffer(one, all.list));
    const bool is_aligned = (uintptr_t)one->data % TILEMLP_VECTOR_BYTES == 0;
    if (!*fused || is_aligned || one->data == args->workspace) continue;
    const char *fused_only = plan->context->layer->fused_only;
    if (fused_only || plan->options.path == TILEMLP_PATH_FUSED) {
      return tilemlp_fail(TILEMLP_UNSUPPORTED, "%s%s is not 16-byte aligned, as %s needs",
                          one->prefix, one->name, fused_only ? fused_only : "the fused path");
    }
    *fused = false;
  }
  return tilemlp_success();
}
