/* Compile with -DBUNDLE=<the spec's name>, and link with --wrap=<that name>_kernels. */
#include "support/bundle.h"

#define PASTE(a, b) a##b
#define SYMBOL(name, suffix) PASTE(name, suffix)
#define QUOTE(text) #text
#define STRING(text) QUOTE(text)

/* clang-format off */
#include STRING(BUNDLE.h)
#include STRING(SYMBOL(BUNDLE, _kernels.h))
#include STRING(SYMBOL(BUNDLE, _spec.h))
/* clang-format on */

#define REAL_KERNELS SYMBOL(__real_, SYMBOL(BUNDLE, _kernels))
#define HOOKED_KERNELS SYMBOL(__wrap_, SYMBOL(BUNDLE, _kernels))

extern const tilemlp_kernels REAL_KERNELS;
tilemlp_kernels HOOKED_KERNELS; /* NOLINT(misc-use-internal-linkage): the program refers to it. */
bundle_hooks hooks;

static const char *hooked_open(const tilemlp_config *config, tilemlp_device *device) {
  const char *failure = REAL_KERNELS.target.open(config, device);
  if (hooks.why_not_fused) device->why_not_fused = hooks.why_not_fused;
  return failure;
}

#if LAYER_FP8
static const char *hooked_cast(const tilemlp_queue *queue, const tilemlp_cast *cast) {
  for (int i = 0; hooks.before_cast && i < cast->terms; ++i) {
    hooks.before_cast(cast->from[i].data, cast->from[i].rows * cast->from[i].cols);
  }
  return REAL_KERNELS.cast(queue, cast);
}
#endif

#if LAYER_NF4
static const char *hooked_widen(const tilemlp_queue *queue, const tilemlp_nf4_widening *job) {
  const char *failure = REAL_KERNELS.widen_nf4(queue, job);
  const widening done = {job->from.codes, job->to.data, job->from.first, job->from.stride,
                         job->to.rows,    job->to.cols, job->to.stride};
  if (hooks.after_widening) hooks.after_widening(&done);
  return failure;
}
#endif

const char *bundle_name(void) { return STRING(BUNDLE); }

tilemlp_config bundle_config(int64_t intermediate) { return SYMBOL(BUNDLE, _config)(intermediate); }

tilemlp_status bundle_create(const tilemlp_config *config, tilemlp_context **context) {
  HOOKED_KERNELS = REAL_KERNELS;
  HOOKED_KERNELS.target.open = hooked_open;
#if LAYER_FP8
  HOOKED_KERNELS.cast = hooked_cast;
#endif
#if LAYER_NF4
  HOOKED_KERNELS.widen_nf4 = hooked_widen;
#endif
  return SYMBOL(BUNDLE, _create)(config, context);
}
