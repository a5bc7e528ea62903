/* The coders as loops on the host. */
#include "cpu/environment.h"
#include "ranks/quantize/codes.h"

const char *tilemlp_load_coders(void) { return NULL; }

const char *tilemlp_measure_shard(const tilemlp_coding *job, void *stream) {
  (void)stream;
  for (int64_t item = 0, items = tilemlp_shard_items(job); item < items; item++) {
    *job->maxima = tilemlp_measure_item(job, item, *job->maxima);
  }
  return NULL;
}

const char *tilemlp_quantize_shard(const tilemlp_coding *job, void *stream) {
  (void)stream;
  const fenv_t callers = enter_default_environment();
  const float scale = tilemlp_tensor_scale(job);
  for (int64_t item = 0, items = tilemlp_shard_items(job); item < items; item++) {
    tilemlp_quantize_item(job, item, scale);
  }
  leave_default_environment(&callers);
  return NULL;
}

const char *tilemlp_widen_messages(const tilemlp_coding *job, void *stream) {
  (void)stream;
  const fenv_t callers = enter_default_environment();
  for (int64_t item = 0, items = tilemlp_whole_items(job); item < items; item++) {
    tilemlp_widen_item(job, item);
  }
  leave_default_environment(&callers);
  return NULL;
}
