#include "ranks/tensor/rows.h"

#include "ranks/status.h"

#include <inttypes.h>

typedef struct span {
  const char *name;
  const void *data;
  int64_t bytes, alignment;
} span;

static tilemlp_status check_span(const span *one, const span *first) {
  const uintptr_t start = (uintptr_t)one->data;
  if (one->bytes == 0) return tilemlp_ok();
  if (!start) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "%s is null", one->name);
  if (start % (uintptr_t)one->alignment) {
    return tilemlp_error(TILEMLP_BAD_ARGUMENT, "%s is not aligned to its %" PRId64 "-byte elements",
                         one->name, one->alignment);
  }
  for (const span *other = first; other < one; other++) {
    if (other->bytes && start < (uintptr_t)other->data + (uintptr_t)other->bytes &&
        (uintptr_t)other->data < start + (uintptr_t)one->bytes) {
      return tilemlp_error(TILEMLP_BAD_ARGUMENT, "%s overlaps %s", one->name, other->name);
    }
  }
  return tilemlp_ok();
}

static tilemlp_status check_room(const char *name, int64_t given, int64_t needed) {
  if (given >= needed) return tilemlp_ok();
  return tilemlp_error(TILEMLP_TOO_SMALL,
                       "%s has %" PRId64 " bytes, but the plan needs %" PRId64 " bytes", name,
                       given, needed);
}

tilemlp_status tilemlp_check_rows(const tilemlp_split_call *call) {
  const tilemlp_args *args = call->args;
  const int64_t size = tilemlp_dtype_bytes(call->kind->info.dtype);
  const int64_t bytes = call->tokens * call->kind->info.hidden * size;
  const int64_t saved_bytes = call->tiles.count * call->shared->info.saved_bytes;
  const int64_t workspace_bytes = call->shared->info.workspace_bytes;
  TILEMLP_TRY(check_room("workspace", args->workspace_bytes, workspace_bytes));
  TILEMLP_TRY(check_room("saved", args->saved_bytes, saved_bytes));
  if (call->backward && call->kind->no_dx && args->dx) {
    return tilemlp_error(TILEMLP_BAD_ARGUMENT, "dx is given, but the plan does not want it");
  }
  const span spans[] = {{"x", args->x, bytes, size},
                        {"y", args->y, call->backward ? 0 : bytes, size},
                        {"dy", args->dy, call->backward && args->dy != args->x ? bytes : 0, size},
                        {"dx", args->dx, call->backward && !call->kind->no_dx ? bytes : 0, size},
                        {"saved", args->saved, saved_bytes, size},
                        {"workspace", args->workspace, workspace_bytes, 1}};
  for (size_t i = 0; i < sizeof spans / sizeof *spans; i++)
    TILEMLP_TRY(check_span(&spans[i], spans));
  return tilemlp_ok();
}
