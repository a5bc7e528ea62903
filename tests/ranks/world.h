/* The ranks that run the tests together, and a record of what they send. */
#ifndef TESTS_RANKS_WORLD_H
#define TESTS_RANKS_WORLD_H

#include "ranks/tilemlp_ranks.h"
#include "support/report.h"

enum { MAX_RANKS = 64, MAX_RECORDED = 4096 };

typedef enum backend {
  DDP,
  FSDP,
  FSDP_HOARDING, /* keeps gathered weights, and defers reductions */
  BORROWING,     /* ddp on the trainer's buffers */
  EMITTING,      /* likewise, and the trainer reduces */
  TENSOR,
  TENSOR_REPLICATED,
  TENSOR_FSDP, /* these two need an even number of ranks, 4 or more */
  TENSOR_REPLICATED_DDP,
  BACKENDS
} backend;

/* The state of EMITTING's callback, which all-reduces each gradient on the stream that it is given.
 */
typedef struct emitter {
  const tilemlp_ranks *ranks;
  bool mean;
  const char *complaint; /* if set, it then fails with these words */
  int32_t order[MAX_RECORDED];
  int count;
} emitter;

typedef struct world {
  int rank, ranks;
  int backends; /* how many of them these ranks can run */

  /* Ranks that share a GPU take turns on it, so each collective takes many milliseconds. The
   * sweeps then run a sample of their cases, as they do anywhere with TEST_SAMPLE set. */
  bool slow;

  /* The collectives since config_for(), on either axis. */
  tilemlp_collective recorded[MAX_RECORDED];
  int recorded_count;
  void (*before_reduction)(void);
  bool peer_is_dead; /* polling the communicators says so */
  bool dry;          /* they are recorded, but not run */

  int64_t collectives, allocations; /* in all */
} world;

extern world everyone;

void join_world(void);
void leave_world(void);

/* Gives up the communicators, as a trainer does after a timeout. */
void disconnect_world(void);

const char *backend_name(backend which);

/* Poisons released weights, and fills new memory with NaN. Starts a new record. */
tilemlp_ranks_config config_for(backend which);

/* Outside the communicators under test. */
void meet_everyone(void);
int64_t least_of_all(int64_t value);
int64_t most_of_all(int64_t value);
int64_t sum_of_all(int64_t value);

/* Ends the job: after a surprise on one rank, the others could only wait for it. */
void require_ok(const char *call, tilemlp_status status);

#define EXPECT(condition)                                                                          \
  ((condition) ? (void)0                                                                           \
               : complain("rank %d: %s:%d: %s", everyone.rank, __FILE__, __LINE__, #condition))

#endif
