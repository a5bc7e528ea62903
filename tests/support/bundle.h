/* The bundle that this program is linked with. Only bundle.c is compiled for each. */
#ifndef TESTS_BUNDLE_H
#define TESTS_BUNDLE_H

#include "tilemlp.h"

const char *bundle_name(void);
tilemlp_config bundle_config(int64_t intermediate);
tilemlp_status bundle_create(const tilemlp_config *config, tilemlp_context **context);

/* Row i of `to` came from the elements first + i * stride and on of an NF4 weight. */
typedef struct widening {
  const void *codes, *to;
  int64_t first, stride, rows, cols, to_stride;
} widening;

/* No public call shows what a program asks of its kernels, so these stand between the two. */
typedef struct bundle_hooks {
  void (*before_cast)(const void *from, int64_t elements);
  void (*after_widening)(const widening *done);
  const char *why_not_fused; /* what the card says of itself, if not NULL */
} bundle_hooks;

extern bundle_hooks hooks;

#endif
