/* A context: the caller's weights checked against the spec, and the target opened. */
#include "context.h"

#include "extent.h"
#include "status.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

tilemlp_config tilemlp_layer_config(const tilemlp_layer *layer, int64_t intermediate) {
  tilemlp_config config = TILEMLP_INIT(tilemlp_config);
  config.dtype = layer->dtype;
  config.intermediate = intermediate;

  const tilemlp_lengths lengths =
      lengths_of(0, 0, 0, intermediate ? intermediate : layer->intermediate);
  for (int i = 0; i < layer->parameters.count; i++) {
    const tilemlp_parameter *parameter = &layer->parameters.entries[i];
    config.shapes[parameter->index] =
        (tilemlp_shape){length_of(parameter->rows, &lengths), length_of(parameter->cols, &lengths)};
  }
  return config;
}

static const tilemlp_tie *find_tie(const tilemlp_layer *layer, tilemlp_param param) {
  for (int i = 0; i < layer->ties.count; i++) {
    if (layer->ties.entries[i].name == param) return &layer->ties.entries[i];
  }
  return NULL;
}

tilemlp_param tilemlp_owner(const tilemlp_layer *layer, tilemlp_param param) {
  const tilemlp_tie *tie = find_tie(layer, param);
  return tie ? tie->owner : param;
}

static tilemlp_status check_shape(const tilemlp_layer *layer, tilemlp_param param,
                                  tilemlp_shape given, const tilemlp_shape *shapes) {
  const tilemlp_tie *tie = find_tie(layer, param);
  tilemlp_shape want = shapes[tie ? tie->owner : param];
  if (tie && given.rows == 0 && given.cols == 0) return tilemlp_success();
  if (tie && tie->transposed) want = (tilemlp_shape){want.cols, want.rows};
  if (given.rows == want.rows && given.cols == want.cols) return tilemlp_success();
  if (want.rows == 0) {
    return tilemlp_fail(TILEMLP_BAD_ARGUMENT, "config gives a shape for %s, which %s does not have",
                        tilemlp_param_name(param), layer->name);
  }
  return tilemlp_fail(
      TILEMLP_BAD_ARGUMENT,
      "the shape of %s is %" PRId64 " x %" PRId64 ", but %s needs %" PRId64 " x %" PRId64,
      tilemlp_param_name(param), given.rows, given.cols, layer->name, want.rows, want.cols);
}

static tilemlp_status check_config(const tilemlp_layer *layer, const tilemlp_config *config) {
  TILEMLP_TRY(tilemlp_check_size(config, sizeof *config, sizeof *config, "config"));
  if (config->dtype != layer->dtype) {
    return tilemlp_fail(TILEMLP_BAD_ARGUMENT, "the weights' dtype is %s, but %s needs %s",
                        tilemlp_dtype_name(config->dtype), layer->name,
                        tilemlp_dtype_name(layer->dtype));
  }
  if (config->intermediate < 0 || config->intermediate > layer->intermediate) {
    return tilemlp_fail(TILEMLP_BAD_ARGUMENT,
                        "config.intermediate is %" PRId64 ", but a slice of %s has 1 to %" PRId64
                        " units",
                        config->intermediate, layer->name, layer->intermediate);
  }
  if (config->intermediate % layer->alignment) {
    return tilemlp_fail(TILEMLP_UNSUPPORTED,
                        "a slice of %" PRId64 " units cannot compute in %s, which needs a multiple "
                        "of %" PRId64,
                        config->intermediate, layer->fused_only, layer->alignment);
  }
  if (config->multiprocessors < 0) {
    return tilemlp_fail(TILEMLP_BAD_ARGUMENT, "config.multiprocessors is negative: %" PRId32,
                        config->multiprocessors);
  }
  const tilemlp_config want = tilemlp_layer_config(layer, config->intermediate);
  for (int param = 0; param < TILEMLP_MAX_PARAMS; param++) {
    TILEMLP_TRY(check_shape(layer, (tilemlp_param)param, config->shapes[param], want.shapes));
  }
  return tilemlp_success();
}

tilemlp_status tilemlp_create(const tilemlp_layer *layer, const tilemlp_config *config,
                              tilemlp_context **context) {
  if (!context) return tilemlp_fail(TILEMLP_BAD_ARGUMENT, "the context pointer is null");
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
  const char *why_not = made->device.why_not_fused;
  if (layer->fused_only && why_not) {
    layer->target->close(made->device.state);
    free(made);
    return tilemlp_fail(TILEMLP_UNSUPPORTED, "%s cannot compute in %s here: %s", layer->name,
                        layer->fused_only, why_not);
  }

  made->layer = layer;
  made->intermediate = filled.intermediate;
  const tilemlp_config own = tilemlp_layer_config(layer, filled.intermediate);
  memcpy(made->shapes, own.shapes, sizeof made->shapes);
  *context = made;
  return tilemlp_success();
}

tilemlp_status tilemlp_context_describe(const tilemlp_context *context,
                                        tilemlp_context_info *info) {
  if (!context) return tilemlp_fail(TILEMLP_BAD_ARGUMENT, "context is null");
  TILEMLP_TRY(tilemlp_check_size(info, sizeof *info, sizeof *info, "info"));
  info->name = context->layer->name;
  info->target = context->layer->target->name;
  info->fingerprint = context->layer->fingerprint;
  info->hidden = context->layer->hidden;
  info->intermediate = context->intermediate;
  info->dtype = context->layer->dtype;
  memcpy(info->shapes, context->shapes, sizeof info->shapes);
  info->why_not_fused = context->device.why_not_fused;
  return tilemlp_success();
}

const tilemlp_layer *tilemlp_layer_of(const tilemlp_context *context) {
  return context->layer;
}

void tilemlp_destroy(tilemlp_context *context) {
  if (!context) return;
  context->layer->target->close(context->device.state);
  free(context);
}
