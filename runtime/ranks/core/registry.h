/* Adds parameters, and gives each this rank's share of storage. */
#ifndef TILEMLP_RANKS_REGISTRY_H
#define TILEMLP_RANKS_REGISTRY_H

#include "ranks/core/parameter.h"

/* A record that is not yet checked, and not split over the tensor axis. */
tilemlp_parameter tilemlp_draft(const tilemlp_ranks_config *config,
                                const tilemlp_parameter_options *options);

/* Adds all of the drafts to a label's group, or none of them, and gives their numbers. */
tilemlp_status tilemlp_register(tilemlp_ranks *ranks, tilemlp_parameter *drafts, int count,
                                int32_t label, int32_t *numbers);

/* Checks the number of a parameter or an MLP. */
tilemlp_status tilemlp_check_number(const char *name, int32_t number, int32_t count);

#endif
