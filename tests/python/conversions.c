/* What test_conversions.py calls, as C or as CUDA. Each function returns NULL, or why it failed.
 * On the GPU all work is on the default stream, as PyTorch's is. */
#include "ranks/quantize/coders.h"
#include "tilemlp_fp8.h"

#include <string.h>

#ifdef __CUDACC__
#define EXPORT extern "C"
#define KERNEL static __global__ void
#define EACH(i, count) for (int64_t i = threadIdx.x; i < count; i += blockDim.x)
#define RUN(kernel, ...)                                                                           \
  (kernel<<<1, 256>>>(__VA_ARGS__), cudaGetLastError() ? "the launch failed" : NULL)
#else
#define EXPORT
#define KERNEL static void
#define EACH(i, count) for (int64_t i = 0; (i) < (count); (i)++)
#define RUN(kernel, ...) (kernel(__VA_ARGS__), NULL)
#endif

KERNEL narrow_all(bool e5m2, const float *values, uint8_t *codes, int64_t count) {
  EACH(i, count) {
    codes[i] = e5m2 ? tilemlp_float_to_e5m2(values[i]) : tilemlp_float_to_e4m3(values[i]);
  }
}

KERNEL widen_all(bool e5m2, const uint8_t *codes, float *values, int64_t count) {
  EACH(i, count) {
    values[i] = e5m2 ? tilemlp_e5m2_to_float(codes[i]) : tilemlp_e4m3_to_float(codes[i]);
  }
}

// NOLINTBEGIN(misc-use-internal-linkage)
EXPORT const char *narrow(int64_t e5m2, const float *values, uint8_t *codes, int64_t count) {
  return RUN(narrow_all, e5m2 != 0, values, codes, count);
}

EXPORT const char *widen(int64_t e5m2, const uint8_t *codes, float *values, int64_t count) {
  return RUN(widen_all, e5m2 != 0, codes, values, count);
}

/* Quantises `values` as the only shard of a weight, and widens the message in their place. */
EXPORT const char *round_trip(int64_t scaling, int64_t dtype, int64_t rows, int64_t cols,
                              void *values, uint8_t *message, uint32_t *largest) {
  tilemlp_coding job;
  memset(&job, 0, sizeof job);
  job.scaling = (tilemlp_scaling)scaling;
  job.dtype = (tilemlp_dtype)dtype;
  job.rows = rows;
  job.cols = cols;
  job.count = rows * cols;
  job.values = values;
  job.messages = message;
  job.maxima = largest;
  job.ranks = 1;
  const char *failure =
      job.scaling == TILEMLP_PER_TENSOR ? tilemlp_measure_shard(&job, NULL) : NULL;
  if (!failure) failure = tilemlp_quantize_shard(&job, NULL);
  return failure ? failure : tilemlp_widen_messages(&job, NULL);
}
// NOLINTEND(misc-use-internal-linkage)
