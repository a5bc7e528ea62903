/* Which tensors are one parameter, and whether its copies on the ranks are equal. */
#include "ranks/suites.h"

#include "ranks/trial.h"
#include "support/device.h"
#include "support/numbers.h"

#include <stdlib.h>
#include <string.h>

static int64_t bytes_of(const model *m, const tensor *one) {
  return one->shape.rows * one->shape.cols * element_bytes(m->dtype);
}

/* Passes a block through the first block's memory, as a loader that frees each layer may. */
static tilemlp_status add_through_first(model *m, int index, bool distinct) {
  tilemlp_mlp_options options = TILEMLP_INIT(tilemlp_mlp_options);
  options.name = "block";
  options.distinct = distinct;
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    const tensor *one = m->blocks[index].params[i];
    if (!one) continue;
    options.weights[i] =
        memmove(m->blocks[0].params[i]->values, one->values, (size_t)bytes_of(m, one));
  }
  return layers[m->blocks[index].layer].add(m->ranks, &options, &m->blocks[index].number);
}

/* WIDE's weights are larger than the samples that every rank reads. */
void a_reused_address_is_no_tie(void) {
  for (int i = 0; i < 2; i++) {
    model *m = chain_of(i ? WIDE : STACKED, everyone.slow ? 2 : 8);
    model_open(m, config_for(i ? DDP : FSDP));
    for (int index = 0; index < m->block_count; index++)
      require_ok("add", add_through_first(m, index, false));
    EXPECT(describe_ranks(m).parameters == m->tensor_count);
    backward(forward(m, tokens_for(UNEVEN), in_tiles(TILEMLP_TILE_AUTO, 0)), false);
    model_destroy(m);
  }

  set_scene("one element differs, between the samples");
  model *m = model_create(WIDE);
  tensor *table = add_table(m, 1000, 0);
  require_ok("start", model_start(m, config_for(DDP)));
  ((float *)table->values)[(1000 * m->hidden) - 1] += 1;
  require_ok("add", model_add(m));
  expect_blame(try_to_agree(m, in_tiles(TILEMLP_TILE_AUTO, 0)), TILEMLP_PEER_ERROR, "ties");
  model_destroy(m);
}

/* Biases that start as zeros are equal in every layer, so their values say nothing. */
void a_doubtful_tie_is_refused(void) {
  model *m = chain_of(STACKED, 2);
  for (int i = 0; i < 2; i++) {
    const tensor *bias = m->blocks[i].params[TILEMLP_DOWN_BIAS];
    memset(bias->values, 0, (size_t)bytes_of(m, bias));
  }
  model_open(m, config_for(DDP));
  require_ok("add", add_through_first(m, 0, false));
  require_ok("a true tie", add_through_first(m, 0, false));
  EXPECT(describe_ranks(m).parameters == 4);
  expect_status(add_through_first(m, 1, false), TILEMLP_BAD_ARGUMENT,
                "block.down_bias has an earlier tensor's address");
  EXPECT(describe_ranks(m).parameters == 4);
  require_ok("add", add_through_first(m, 1, true));
  require_ok("add", add_through_first(m, 1, true));
  EXPECT(describe_ranks(m).parameters == 12);
  model_destroy(m);
}

static void expect_copies_to_differ(backend which, bool meets) {
  set_scene("%s", backend_name(which));
  model *m = chain_of(PLAIN, 2);
  const tensor *table = add_table(m, 3, 0);
  const tensor *odd = which == TENSOR ? table : m->blocks[1].params[TILEMLP_UP];
  float *last = (float *)odd->values + (odd->shape.rows * odd->shape.cols) - 1;
  const float right = *last;
  if (is_culprit()) *last *= 1 + 0x1p-22F;
  require_ok("start", model_start(m, config_for(which)));

  tilemlp_batch_options options = in_tiles(TILEMLP_TILE_AUTO, 0);
  options.most_tokens = meets ? 0 : 8;
  const char *cause = odd == table ? "values of table" : "values of block.up";
  if (meets) {
    expect_blame(try_to_agree(m, options), TILEMLP_PEER_ERROR, cause);
  } else {
    trial run = begin_with(m, options);
    expect_blame(end(&run), TILEMLP_PEER_ERROR, cause);
  }

  /* A trainer may still load its checkpoint into the shards. */
  tilemlp_shard shard = TILEMLP_INIT(tilemlp_shard);
  require_ok("shard", tilemlp_ranks_shard(m->ranks, odd == table ? 0 : 5, &shard));
  device_upload((float *)shard.weights + shard.count - 1, &right, sizeof right);
  train(m, tokens_for(UNEVEN), in_tiles(TILEMLP_TILE_AUTO, 0));
  model_destroy(m);
}

void copies_that_differ(void) {
  expect_copies_to_differ(DDP, false);
  expect_copies_to_differ(BORROWING, true);
  expect_copies_to_differ(TENSOR, true);
}

/* Under fsdp each element has one home, so whatever the other ranks pass for it does no harm. */
void shards_need_not_come_from_equal_tensors(void) {
  model *m = chain_of(PLAIN, 1);
  if (is_culprit()) *(float *)m->tensors[0].values += 1;
  require_ok("start", model_start(m, config_for(FSDP)));
  train(m, tokens_for(UNEVEN), in_tiles(TILEMLP_TILE_AUTO, 0));
  model_destroy(m);
}
