/* One problem taken through the public API, in guarded buffers that start full of NaN. */
#ifndef TESTS_TRIAL_H
#define TESTS_TRIAL_H

#include "support/buffer.h"
#include "support/problem.h"

typedef struct scenario {
  tilemlp_plan_options options;
  bool add[SLOTS];        /* the output holds a gradient already */
  bool shift_in[SLOTS];   /* the input lies one element past an aligned address */
  bool shift_out[SLOTS];  /* likewise the output */
  int64_t scratch_offset; /* the bytes that workspace and saved lie past one */
  int32_t multiprocessors;
  bool tf32;
  bool fresh_context; /* one that has never run anything */
} scenario;

typedef struct trial {
  const problem *problem;
  scenario scenario;
  tilemlp_context *context;
  tilemlp_plan *plan;
  tilemlp_plan_info info;
  tilemlp_args args;
  buffer inputs[SLOTS], outputs[SLOTS], workspace, saved;
  void *before[SLOTS];  /* what an output that is added to held at first */
  double errors[SLOTS]; /* relative L2, once checked */
  struct {
    buffer indices, weights, grad;
    double error;
  } routing;
  buffer nf4_parts[TILEMLP_MAX_WEIGHTS][NF4_PARTS];
} trial;

/* The linked bundle's layer. Skips the test if this GPU has no FP8 for it. */
const variant *tested_layer(void);

/* The same, but skips the test unless it computes in FP8. */
const variant *fp8_layer(void);

/* Whether it is cheap enough for the tests that take many steps. */
bool is_small_layer(void);

/* What the fused path needs blocks and slices to be a multiple of. */
int64_t unit_grain(void);

/* Rounded down to a multiple of that. */
int64_t half_the_units(void);

/* With the default config. It lasts as long as the program. */
tilemlp_context *shared_context(void);

/* The bundle's reason, or NULL where it has the fused path. */
const char *why_not_fused(void);

/* An FP8 layer has no library path. */
#define FOR_EACH_PATH(path)                                                                        \
  for (tilemlp_path path = tested_layer()->fp8 ? TILEMLP_PATH_FUSED : TILEMLP_PATH_LIBRARY;        \
       (path) != TILEMLP_PATH_AUTO;                                                                \
       (path) = (path) == TILEMLP_PATH_LIBRARY && !why_not_fused() ? TILEMLP_PATH_FUSED            \
                                                                   : TILEMLP_PATH_AUTO)

problem solved_problem(int64_t tokens, uint64_t seed);

/* Solved once and shared: a few kernel tiles of tokens, the last one ragged. */
const problem *usual_problem(void);

/* Every gradient in the weights' type, overwritten, with nothing kept. */
scenario usual_scenario(const problem *p, tilemlp_tile_kind kind, int64_t value);

/* Asks for the result in `slot` as `dtype`, if the layer has it. */
void want(scenario *s, const problem *p, int slot, tilemlp_dtype dtype);
void want_all(scenario *s, const problem *p, tilemlp_dtype dtype);
void add_all(scenario *s);

/* In two tiles, with y and every gradient in fp32, where no range or rounding hides anything. */
scenario fp32_scenario(const problem *p);

/* Fails the test unless the status is TILEMLP_OK. */
void require_ok(tilemlp_status status);

/* Complains unless the status has this code, and its message these words. */
void expect_refusal(tilemlp_status status, tilemlp_code code, const char *words);

tilemlp_plan_info describe_plan(const tilemlp_plan *plan);

trial trial_open(const problem *p, scenario s);
void trial_close(trial *t);

/* Gives the outputs their first contents again. */
void trial_reset(trial *t);

/* Each poisons the workspace first, since that carries nothing between calls. */
void trial_forward(trial *t);
void trial_backward(trial *t);

/* Opens a trial, and runs forward and backward. */
trial trial_step(const problem *p, scenario s);

/* The type of the result in `slot`; TILEMLP_NONE if it is not wanted. */
tilemlp_dtype output_dtype(const trial *t, int slot);

/* Compares every result with float64, and in FP8 with the model too, and sees that nothing else was
 * written. */
void trial_check(trial *t);

/* Complains unless every result of `t` has the bits of `other`'s. */
void expect_same_results(const trial *t, const trial *other);

/* Complains if a result's error has grown with the tiles. */
void expect_no_worse(const trial *tiled, const trial *whole);

/* Sees that nothing was written, and that the plan still works. */
void close_untouched(trial *t);

/* Expects `call` to refuse the trial's arguments, with one of them changed. */
#define REFUSE_CALL(t, call, field, value, code, words)                                            \
  do {                                                                                             \
    tilemlp_args changed = (t).args;                                                               \
    changed.field = (value);                                                                       \
    expect_refusal((call)((t).plan, &changed), TILEMLP_##code, words);                             \
  } while (0)

/* All of the above. The trial comes back closed, with its info and errors. */
trial run_trial(const problem *p, scenario s);
void run_on_each_path(const problem *p, scenario s);

#endif
