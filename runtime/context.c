/* A context: the caller's weights checked against the spec, and the target opened. */
#include "tilemlp_internal.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

tilemlp_config tilemlp_layer_config(const tilemlp_layer *layer, int64_t intermediate) {
  tilemlp_config config = TILEMLP_INIT(tilemlp_config);
  config.dtype = layer->dtype;
  config.intermediate = intermediate;

  /* Every parameter has a gradient step, whose result has the parameter's shape. */
  const int64_t units = intermediate ? intermediate : layer->intermediate;
  for (int i = 0; i < layer->step_count; i++) {
    const tilemlp_view *out = layer->steps[i].out;
    if (out->source == TILEMLP_SOURCE_GRAD) {
      config.shapes[out->index] = tilemlp_param_shape(layer, out, units);
    }
  }
  return config;
}

static tilemlp_status check_shape(const tilemlp_layer *layer, tilemlp_param param,
                                  tilemlp_shape given, const tilemlp_shape *shapes) {
  const tilemlp_param owner = tilemlp_owner(layer, param);
  tilemlp_shape want = shapes[owner];
  if (owner != param) {
    if (given.rows == 0 && given.cols == 0) return tilemlp_ok();
    if (param == TILEMLP_DOWN) want = (tilemlp_shape){want.cols, want.rows};
  }
  if (given.rows == want.rows && given.cols == want.cols) return tilemlp_ok();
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
  TILEMLP_TRY(tilemlp_check_struct(config, sizeof *config, "config"));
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
  if (layer->fp8 && config->intermediate % TILEMLP_FP8_GRAIN) {
    return tilemlp_fail(TILEMLP_UNSUPPORTED,
                        "a slice of %" PRId64
                        " units cannot compute in FP8, which needs a multiple of %d",
                        config->intermediate, TILEMLP_FP8_GRAIN);
  }
  if (config->multiprocessors < 0) {
    return tilemlp_fail(TILEMLP_BAD_ARGUMENT, "config.multiprocessors is negative: %" PRId32,
                        config->multiprocessors);
  }
  const tilemlp_config want = tilemlp_layer_config(layer, config->intermediate);
  for (int param = 0; param < TILEMLP_MAX_PARAMS; param++) {
    TILEMLP_TRY(check_shape(layer, (tilemlp_param)param, config->shapes[param], want.shapes));
  }
  return tilemlp_ok();
}

static void index_steps(tilemlp_context *context) {
  for (int i = 0; i < context->layer->step_count; i++) {
    const tilemlp_step *step = &context->layer->steps[i];
    if (step->stage == TILEMLP_STAGE_OUTPUT) context->output = step;
    if (step->stage == TILEMLP_STAGE_BACKPROJECT) context->backproject = step;
    if (step->stage == TILEMLP_STAGE_PROJECT) {
      context->project[context->projections++] = step;
      context->pre_per_unit += step->out->cols == TILEMLP_AXIS_PAIRS ? 2 : 1;
    }
  }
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
  if (layer->fp8 && why_not) {
    layer->target->close(made->device.state);
    free(made);
    return tilemlp_fail(TILEMLP_UNSUPPORTED, "%s cannot compute in FP8 here: %s", layer->name,
                        why_not);
  }

  made->layer = layer;
  made->intermediate = filled.intermediate;
  const tilemlp_config own = tilemlp_layer_config(layer, filled.intermediate);
  memcpy(made->shapes, own.shapes, sizeof made->shapes);
  index_steps(made);
  *context = made;
  return tilemlp_ok();
}

tilemlp_status tilemlp_context_describe(const tilemlp_context *context,
                                        tilemlp_context_info *info) {
  if (!context) return tilemlp_fail(TILEMLP_BAD_ARGUMENT, "context is null");
  TILEMLP_TRY(tilemlp_check_struct(info, sizeof *info, "info"));
  info->name = context->layer->name;
  info->target = context->layer->target->name;
  info->fingerprint = context->layer->fingerprint;
  info->hidden = context->layer->hidden;
  info->intermediate = context->intermediate;
  info->dtype = context->layer->dtype;
  memcpy(info->shapes, context->shapes, sizeof info->shapes);
  info->why_not_fused = context->device.why_not_fused;
  return tilemlp_ok();
}

void tilemlp_destroy(tilemlp_context *context) {
  if (!context) return;
  context->layer->target->close(context->device.state);
  free(context);
}
