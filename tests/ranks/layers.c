#include "ranks/layers.h"

#include "adapted_ranks.h"
#include "alternate_rows_ranks.h"
#include "coded_ranks.h"
#include "llama_ranks.h"
#include "narrow_ranks.h"
#include "oblong_ranks.h"
#include "paired_ranks.h"
#include "plain_ranks.h"
#include "routed_ranks.h"
#include "stacked_ranks.h"
#include "thin_ranks.h"
#include "tied_ranks.h"
#include "wide_ranks.h"

#define LAYER(name) {#name, name##_config, name##_create, name##_add_mlp}

const layer layers[LAYERS] = {LAYER(plain), LAYER(stacked), LAYER(paired),  LAYER(alternate_rows),
                              LAYER(tied),  LAYER(narrow),  LAYER(wide),    LAYER(thin),
                              LAYER(coded), LAYER(routed),  LAYER(adapted), LAYER(oblong),
                              LAYER(llama)};
