/* A trainer may have set its thread to flush subnormal numbers to zero: linking with -ffast-math
 * does. All arithmetic here runs between these two calls, or on a thread of the pool. */
#ifndef TILEMLP_CPU_ENVIRONMENT_H
#define TILEMLP_CPU_ENVIRONMENT_H

#include <fenv.h>

/* Returns the caller's floating-point environment. */
static fenv_t enter_default_environment(void) {
  fenv_t callers;
  fegetenv(&callers);
  fesetenv(FE_DFL_ENV);
  return callers;
}

static void leave_default_environment(const fenv_t *callers) { fesetenv(callers); }

#endif
