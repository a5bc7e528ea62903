/* What a schedule needs of memory, and where each part lies. */
#include "plan.h"

static int64_t place_buffer(const tilemlp_buffer *buffer, const tilemlp_lengths *lengths,
                            char *data, tilemlp_tensor *tensor) {
  const int64_t stride = length_of(buffer->cols, lengths);
  if (tensor) *tensor = (tilemlp_tensor){data, stride, buffer->element_bytes};
  return length_of(buffer->rows, lengths) * stride * buffer->element_bytes;
}

int64_t tilemlp_place_buffers(const tilemlp_plan *plan, const tilemlp_schedule *schedule,
                              uint32_t results, char *start, tilemlp_tensor *tensors) {
  const tilemlp_context *context = plan->context;
  const int64_t tokens = plan->options.tokens;
  const tilemlp_lengths lengths =
      lengths_of(schedule->rows, tokens, schedule->block, context->intermediate);
  int64_t end = 0;
  for (int i = 0; i < context->layer->buffers_count; i++) {
    const tilemlp_buffer *buffer = &context->layer->buffers[i];
    uint32_t needs = buffer->needs;
    if (plan->kept_rows < plan->all_rows) needs |= buffer->recompute_needs;
    if (buffer->is_carry) needs &= schedule->rows < plan->all_rows ? plan->carried : 0;
    if (needs != TILEMLP_ALWAYS && !(needs & results)) continue;
    end += place_buffer(buffer, &lengths, start ? start + end : NULL, tensors ? tensors + i : NULL);
  }
  return end;
}

int64_t tilemlp_place_saved(const tilemlp_context *context, int64_t rows, char *start,
                            tilemlp_tensor *tensors) {
  const tilemlp_lengths lengths = lengths_of(0, rows, 0, context->intermediate);
  int64_t end = 0;
  for (int i = 0; i < context->layer->saved_count; i++) {
    end += place_buffer(&context->layer->saved[i], &lengths, start ? start + end : NULL,
                        tensors ? tensors + i : NULL);
  }
  return end;
}

int64_t tilemlp_contributions(const tilemlp_plan *plan, const tilemlp_schedule *schedule,
                              const tilemlp_gradient *gradient) {
  const int64_t blocks = ceil_div(plan->context->intermediate, schedule->block);
  if (gradient->rows.axis == TILEMLP_TILE) return blocks;
  return ceil_div(plan->all_rows, schedule->rows) * (gradient->every_block ? blocks : 1);
}

static int64_t library_forward_bytes(const tilemlp_plan *plan, int64_t rows, int64_t block) {
  const tilemlp_schedule schedule = {.rows = rows, .block = block};
  return tilemlp_place_buffers(plan, &schedule, results_of(plan, false, false), NULL, NULL);
}

tilemlp_schedule tilemlp_fallback_schedule(const tilemlp_plan *plan) {
  const int64_t fixed = library_forward_bytes(plan, 0, plan->forward.block);
  const int64_t each = library_forward_bytes(plan, 1, plan->forward.block) - fixed;
  const int64_t room =
      plan->workspace_bytes - plan->forward_layout.staging_bytes - TILEMLP_WORKSPACE_ALIGN - fixed;
  tilemlp_schedule schedule = plan->forward;
  schedule.rows = smaller(schedule.rows, room / larger(1, each));
  return schedule;
}

/* Places backward's open sums after `end`, and returns where they end. */
static int64_t place_sums(const tilemlp_plan *plan, const tilemlp_schedule *schedule, int64_t end,
                          tilemlp_open_sum *sums) {
  const tilemlp_layer *layer = plan->context->layer;
  const int64_t tokens = plan->options.tokens;
  const int64_t units = plan->context->intermediate;

  /* A sum is open along the whole of the inner loop's axis, and one step of the outer loop's. */
  const tilemlp_lengths open = schedule->blocks_outer
                                   ? lengths_of(tokens, tokens, schedule->block, units)
                                   : lengths_of(schedule->rows, tokens, units, units);
  for (int i = 0; i < layer->gradients_count; i++) {
    const tilemlp_gradient *gradient = &layer->gradients[i];
    if (tilemlp_dtype_bytes(wanted_type(plan, gradient->result)) != 2) continue;
    if (tilemlp_contributions(plan, schedule, gradient) < 2) continue;
    tilemlp_open_sum *sum = &sums[i];
    sum->bytes = gradient->small ? 4 : schedule->sum_bytes;
    if (sum->bytes == 1 && has_lasting_carry(plan, gradient->result)) continue;
    sum->offset = round_up(end, TILEMLP_WORKSPACE_ALIGN);
    sum->stride = length_of(gradient->cols, &open);
    end = sum->offset + (length_of(gradient->rows, &open) * sum->stride * sum->bytes);
  }
  return end;
}

/* Forward always has room to fall back to the library, if only by one token at a time. */
tilemlp_layout tilemlp_lay_out(const tilemlp_plan *plan, const tilemlp_schedule *schedule,
                               bool backward) {
  tilemlp_layout layout = {0};
  int64_t end =
      tilemlp_place_buffers(plan, schedule, results_of(plan, backward, plan->fused), NULL, NULL);
  end = backward ? place_sums(plan, schedule, end, layout.sums)
                 : larger(end, library_forward_bytes(plan, 1, schedule->block));

  /* Staging grows with the rest, so that a small budget is not spent on it. The fused path needs it
   * only for its counters, and for calls that fall back to the library. */
  const tilemlp_machine *machine = machine_of(plan);
  const int64_t share = end / (plan->fused && !machine->stages_sums ? 64 : 8);
  const int64_t bytes = larger(machine->min_staging, smaller(share, machine->max_staging));
  layout.staging_bytes = round_up(bytes, TILEMLP_WORKSPACE_ALIGN);

  /* The last term lets the caller's pointer have any alignment. */
  layout.total_bytes = layout.staging_bytes + end + TILEMLP_WORKSPACE_ALIGN;
  return layout;
}
