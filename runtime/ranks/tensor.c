/* An MLP whose intermediate dimension is split over ranks. For each tile the ranks gather their
 * rows, padded with zeros, each computes its term of the result, and the terms are summed:
 *
 *   collectives:  in 0 | in 1      | out 0, in 2 | out 1, in 3 | ...
 *   model:             | compute 0 | compute 1   | compute 2   | ...
 *
 * Tiles alternate between two slots. "in t" comes after "out t-2", which waits for "compute t-2",
 * so once a tile has arrived, its slot's last tile is done with. */
#include "internal.h"

#include <inttypes.h>

enum { EXCHANGE_ALIGN = 256 };

typedef struct slot {
  char *x, *dy;
  char *term; /* this rank's fp32 term of y or dx */
} slot;

typedef struct pipeline {
  tilemlp_ranks *ranks;
  const tilemlp_batch *batch;
  const tilemlp_kind *kind;
  const tilemlp_shared_plan *shared;
  const tilemlp_args *args;
  bool backward, has_result;
  tilemlp_dtype dtype;
  int64_t hidden;
  int64_t part; /* which of a tile's parts holds this rank's rows */
  slot slots[2];
} pipeline;

/* ---- The exchange: two slots, then fp32 sums for gradients that are narrower ---- */

int64_t tilemlp_tile_tokens(const tilemlp_ranks *ranks, int64_t rows) {
  return ranks->config.replicated_tokens ? rows : rows * ranks->config.tensor.ranks;
}

static int64_t aligned_bytes(int64_t count, tilemlp_dtype dtype) {
  return tilemlp_round_up(count * tilemlp_dtype_bytes(dtype), EXCHANGE_ALIGN);
}

static int64_t slot_bytes(int64_t count, tilemlp_dtype dtype) {
  return (2 * aligned_bytes(count, dtype)) + aligned_bytes(count, TILEMLP_FP32);
}

static int64_t param_count(const tilemlp_kind *kind, int param) {
  return kind->info.shapes[param].rows * kind->info.shapes[param].cols;
}

static int64_t sum_bytes(const tilemlp_ranks *ranks, const tilemlp_kind *kind, int param) {
  const bool narrow = tilemlp_grad_dtype(ranks, kind->info.dtype) != TILEMLP_FP32;
  if (!narrow || kind->frozen[param]) return 0;
  return aligned_bytes(param_count(kind, param), TILEMLP_FP32);
}

int64_t tilemlp_exchange_bytes(const tilemlp_ranks *ranks, int64_t rows) {
  int64_t most = 0;
  for (const tilemlp_kind *kind = ranks->kinds; kind < ranks->kinds + ranks->kind_count; kind++) {
    const tilemlp_context_info *layer = &kind->info;
    int64_t bytes = 2 * slot_bytes(tilemlp_tile_tokens(ranks, rows) * layer->hidden, layer->dtype);
    for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) bytes += sum_bytes(ranks, kind, i);
    most = tilemlp_max(most, bytes);
  }
  return most;
}

/* Places the slots, and points `local` at the sums. */
static void lay_out(pipeline *flow, const tilemlp_kind *kind, tilemlp_args *local) {
  const int64_t count = tilemlp_tile_tokens(flow->ranks, flow->batch->rows) * flow->hidden;
  const int64_t input_bytes = aligned_bytes(count, flow->dtype);
  char *next = flow->ranks->exchange;
  for (int i = 0; next && i < 2; i++, next += slot_bytes(count, flow->dtype)) {
    flow->slots[i] = (slot){next, next + input_bytes, next + (2 * input_bytes)};
  }
  for (int i = 0; next && i < TILEMLP_MAX_PARAMS; i++) {
    const int64_t bytes = sum_bytes(flow->ranks, kind, i);
    if (bytes && local->grads[i]) {
      local->grads[i] = next;
      local->add_grads[i] = false;
    }
    next += bytes;
  }
}

/* ---- One tile ---- */

/* How many elements of the caller's own rows a tile has. None, once they cannot be trusted. */
static int64_t own_count(const pipeline *flow, int64_t tile) {
  const int64_t left = flow->batch->options.tokens - (tile * flow->batch->rows);
  if (left <= 0 || tilemlp_has_failed(flow->ranks)) return 0;
  return tilemlp_min(left, flow->batch->rows) * flow->hidden;
}

static void gather_rows(const pipeline *flow, int64_t tile, const char *from, char *to) {
  tilemlp_ranks *ranks = flow->ranks;
  void *stream = ranks->config.collective_stream;
  const int64_t size = tilemlp_dtype_bytes(flow->dtype);
  const int64_t part_bytes = flow->batch->rows * flow->hidden * size;
  const int64_t own_bytes = own_count(flow, tile) * size;
  char *part = to + (flow->part * part_bytes);
  if (own_bytes) tilemlp_copy_bytes(ranks, part, from + (tile * part_bytes), own_bytes, stream);
  tilemlp_fill(ranks, part + own_bytes, 0, part_bytes - own_bytes, stream);
  if (ranks->config.replicated_tokens) return;
  tilemlp_communicate(
      ranks, &ranks->config.tensor,
      (tilemlp_collective){
          .kind = TILEMLP_ALL_GATHER, .send = part, .receive = to, .count = part_bytes});
}

static void bring_in(const pipeline *flow, int64_t tile) {
  if (tile >= flow->batch->tiles || !flow->slots[tile % 2].x) return;
  gather_rows(flow, tile, flow->args->x, flow->slots[tile % 2].x);
  if (flow->backward) gather_rows(flow, tile, flow->args->dy, flow->slots[tile % 2].dy);
  tilemlp_mark_collectives(flow->ranks, &flow->ranks->tile_arrived[tile % 2]);
}

static tilemlp_status compute(const pipeline *flow, int64_t tile, tilemlp_args local) {
  const slot *buffers = &flow->slots[tile % 2];
  local.x = buffers->x;
  local.dy = buffers->dy;
  local.y = buffers->term;
  local.dx = flow->has_result ? buffers->term : NULL;
  local.add_dx = false;
  if (local.saved) local.saved = (char *)local.saved + (tile * flow->shared->info.saved_bytes);
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) local.add_grads[i] |= tile > 0;

  /* Between tiles only the slots and the caller's result are written, and check_rows() has found
   * that apart from the workspace. No tile is computed after one has failed. */
  if (tile > 0) return tilemlp_layer_continue(flow->shared->plan, &local, flow->backward);
  return (flow->backward ? tilemlp_backward : tilemlp_forward)(flow->shared->plan, &local);
}

static void send_out(const pipeline *flow, int64_t tile) {
  tilemlp_ranks *ranks = flow->ranks;
  const tilemlp_ranks_config *config = &ranks->config;
  const int64_t count = flow->batch->rows * flow->hidden;
  char *terms = flow->slots[tile % 2].term;
  tilemlp_dtype dtype = TILEMLP_FP32;
  if (config->partial_sums_in_weights_type && flow->dtype != dtype) {
    char *narrow = flow->slots[tile % 2].x; /* which this tile has finished with */
    tilemlp_convert(ranks,
                    (tilemlp_conversion){narrow, terms, flow->dtype, dtype,
                                         tilemlp_tile_tokens(ranks, count), false},
                    config->collective_stream);
    terms = narrow;
    dtype = flow->dtype;
  }
  char *sum = terms + (flow->part * count * tilemlp_dtype_bytes(dtype));
  const tilemlp_collective_kind kind =
      config->replicated_tokens ? TILEMLP_ALL_REDUCE : TILEMLP_REDUCE_SCATTER;
  tilemlp_communicate(
      ranks, &config->tensor,
      (tilemlp_collective){
          .kind = kind, .send = terms, .receive = sum, .count = count, .dtype = dtype});

  const int64_t own = own_count(flow, tile);
  if (own == 0) return;
  char *result = flow->backward ? flow->args->dx : flow->args->y;
  tilemlp_convert(ranks,
                  (tilemlp_conversion){result + (tile * count * tilemlp_dtype_bytes(flow->dtype)),
                                       sum, flow->dtype, dtype, own,
                                       flow->backward && flow->args->add_dx},
                  config->collective_stream);
}

/* ---- All tiles ---- */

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

/* The layer sees only the slots, so the caller's own buffers are checked here. */
static tilemlp_status check_rows(const pipeline *flow) {
  const tilemlp_args *args = flow->args;
  const int64_t size = tilemlp_dtype_bytes(flow->dtype);
  const int64_t bytes = flow->batch->options.tokens * flow->hidden * size;
  const int64_t saved_bytes = flow->batch->tiles * flow->shared->info.saved_bytes;
  const int64_t workspace_bytes = flow->shared->info.workspace_bytes;
  TILEMLP_TRY(check_room("workspace", args->workspace_bytes, workspace_bytes));
  TILEMLP_TRY(check_room("saved", args->saved_bytes, saved_bytes));
  if (!flow->has_result && args->dx) {
    return tilemlp_error(TILEMLP_BAD_ARGUMENT, "dx is given, but the plan does not want it");
  }
  const span spans[] = {{"x", args->x, bytes, size},
                        {"y", args->y, flow->backward ? 0 : bytes, size},
                        {"dy", args->dy, flow->backward && args->dy != args->x ? bytes : 0, size},
                        {"dx", args->dx, flow->backward && flow->has_result ? bytes : 0, size},
                        {"saved", args->saved, saved_bytes, size},
                        {"workspace", args->workspace, workspace_bytes, 1}};
  for (size_t i = 0; i < sizeof spans / sizeof *spans; i++)
    TILEMLP_TRY(check_span(&spans[i], spans));
  return tilemlp_ok();
}

/* Rounds the fp32 sums into the gradients, once. */
static void settle_sums(const pipeline *flow, const tilemlp_args *local) {
  const tilemlp_args *args = flow->args;
  for (int i = 0; i < TILEMLP_MAX_PARAMS && !tilemlp_has_failed(flow->ranks); i++) {
    if (local->grads[i] == args->grads[i]) continue;
    tilemlp_convert(flow->ranks,
                    (tilemlp_conversion){args->grads[i], local->grads[i], flow->dtype, TILEMLP_FP32,
                                         param_count(flow->kind, i), args->add_grads[i]},
                    args->stream);
  }
}

void tilemlp_run_split(tilemlp_batch *batch, const tilemlp_mlp *mlp, const tilemlp_args *args,
                       bool backward) {
  tilemlp_ranks *ranks = batch->ranks;
  if (ranks->broken.code != TILEMLP_OK) return;
  const tilemlp_kind *kind = &ranks->kinds[mlp->kind];
  pipeline flow = {.ranks = ranks,
                   .batch = batch,
                   .kind = kind,
                   .shared = batch->plans[mlp->kind],
                   .args = args,
                   .backward = backward,
                   .has_result = !backward || !kind->no_dx,
                   .dtype = kind->info.dtype,
                   .hidden = kind->info.hidden,
                   .part = ranks->config.replicated_tokens ? 0 : ranks->config.tensor.rank};
  tilemlp_args local = *args;
  lay_out(&flow, kind, &local);
  if (!tilemlp_has_failed(ranks)) tilemlp_blame(ranks, mlp, check_rows(&flow));

  tilemlp_collectives_follow_model(ranks);
  bring_in(&flow, 0);
  for (int64_t tile = 0; tile < batch->tiles; tile++) {
    bring_in(&flow, tile + 1);
    tilemlp_model_follows(ranks, ranks->tile_arrived[tile % 2]);
    if (!tilemlp_has_failed(ranks)) tilemlp_blame(ranks, mlp, compute(&flow, tile, local));
    tilemlp_collectives_follow_model(ranks);
    if (flow.has_result) send_out(&flow, tile);
  }

  /* With no tokens anywhere, the gradients are still to be cleared. */
  if (batch->tiles == 0 && !tilemlp_has_failed(ranks)) {
    tilemlp_blame(ranks, mlp, compute(&flow, 0, local));
  }
  settle_sums(&flow, &local);
  tilemlp_mark_collectives(ranks, &ranks->tile_arrived[0]);
  tilemlp_model_follows(ranks, ranks->tile_arrived[0]);
}
