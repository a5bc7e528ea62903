/* What the ranks need of a device: device_cpu.c or device_cuda.cu. A function that returns a
 * string returns NULL, or why it failed. On the CPU all work is done by the time a call returns. */
#ifndef TILEMLP_RANKS_DEVICE_H
#define TILEMLP_RANKS_DEVICE_H

#include "tilemlp.h"

#ifdef __cplusplus
extern "C" {
#endif

/* to = from, or to += from, rounded once. */
typedef struct tilemlp_conversion {
  void *to;
  const void *from;
  tilemlp_dtype to_dtype, from_dtype; /* equal, or one is fp32 */
  int64_t count;
  bool add;
} tilemlp_conversion;

enum { TILEMLP_PACK = 8, TILEMLP_BLOCK = 32 }; /* elements */

/* Which elements of a stored weight share a scale. */
typedef enum tilemlp_scaling {
  TILEMLP_UNSCALED, /* it travels in its own type */
  TILEMLP_PER_TENSOR,
  TILEMLP_ALONG_ROWS, /* a block of neighbours in a row; a row's last block may be short */
  TILEMLP_ALONG_COLS
} tilemlp_scaling;

/* A step between a weight and its messages, which codes.h spells out. A rank's message is the codes
 * of its padded shard, then one fp32 scale or a row-major matrix of E8M0 ones. */
typedef struct tilemlp_coding {
  tilemlp_scaling scaling;
  tilemlp_dtype dtype;
  int64_t rows, cols; /* of a padded shard: whole blocks of rows, or one row of whole packs */
  int64_t count;      /* elements of the whole weight */

  /* This rank's shard and message; to widen, the whole weight and every rank's message. */
  void *values;
  uint8_t *messages;
  int64_t message_bytes;

  /* Per tensor: the bits of each rank's largest magnitude. To measure, only this rank's. */
  uint32_t *maxima;
  int64_t maxima_pitch;
  int32_t ranks;
} tilemlp_coding;

typedef const char *tilemlp_coder(const tilemlp_coding *job, void *stream);

/* The items of measuring or quantising, and those of widening. */
static inline int64_t tilemlp_shard_items(const tilemlp_coding *job) {
  const int64_t width = job->scaling == TILEMLP_ALONG_ROWS ? TILEMLP_BLOCK : TILEMLP_PACK;
  const int64_t height = job->scaling == TILEMLP_ALONG_COLS ? TILEMLP_BLOCK : 1;
  return job->rows / height * ((job->cols + width - 1) / width);
}

static inline int64_t tilemlp_whole_items(const tilemlp_coding *job) {
  const int64_t per_row = (job->cols + TILEMLP_PACK - 1) / TILEMLP_PACK;
  const int64_t rest = job->count % job->cols;
  return (job->count / job->cols * per_row) + ((rest + TILEMLP_PACK - 1) / TILEMLP_PACK);
}

typedef struct tilemlp_device_operations {
  const char *target;
  const char *(*open)(void);

  void *(*allocate)(void *unused, int64_t bytes);
  void (*free)(void *unused, void *memory);

  /* Host memory that a stream copies without making the host wait. */
  void *(*allocate_pinned)(int64_t bytes);
  void (*free_pinned)(void *memory);

  const char *(*create_stream)(void **stream);
  void (*destroy_stream)(void *stream);
  const char *(*query)(void *stream, bool *idle);

  /* Creates the event if it is NULL. A wait is for the latest record before it. */
  const char *(*record)(void **event, void *stream);
  const char *(*wait)(void *stream, void *event);
  void (*destroy_event)(void *event);

  /* Sizes are positive. */
  const char *(*copy)(void *to, const void *from, int64_t bytes, void *stream);
  const char *(*fill)(void *to, int byte, int64_t bytes, void *stream);
  const char *(*convert)(const tilemlp_conversion *conversion, void *stream);

  /* Measuring only ever raises *maxima. */
  tilemlp_coder *measure, *quantize, *widen;
} tilemlp_device_operations;

const tilemlp_device_operations *tilemlp_ranks_device(void);

#ifdef __cplusplus
}
#endif
#endif
