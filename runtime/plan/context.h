/* A context: a layer, the slice of it that the caller holds, and its device. */
#pragma once

#include "tilemlp_layer.h"

struct tilemlp_context {
  const tilemlp_layer *layer;
  tilemlp_device device;
  int64_t intermediate;
  tilemlp_shape shapes[TILEMLP_MAX_PARAMS];
};
