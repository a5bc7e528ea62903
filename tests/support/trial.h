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
} trial;

/* The linked bundle's layer. */
const variant *tested_layer(void);

/* Whether it is cheap enough for the tests that take many steps. */
bool is_small_layer(void);

/* Rounded down to a multiple of 8, which the fused path can take. */
int64_t half_the_units(void);

/* With the default config. It lasts as long as the program. */
tilemlp_context *shared_context(void);

/* The bundle's reason, or NULL where it has the fused path. */
const char *why_not_fused(void);

#define FOR_EACH_PATH(path)                                                                        \
  for (tilemlp_path path = TILEMLP_PATH_LIBRARY; (path) != TILEMLP_PATH_AUTO;                      \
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

/* Fails the test unless the status is TILEMLP_OK. */
void require_ok(tilemlp_status status);

tilemlp_plan_info describe_plan(const tilemlp_plan *plan);

trial trial_open(const problem *p, scenario s);
void trial_close(trial *t);

/* Gives the outputs their first contents again. */
void trial_reset(trial *t);

/* Each poisons the workspace first, since that carries nothing between calls. */
void trial_forward(trial *t);
void trial_backward(trial *t);

/* Compares every result with float64, and sees that nothing else was written. */
void trial_check(trial *t);

/* All of the above. The trial comes back closed, with its info and errors. */
trial run_trial(const problem *p, scenario s);
void run_on_each_path(const problem *p, scenario s);

#endif
