/* Making statuses, passing them on, and checking the size that a caller's struct states. */
#ifndef TILEMLP_RANKS_STATUS_H
#define TILEMLP_RANKS_STATUS_H

#include "tilemlp.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define TILEMLP_TRY(call)                                                                          \
  do {                                                                                             \
    const tilemlp_status tried = (call);                                                           \
    if (tried.code != TILEMLP_OK) return tried;                                                    \
  } while (0)

static inline tilemlp_status tilemlp_ok(void) { return (tilemlp_status){.code = TILEMLP_OK}; }

__attribute__((format(printf, 2, 3))) static inline tilemlp_status
tilemlp_error(tilemlp_code code, const char *format, ...) {
  tilemlp_status status = {.code = code};
  va_list values;
  va_start(values, format);
  (void)vsnprintf(status.message, sizeof status.message, format, values);
  va_end(values);
  return status;
}

/* Checks a caller's struct, whose first field is its size. */
static inline tilemlp_status tilemlp_check_size(const void *given, size_t size, const char *name) {
  if (!given) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "%s is null", name);
  const size_t stated = *(const size_t *)given;
  if (stated == size) return tilemlp_ok();
  return tilemlp_error(TILEMLP_BAD_ARGUMENT,
                       "%s->size is %zu, but this runtime's struct has %zu bytes: start from "
                       "TILEMLP_INIT, with the header of the runtime that is linked",
                       name, stated, size);
}

/* Copies a caller's struct that once had only `first_size` bytes. A caller that was compiled then
 * gets zero for the later fields. */
static inline tilemlp_status tilemlp_read_struct(void *copy, size_t size, const void *given,
                                                 size_t first_size, const char *name) {
  const size_t stated = given && *(const size_t *)given == first_size ? first_size : size;
  memset(copy, 0, size);
  TILEMLP_TRY(tilemlp_check_size(given, stated, name));
  if (given) memcpy(copy, given, stated);
  memcpy(copy, &size, sizeof size);
  return tilemlp_ok();
}

#endif
