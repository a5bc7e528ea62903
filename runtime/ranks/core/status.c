#include "status.h"

#include <stdarg.h>
#include <stdio.h>

tilemlp_status tilemlp_error(tilemlp_code code, const char *format, ...) {
  tilemlp_status status = {.code = code};
  va_list values;
  va_start(values, format);
  (void)vsnprintf(status.message, sizeof status.message, format, values);
  va_end(values);
  return status;
}

tilemlp_status tilemlp_check_size(const void *given, size_t size, const char *name) {
  if (!given) return tilemlp_error(TILEMLP_BAD_ARGUMENT, "%s is null", name);
  const size_t stated = *(const size_t *)given;
  if (stated == size) return tilemlp_ok();
  return tilemlp_error(TILEMLP_BAD_ARGUMENT,
                       "%s->size is %zu, but this runtime's struct has %zu bytes: start from "
                       "TILEMLP_INIT, with the header of the runtime that is linked",
                       name, stated, size);
}
