/* A context: the caller's weights checked against the spec, and the target opened. */
#include "plan.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static tilemlp_status check_config(const tilemlp_layer *layer, const tilemlp_config *config) {
  TILEMLP_TRY(tilemlp_check_size(config, sizeof *config, sizeof *config, "config"));
  TILEMLP_REFUSE_IF(config->dtype != layer->dtype, "the weights' dtype is %s, but %s needs %s",
                    tilemlp_dtype_name(config->dtype), layer->name,
                    tilemlp_dtype_name(layer->dtype));
  TILEMLP_REFUSE_IF(config->intermediate < 0 || config->intermediate > layer->intermediate,
                    "config.intermediate is %" PRId64 ", but a slice of %s has 1 to %" PRId64
                    " units",
                    config->intermediate, layer->name, layer->intermediate);
  TILEMLP_REFUSE_IF(config->multiprocessors < 0, "config.multiprocessors is negative: %" PRId32,
                    config->multiprocessors);
  const tilemlp_config own = layer->config(config->intermediate);
  for (int i = 0; i < TILEMLP_MAX_PARAMS; i++) {
    const tilemlp_shape given = config->shapes[i];
    const tilemlp_shape want = own.shapes[i];
    if (given.rows == want.rows && given.cols == want.cols) continue;
    const char *name = tilemlp_param_name((tilemlp_param)i);
    TILEMLP_REFUSE_IF(want.rows == 0, "config gives a shape for %s, which %s does not have", name,
                      layer->name);
    return tilemlp_fail(TILEMLP_BAD_ARGUMENT,
                        "the shape of %s is %" PRId64 " x %" PRId64 ", but %s needs %" PRId64
                        " x %" PRId64,
                        name, given.rows, given.cols, layer->name, want.rows, want.cols);
  }
  return TILEMLP_SUCCESS;
}

tilemlp_status tilemlp_create(const tilemlp_layer *layer, const tilemlp_config *config,
                              tilemlp_context **context) {
  TILEMLP_REFUSE_IF(!context, "the context pointer is null");
  TILEMLP_TRY(check_config(layer, config));

  tilemlp_config filled = *config;
  if (filled.intermediate == 0) filled.intermediate = layer->intermediate;
  tilemlp_context *made = calloc(1, sizeof *made);
  if (!made) return tilemlp_fail(TILEMLP_OUT_OF_MEMORY, "no host memory for a context");
  const char *error = layer->target->open(&filled, &made->device);
  if (error) {
    free(made);
    return tilemlp_fail(TILEMLP_DEVICE_ERROR, "cannot open the %s target: %s", layer->target->name,
                        error);
  }
  made->layer = layer;
  made->intermediate = filled.intermediate;
  memcpy(made->shapes, config->shapes, sizeof made->shapes);
  *context = made;
  return TILEMLP_SUCCESS;
}

tilemlp_status tilemlp_context_describe(const tilemlp_context *context,
                                        tilemlp_context_info *info) {
  TILEMLP_REFUSE_IF(!context, "context is null");
  TILEMLP_TRY(tilemlp_check_size(info, sizeof *info, sizeof *info, "info"));
  info->name = context->layer->name;
  info->target = context->layer->target->name;
  info->fingerprint = context->layer->fingerprint;
  info->hidden = context->layer->hidden;
  info->intermediate = context->intermediate;
  info->dtype = context->layer->dtype;
  memcpy(info->shapes, context->shapes, sizeof info->shapes);
  info->why_not_fused = context->device.why_not_fused;
  return TILEMLP_SUCCESS;
}

const tilemlp_layer *tilemlp_layer_of(const tilemlp_context *context) { return context->layer; }

void tilemlp_destroy(tilemlp_context *context) {
  if (!context) return;
  context->layer->target->close(context->device.state);
  free(context);
}
