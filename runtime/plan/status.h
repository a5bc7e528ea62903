/* Statuses that only the runtime makes. */
#ifndef TILEMLP_PLAN_STATUS_H
#define TILEMLP_PLAN_STATUS_H

#include "tilemlp_layer.h"

static inline tilemlp_status tilemlp_success(void) {
  return (tilemlp_status){.code = TILEMLP_OK};
}

/* Checks a caller's struct, whose first field is its size. It may end where it did in an earlier
 * release, after `least` bytes. */
tilemlp_status tilemlp_check_size(const void *given, size_t least, size_t size, const char *name);

#endif
