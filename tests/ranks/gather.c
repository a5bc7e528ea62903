/* Weights that are gathered as FP8 or MXFP8, against the whole weight quantised in one process. */
#include "ranks/suites.h"

#include "ranks/rounding.h"
#include "support/device.h"
#include "support/numbers.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef __SSE__
#include <xmmintrin.h>
#endif

static const tilemlp_gather FP8 = TILEMLP_GATHER_FP8, MXFP8 = TILEMLP_GATHER_MXFP8;
static const char *const format_names[] = {"dtype", "fp8", "mxfp8"};

static model *gathered_chain(layer_id which, int count, tilemlp_gather format) {
  model *m = chain_of(which, count);
  m->gather = format;
  return m;
}

static int64_t count_of(const tensor *one) { return one->shape.rows * one->shape.cols; }

static int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

static tilemlp_batch *agree(const model *m, int64_t keep, bool evaluation) {
  tilemlp_batch_options options = in_tiles(TILEMLP_TILE_AUTO, 0);
  options.keep = keep;
  options.evaluation = evaluation;
  tilemlp_batch *batch = NULL;
  require_ok("agree", tilemlp_ranks_agree(m->ranks, &options, &batch));
  return batch;
}

/* ---- What arrives ---- */

static tilemlp_shard shard_of(const model *m, const tensor *one, int32_t *number) {
  tilemlp_shard shard = TILEMLP_INIT(tilemlp_shard);
  for (*number = 0;; ++*number) {
    require_ok("shard", tilemlp_ranks_shard(m->ranks, *number, &shard));
    if (shard.values == one->values) return shard;
  }
}

/* Elements in a padded shard: a multiple of 32 rows, or of 8. */
static int64_t padded_count(const tensor *one, sharing how) {
  const int64_t quantum = how == WHOLE_TENSOR ? 8 : 32 * one->shape.cols;
  return divide_up(count_of(one), everyone.ranks * quantum) * quantum;
}

static int64_t message_bytes(const tensor *one, sharing how) {
  const int64_t count = padded_count(one, how);
  const int64_t cols = one->shape.cols;
  return divide_up(count + (how == WHOLE_TENSOR ? 4 : count / cols * divide_up(cols, 32)), 16) * 16;
}

static bool has_scale(const uint8_t *scales, int64_t index, int64_t cols, sharing how, float scale,
                      uint8_t exponent) {
  const int64_t row = index / cols, col = index % cols;
  if (how == ROW_BLOCKS) return scales[(row * divide_up(cols, 32)) + (col / 32)] == exponent;
  if (how == COLUMN_BLOCKS) return scales[(row / 32 * cols) + col] == exponent;
  float sent = 0;
  memcpy(&sent, scales, sizeof sent);
  return isnan(scale) ? isnan(sent) : sent == scale;
}

/* Whether a collective has brought exactly these codes and scales. */
static bool has_brought(const tilemlp_collective *sent, const tensor *one, sharing how,
                        const rounded *expected) {
  if (sent->kind != TILEMLP_ALL_GATHER || sent->count != message_bytes(one, how)) return false;
  const int64_t padded = padded_count(one, how);
  uint8_t *messages = allocate(everyone.ranks, sent->count);
  device_download(messages, sent->receive, everyone.ranks * sent->count);
  bool same = true;
  for (int64_t i = 0; same && i < count_of(one); i++) {
    const uint8_t *message = messages + (i / padded * sent->count);
    same = message[i % padded] == expected->codes[i] &&
           has_scale(message + padded, i % padded, one->shape.cols, how, expected->scale,
                     expected->exponents[i]);
  }
  free(messages);
  return same;
}

/* The thread flushes subnormal numbers meanwhile, as in a trainer that is linked with -ffast-math.
 */
static void acquire_flushing(tilemlp_batch *batch, int32_t number, tilemlp_pass pass,
                             const void **lent) {
  void *grad = NULL;
#ifdef __SSE__
  const unsigned usual = _mm_getcsr(), flushing = 0x8040;
  _mm_setcsr(usual | flushing);
#endif
  require_ok("acquire", tilemlp_acquire(batch, number, pass, lent, &grad));
#ifdef __SSE__
  EXPECT((_mm_getcsr() & flushing) == flushing);
  _mm_setcsr(usual);
#endif
}

/* Checks the bytes that came for a weight, and the values that a pass sees. Counts their NaNs. */
static int64_t expect_gathered(const model *m, tilemlp_batch *batch, const tensor *one,
                               tilemlp_pass pass, sharing how) {
  int32_t number = 0;
  const tilemlp_shard shard = shard_of(m, one, &number);
  const void *lent = NULL;
  acquire_flushing(batch, number, pass, &lent);
  double *actual = fetch(lent, m->dtype, count_of(one));
  double *whole = fetch(one->weights, m->dtype, count_of(one));
  rounded expected = {0};
  if (how != UNROUNDED) {
    expected = round_weight(whole, one->shape, how);
    bool brought = false;
    for (int i = everyone.recorded_count - 1; i >= 0 && !brought; i--) {
      brought = has_brought(&everyone.recorded[i], one, how, &expected);
    }
    EXPECT(brought);
    EXPECT(shard.first == everyone.rank * padded_count(one, how));
  }
  int64_t wrong = 0, nans = 0;
  for (int64_t i = 0; i < count_of(one); i++) {
    const double value = how == UNROUNDED ? whole[i] : expected.values[i];
    union {
      float wide;
      uint16_t half;
    } narrowed = {0};
    if (!isnan(value)) store_element(&narrowed, m->dtype, 0, value);
    wrong += isnan(value) ? !isnan(actual[i]) : actual[i] != load_element(&narrowed, m->dtype, 0);
    nans += isnan(actual[i]) != 0;
  }
  if (wrong) complain("rank %d: %lld of %s are wrong", everyone.rank, (long long)wrong, shard.name);
  require_ok("release", tilemlp_release(batch, number, pass));
  free_rounded(expected);
  free(actual);
  free(whole);
  return nans;
}

/* Every parameter of the first layer, in forward and in backward. Counts the NaNs of both. */
static int64_t expect_layer(model *m, int64_t keep) {
  const block *mlp = &m->blocks[0];
  tilemlp_batch *batch = agree(m, keep, false);
  int64_t nans = 0;
  for (int pass = TILEMLP_FORWARD; pass <= TILEMLP_BACKWARD; pass += 2) {
    for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
      if (!mlp->params[i]) continue;
      nans += expect_gathered(m, batch, mlp->params[i], pass,
                              expected_sharing(mlp->layer, i, m->gather, pass, keep));
    }
    /* Finishing it releases all groups, so that backward gathers afresh. */
    if (pass == TILEMLP_FORWARD) require_ok("finish", tilemlp_ranks_finish(agree(m, keep, true)));
    everyone.recorded_count = 0;
  }
  require_ok("finish", tilemlp_ranks_finish(batch));
  return nans;
}

static void set_element(const model *m, tensor *one, int64_t index, double value) {
  store_element(one->values, m->dtype, index, value);
}

/* Sizes spread over many binades, so that a block's scale decides what its elements keep. */
static void start_spread(model *m, backend which) {
  for (tensor *one = m->tensors; one < m->tensors + m->tensor_count; one++) {
    for (int64_t i = 0; i < count_of(one); i++) {
      const double value = load_element(one->values, m->dtype, i);
      if (isfinite(value)) set_element(m, one, i, ldexp(value, -(int)(random_bits(7, i) >> 60)));
    }
    device_upload(one->weights, one->values, count_of(one) * element_bytes(m->dtype));
  }
  require_ok("start", model_start(m, config_for(which)));
}

static void expect_bytes(layer_id which, tilemlp_gather format, int64_t keep) {
  set_scene("%s as %s, keeping %lld", layers[which].name, format_names[format], (long long)keep);
  model *m = gathered_chain(which, 1, format);
  start_spread(m, FSDP);
  EXPECT(expect_layer(m, keep) == 0);
  expect_same_weights(m);
  model_destroy(m);
}

/* THIN's gate and up have two rows, so under MXFP8 all ranks but the first have empty shards. */
void bytes_match_one_process(void) {
  for (layer_id which = PLAIN; which <= THIN; which++) {
    if (everyone.slow && which != STACKED && which != TIED && which != NARROW && which != THIN) {
      continue;
    }
    expect_bytes(which, FP8, TILEMLP_KEEP_SPEC);
    expect_bytes(which, MXFP8, TILEMLP_KEEP_SPEC);
    if (everyone.slow && which != NARROW) continue;
    expect_bytes(which, MXFP8, TILEMLP_KEEP_ALL);
    if (!everyone.slow) expect_bytes(which, MXFP8, 4000);
  }
}

/* One element of the last row of up is `odd`, and the others are multiplied by `factor`. */
static int64_t nans_with(layer_id which, tilemlp_gather format, double odd, double factor) {
  set_scene("%s as %s, with %g among %g", layers[which].name, format_names[format], odd, factor);
  model *m = gathered_chain(which, 1, format);
  tensor *up = m->blocks[0].params[TILEMLP_UP];
  for (int64_t i = 0; i < count_of(up); i++) {
    set_element(m, up, i, factor * load_element(up->values, m->dtype, i));
  }
  set_element(m, up, count_of(up) - 3, odd);
  start_spread(m, FSDP);
  const int64_t nans = expect_layer(m, TILEMLP_KEEP_NONE);
  model_destroy(m);
  return nans;
}

void zeros_outliers_and_non_finite_weights(void) {
  for (tilemlp_gather format = FP8; format <= MXFP8; format++) {
    const int64_t spoilt = format == FP8 ? 200 * 64 : 32;
    EXPECT(nans_with(NARROW, format, NAN, 1) == 2 * spoilt);
    EXPECT(nans_with(NARROW, format, 0, 0) == 0);
    if (everyone.slow && everyone.ranks > 2) continue;
    EXPECT(nans_with(NARROW, format, -INFINITY, 1) == 2 * spoilt);
    EXPECT(nans_with(PLAIN, format, 3e38, 1) == 0);
    EXPECT(nans_with(PLAIN, format, 0, 1e-36) == 0);
  }
}

/* PLAIN's up is also STACKED's down, whose products sum over the other axis in both passes. */
void a_tie_between_layers_has_one_orientation(void) {
  model *m = gathered_chain(PLAIN, 1, MXFP8);
  tensor *shared = m->blocks[0].params[TILEMLP_UP];
  add_block(m, STACKED, 0)->params[TILEMLP_DOWN] = shared;
  start_spread(m, FSDP);
  EXPECT(describe_ranks(m).parameters == 3 + 3);
  tilemlp_batch *batch = agree(m, TILEMLP_KEEP_ALL, false);
  expect_gathered(m, batch, shared, TILEMLP_FORWARD, ROW_BLOCKS);
  require_ok("finish", tilemlp_ranks_finish(agree(m, TILEMLP_KEEP_ALL, true)));
  expect_gathered(m, batch, shared, TILEMLP_BACKWARD, ROW_BLOCKS);
  require_ok("finish", tilemlp_ranks_finish(batch));
  model_destroy(m);
}

/* ---- Training ---- */

/* A letter for each collective: G for the codes of gate or up, D for down's if their size differs,
 * S for a reduction, A for the largest magnitudes, and M for a meeting. */
static void expect_order(tilemlp_gather format, backend which, int64_t keep, bool replayed,
                         const char *pattern) {
  set_scene("%s, %s: %s", format_names[format], backend_name(which), pattern);
  model *m = gathered_chain(PLAIN, 3, format);
  for (int i = 0; i < 3; i++) m->operations[i].replayed = replayed;
  start_spread(m, which);
  tilemlp_batch_options options = in_tiles(TILEMLP_TILE_COUNT, 2);
  options.keep = keep;
  train(m, tokens_for(UNEVEN), options);

  const sharing how = format == FP8 ? WHOLE_TENSOR : ROW_BLOCKS;
  const char *next = pattern;
  for (int i = 0; i < everyone.recorded_count; i++) {
    const tilemlp_collective *sent = &everyone.recorded[i];
    while (*next == ' ') next++;
    int64_t bytes = message_bytes(&m->tensors[*next == 'D' ? 2 : 0], how);
    if (*next == 'M') bytes = everyone.recorded[0].count;
    if (*next == 'A') bytes = m->tensor_count * (int64_t)sizeof(float);
    const bool gathers = sent->kind == TILEMLP_ALL_GATHER;
    if (!*next || (*next == 'S' ? sent->dtype != TILEMLP_FP32 : !gathers || sent->count != bytes)) {
      complain("rank %d: collective %d is not the first of \"%s\"", everyone.rank, i, next);
      break;
    }
    next++;
  }
  EXPECT(*next == '\0');
  model_destroy(m);
}

/* Each layer's gather is queued before the layer ahead of it has sent its gradients. */
void codes_are_prefetched(void) {
  const int64_t none = TILEMLP_KEEP_NONE, all = TILEMLP_KEEP_ALL;
  expect_order(FP8, FSDP, none, false, "M A GGG GGG GGG  GGG SSS GGG SSS SSS M");
  expect_order(MXFP8, FSDP, none, false, "M GGD GGD GGD  D GGD SSS GGD SSS SSS M");
  if (everyone.slow) return;
  expect_order(MXFP8, FSDP, all, false, "M GGD GGD GGD  GGD GGD SSS GGD SSS SSS M");
  expect_order(MXFP8, FSDP, none, true, "M GGD GGD GGD  D GGD SSS D GGD SSS D SSS M");
  expect_order(FP8, FSDP_HOARDING, all, true, "M A GGG GGG GGG  SSS SSS SSS M");
  expect_order(MXFP8, FSDP_HOARDING, none, false, "M GGD GGD GGD  D D SSS D SSS SSS M");
}

/* However many layers there are: one widened, two as codes, and two as gradients. */
void copies_are_released(void) {
  for (tilemlp_gather format = everyone.slow ? MXFP8 : FP8; format <= MXFP8; format++) {
    set_scene("%s", format_names[format]);
    const sharing how = format == FP8 ? WHOLE_TENSOR : ROW_BLOCKS;
    model *m = gathered_chain(TIED, 5, format);
    require_ok("start", model_start(m, config_for(FSDP)));
    train(m, tokens_for(UNEVEN), in_tiles(TILEMLP_TILE_COUNT, 2));

    const tensor *weight = m->blocks[0].params[TILEMLP_UP];
    const int64_t biases = padded_count(m->blocks[0].params[TILEMLP_UP_BIAS], WHOLE_TENSOR) +
                           padded_count(m->blocks[0].params[TILEMLP_DOWN_BIAS], WHOLE_TENSOR);
    const int64_t floats = (3 * padded_count(weight, how)) + (4 * biases);
    EXPECT(describe_ranks(m).gathered_bytes ==
           everyone.ranks * ((4 * floats) + (2 * message_bytes(weight, how))));

    const int64_t allocations = everyone.allocations;
    if (!everyone.slow) train(m, tokens_for(SOME_EMPTY), in_tiles(TILEMLP_TILE_COUNT, 2));
    EXPECT(everyone.allocations == allocations);
    model_destroy(m);
  }
}

/* Each tensor rank's slice is quantised by itself. These weights come through that unchanged. */
void beside_a_tensor_axis(void) {
  const backend which = everyone.backends > TENSOR_FSDP ? TENSOR_FSDP : TENSOR;
  for (int i = 0; i < (everyone.slow ? 2 : 2 * NARROW); i++) {
    set_scene("%s, %s as %s", backend_name(which), layers[i / 2].name, format_names[FP8 + (i % 2)]);
    model *m = gathered_chain(i / 2, 1, FP8 + (i % 2));
    for (tensor *one = m->tensors; one < m->tensors + m->tensor_count; one++) {
      for (int64_t j = 0; j < count_of(one); j++) {
        set_element(m, one, j, ((double)((random_bits(3, j) >> 32) % 15) - 7) / 64);
      }
      device_upload(one->weights, one->values, count_of(one) * 4);
    }
    require_ok("start", model_start(m, config_for(which)));
    train(m, tokens_for(UNEVEN), in_tiles(TILEMLP_TILE_COUNT, 2));
    model_destroy(m);
  }
}

/* ---- Real sizes ---- */

void bytes_of_4096_by_1024(void) {
  for (tilemlp_gather format = FP8; format <= MXFP8; format++) {
    set_scene("%s", format_names[format]);
    model *m = gathered_chain(OBLONG, 1, format);
    const tensor *down = m->blocks[0].params[TILEMLP_DOWN];
    require_ok("start", model_start(m, config_for(FSDP)));
    tilemlp_batch *batch = agree(m, TILEMLP_KEEP_SPEC, false);
    expect_gathered(m, batch, down, TILEMLP_FORWARD, format == FP8 ? WHOLE_TENSOR : ROW_BLOCKS);
    if (format == MXFP8) expect_gathered(m, batch, down, TILEMLP_BACKWARD, COLUMN_BLOCKS);
    require_ok("finish", tilemlp_ranks_finish(batch));
    model_destroy(m);
  }
}

/* All that the communicator is given for one gather in each pass. Frozen zeros take least memory.
 */
static int64_t count_llama_bytes(tilemlp_gather format) {
  model *m = model_create(LLAMA);
  const tilemlp_config layer = layers[LLAMA].config(0);
  block *mlp = &m->blocks[m->block_count++];
  mlp->layer = LLAMA;
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    if (layer.shapes[i].rows == 0) continue;
    tensor *one = mlp->params[i] = &m->tensors[m->tensor_count++];
    *one = (tensor){.shape = layer.shapes[i], .frozen = true, .in_block = true};
    one->values = allocate(count_of(one), 2);
  }
  m->gather = format;
  tilemlp_ranks_config config = config_for(FSDP);
  config.allocator = (tilemlp_allocator){0};
  config.poison = false;
  config.timeout_seconds = 120;
  require_ok("start", model_start(m, config));

  const tilemlp_args no_tokens = TILEMLP_INIT(tilemlp_args);
  tilemlp_batch *batch = agree(m, TILEMLP_KEEP_SPEC, false);
  tilemlp_run_mlp(batch, mlp->number, TILEMLP_FORWARD, &no_tokens);
  require_ok("finish", tilemlp_ranks_finish(agree(m, TILEMLP_KEEP_SPEC, true)));
  tilemlp_run_mlp(batch, mlp->number, TILEMLP_BACKWARD, &no_tokens);
  require_ok("finish", tilemlp_ranks_finish(batch));
  model_destroy(m);

  int64_t bytes = 0;
  for (int i = 0; i < everyone.recorded_count; i++) bytes += everyone.recorded[i].count;
  return bytes * everyone.ranks;
}

void half_the_bytes_of_llama(void) {
  const double bf16 = 2.0 * 3 * 4096 * 14336 * 2;
  for (tilemlp_gather format = FP8; format <= MXFP8; format++) {
    const double share = (double)count_llama_bytes(format) / bf16;
    if (everyone.rank == 0) printf("note: %s sends %.4f of bf16\n", format_names[format], share);
    EXPECT(share >= 0.5 && share <= 0.53);
  }
}
