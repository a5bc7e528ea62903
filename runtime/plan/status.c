/* Statuses, and the names that go into their messages. */
#include "plan.h"

#include <stdarg.h>
#include <stdio.h>

tilemlp_status tilemlp_fail(tilemlp_code code, const char *format, ...) {
  tilemlp_status status = {.code = code};
  va_list values;
  va_start(values, format);
  (void)vsnprintf(status.message, sizeof status.message, format, values);
  va_end(values);
  return status;
}

tilemlp_status tilemlp_check_size(const void *given, size_t least, size_t size, const char *name) {
  TILEMLP_REFUSE_IF(!given, "%s is null", name);
  const size_t stated = *(const size_t *)given;
  if (stated >= least && stated <= size) return TILEMLP_SUCCESS;
  return tilemlp_fail(TILEMLP_BAD_ARGUMENT,
                      "%s->size is %zu, but this runtime's struct has %zu bytes: start from "
                      "TILEMLP_INIT, with the header of the runtime that is linked",
                      name, stated, size);
}

int64_t tilemlp_dtype_bytes(tilemlp_dtype dtype) {
  if (dtype == TILEMLP_FP32) return 4;
  return dtype == TILEMLP_FP16 || dtype == TILEMLP_BF16 ? 2 : 0;
}

const char *tilemlp_dtype_name(tilemlp_dtype dtype) {
  static const char *const names[] = {"none", "fp32", "fp16", "bf16"};
  return (size_t)dtype < sizeof names / sizeof *names ? names[dtype] : "unknown";
}

const char *tilemlp_param_name(tilemlp_param param) {
  static const char *const names[] = {
      "gate",   "up",     "gate_up", "down", "gate_bias", "up_bias",   "gate_up_bias", "down_bias",
      "gate_a", "gate_b", "up_a",    "up_b", "gate_up_a", "gate_up_b", "down_a",       "down_b"};
  return (size_t)param < sizeof names / sizeof *names ? names[param] : "unknown";
}
