/* The bundle that this program is linked with. Only bundle.c is compiled for each. */
#ifndef TESTS_BUNDLE_H
#define TESTS_BUNDLE_H

#include "tilemlp.h"

const char *bundle_name(void);
tilemlp_config bundle_config(int64_t intermediate);
tilemlp_status bundle_create(const tilemlp_config *config, tilemlp_context **context);

#endif
