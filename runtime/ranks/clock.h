/* Polling against a deadline. Include it first: it asks for POSIX. */
#ifndef TILEMLP_RANKS_CLOCK_H
#define TILEMLP_RANKS_CLOCK_H

#ifndef _POSIX_C_SOURCE
#define _POSIX_C_SOURCE 200809L
#endif

#include "core/status.h"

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
