/* Statuses that only the runtime makes. */
#pragma once

#include "tilemlp_layer.h"

/* Checks a caller's struct, whose first field is its size. It may end where it did in an earlier
 * release, after `least` bytes. */
tilemlp_status tilemlp_check_size(const void *given, size_t least, size_t size, const char *name);
