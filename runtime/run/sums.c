/* Gradients are summed over tiles or blocks with more bits than they keep, and rounded once. */
#include "../plan/plan.h"

tilemlp_sum tilemlp_callers_sum(const tilemlp_call *call, int result, tilemlp_matrix window) {
  const tilemlp_args *args = call->args;
  tilemlp_sum sum = {.out = window,
                     .fp32 = wanted_type(call->plan, result) == TILEMLP_FP32,
                     .add = result == TILEMLP_DX ? args->add_dx : args->add_grads[result]};
  if (has_lasting_carry(call->plan, result)) {
    const ptrdiff_t element = ((char *)window.data - call->grads[result].data) / 2;
    sum.carry = (int8_t *)args->carries[result] + element;
    sum.carry_stride = window.stride;
    sum.read_carry = sum.add;
    sum.write_carry = true;
  }
  return sum;
}

/* A tile's part of a gradient's scratch, which spans only one step of the outer loop. */
static tilemlp_matrix open_part(const tilemlp_call *call, const tilemlp_tile *tile, int index) {
  const tilemlp_gradient *gradient = &call->plan->context->layer->gradients[index];
  const tilemlp_open_sum *sum = &call->plan->backward_layout.sums[index];
  const bool blocks_outer = call->plan->backward.blocks_outer;
  const tilemlp_lengths counts = lengths_of(tile->tokens.count, 0, tile->units.count, 0);
  tilemlp_lengths starts = {{0}};
  if (blocks_outer) starts.of[TILEMLP_TILE] = tile->tokens.start;
  if (!blocks_outer) starts.of[TILEMLP_BLOCK] = tile->units.start;
  return tilemlp_window(
      (tilemlp_tensor){call->body + sum->offset, sum->stride, sum->bytes},
      (tilemlp_range){length_of(gradient->rows, &starts), length_of(gradient->rows, &counts)},
      (tilemlp_range){length_of(gradient->cols, &starts), length_of(gradient->cols, &counts)});
}

tilemlp_share tilemlp_share_of(const tilemlp_call *call, const tilemlp_tile *tile, int index,
                               tilemlp_matrix window) {
  const tilemlp_gradient *gradient = &call->plan->context->layer->gradients[index];
  if (!tilemlp_wants(call, TILEMLP_FOR(gradient->result))) return (tilemlp_share){.closes = false};
  const bool over_units = gradient->rows.axis == TILEMLP_TILE;
  const tilemlp_range part = over_units ? tile->units : tile->tokens;
  const tilemlp_range block = gradient->every_block ? tile->units : (tilemlp_range){0, call->units};
  const bool first = part.start == 0 && block.start == 0;
  const bool last = part.start + part.count == (over_units ? call->units : call->tokens) &&
                    block.start + block.count == call->units;

  tilemlp_sum sum = tilemlp_callers_sum(call, gradient->result, window);
  const int scratch_bytes = first && last ? 0 : call->plan->backward_layout.sums[index].bytes;
  if (scratch_bytes == 4) {
    const tilemlp_sum open = {.out = open_part(call, tile, index), .fp32 = true, .add = !first};
    return (tilemlp_share){open, last, sum};
  }
  sum.add = sum.add || !first;
  if (sum.carry) {
    sum.read_carry = sum.add;
  } else if (scratch_bytes == 1) {
    const tilemlp_matrix carry = open_part(call, tile, index);
    sum.carry = carry.data;
    sum.carry_stride = carry.stride;
    sum.read_carry = !first;
    sum.write_carry = !last;
  }
  return (tilemlp_share){.sum = sum};
}

const char *tilemlp_close(const tilemlp_call *call, const tilemlp_share *share) {
  const tilemlp_target *target = call->plan->context->layer->target;
  return share->closes ? target->round_into(&call->queue, &share->gradient, &share->sum.out) : NULL;
}
