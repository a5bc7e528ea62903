/* For tests that make their own calls, and expect some of them to fail. */
#ifndef TESTS_RANKS_TRIAL_H
#define TESTS_RANKS_TRIAL_H

#include "ranks/model.h"

/* The last rank is the one that does wrong. */
bool is_culprit(void);

void expect_status(tilemlp_status status, tilemlp_code code, const char *words);

/* The last rank gets its own code, and the others hear that a peer failed. */
void expect_blame(tilemlp_status status, tilemlp_code own_code, const char *cause);

tilemlp_status try_to_agree(const model *m, tilemlp_batch_options options);

/* A micro-batch, and arguments for an MLP. */
typedef struct trial {
  pass memory;
  tilemlp_batch *batch;
  tilemlp_args args;
} trial;

trial begin_with(model *m, tilemlp_batch_options options);
trial begin(model *m);
tilemlp_status end(trial *run);

#endif
