/* 16-bit gradients over many micro-batches, against the one process's fp32 sums. */
#include "ranks/suites.h"

#include <stdio.h>

static double error_after(backend which, layer_id layer, int micro_batches, bool lasting) {
  model *m = chain_of(layer, 1);
  tilemlp_ranks_config config = config_for(which);
  config.grads_in_weights_type = true;
  config.lasting_carry = lasting;
  require_ok("start", model_start(m, config));
  for (int left = micro_batches - 1; left >= 0; left--) {
    tilemlp_batch_options options = in_tiles(TILEMLP_TILE_COUNT, everyone.slow ? 1 : 2);
    options.accumulate = left > 0;

    /* The first rank begins with no tokens, while its carry still holds garbage. */
    const bool is_first = left > 0 && left == micro_batches - 1;
    backward(forward(m, tokens_for(is_first ? SOME_EMPTY : EVEN), options), false);
  }
  const double error = gradient_error(m);
  model_destroy(m);
  return error;
}

static void expect_no_growth(backend which) {
  set_scene("%s", backend_name(which));
  const int many = everyone.slow || everyone.ranks > 2 ? 24 : 128;

  /* fsdp reduces each micro-batch in 16 bits. Rounding the total of those is one more rounding,
   * which a step has from its second micro-batch on. */
  const int few = which == FSDP || which == TENSOR_FSDP ? 2 : 1;
  const double base = error_after(which, NARROW, few, true);
  const double carried = error_after(which, NARROW, many, true);
  if (!(carried <= 1.2 * base)) {
    complain("rank %d: the error is %.5f after %d, and %.5f after %d", everyone.rank, base, few,
             carried, many);
  }
  if (everyone.slow || everyone.ranks > 2 || which == BORROWING || which == EMITTING) return;

  const double plain = error_after(which, NARROW, many, false);
  EXPECT(plain > 2 * base);
  if (everyone.rank > 0) return;
  printf("note: %s: bf16 error %.4f after %d; after %d, %.4f with a carry and %.4f without\n",
         backend_name(which), base, few, many, carried, plain);
}

/* This layer is too small for a ratio of two errors to be steady. Rounding once to fp16 is off by
 * at most 2^-11, and by about 0.4 of that on average. */
static void expect_one_rounding_in_fp16(void) {
  set_scene("fp16");
  EXPECT(error_after(TENSOR, THIN, 128, true) < 0.5 * 0x1p-11);
  EXPECT(error_after(TENSOR, THIN, 128, false) > 2 * 0x1p-11);
}

void errors_do_not_grow_with_micro_batches(void) {
  for (int which = 0; which < everyone.backends; which++) {
    const bool sampled =
        everyone.ranks == 2 && (which == FSDP || which == BORROWING || which == TENSOR);
    if (everyone.slow ? sampled : everyone.ranks <= 4) expect_no_growth(which);
  }
  if (everyone.ranks == 2 && !everyone.slow) expect_one_rounding_in_fp16();
}

/* The trainer adds to the gradient between two of the MLP's terms, and knows of no carry. */
void a_carry_beside_the_trainers_own_terms(void) {
  for (backend which = DDP; which <= BORROWING; which++) {
    if (everyone.slow && which != FSDP) continue;
    set_scene("%s", backend_name(which));
    model *m = chain_of(NARROW, 1);
    tensor *up = m->blocks[0].params[TILEMLP_UP];
    up->in_block = false; /* so that it is added as the trainer's own first */
    add_operation(m, (operation){EMBED, .table = up});
    add_operation(m, (operation){MLP, .mlp = &m->blocks[0]});
    add_operation(m, (operation){EMBED, .table = up});
    tilemlp_ranks_config config = config_for(which);
    config.grads_in_weights_type = config.lasting_carry = true;
    require_ok("start", model_start(m, config));
    for (int step = 0; step < 2; step++) {
      tilemlp_batch_options options = in_tiles(TILEMLP_TILE_AUTO, 0);
      options.accumulate = true;
      backward(forward(m, tokens_for(SOME_EMPTY), options), false);
      train(m, tokens_for(UNEVEN), in_tiles(TILEMLP_TILE_AUTO, 0));
    }
    model_destroy(m);
  }
}
