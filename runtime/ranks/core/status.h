/* Making statuses and passing them on. */
#ifndef TILEMLP_RANKS_STATUS_H
#define TILEMLP_RANKS_STATUS_H

#include "tilemlp.h"

static inline tilemlp_status tilemlp_ok(void) {
  return (tilemlp_status){.code = TILEMLP_OK};
}

__attribute__((format(printf, 2, 3))) tilemlp_status tilemlp_error(tilemlp_code code,
                                                                   const char *format, ...);

/* Checks a caller's struct, whose first field is its size. */
tilemlp_status tilemlp_check_size(const void *given, size_t size, const char *name);

#define TILEMLP_TRY(call)                                                                          \
  do {                                                                                             \
    const tilemlp_status tried = (call);                                                           \
    if (tried.code != TILEMLP_OK) return tried;                                                    \
  } while (0)

#endif
