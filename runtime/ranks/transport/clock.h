/* Polling against a deadline. Define _POSIX_C_SOURCE before the first include. */
#ifndef TILEMLP_RANKS_CLOCK_H
#define TILEMLP_RANKS_CLOCK_H

#include "ranks/status.h"

#include <sched.h>
#include <time.h>

static inline double tilemlp_now(void) {
  struct timespec now;
  (void)clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + ((double)now.tv_nsec / 1e9);
}

/* Call between polls. It yields, since the rank that we wait for may need this core. */
static inline tilemlp_status tilemlp_keep_waiting(double since, double timeout_seconds) {
  (void)sched_yield();
  if (tilemlp_now() - since <= timeout_seconds) return tilemlp_ok();
  return tilemlp_error(TILEMLP_TIMEOUT,
                       "timed out after %g s: another rank has died, has not arrived, or has made "
                       "different calls",
                       timeout_seconds);
}

#endif
