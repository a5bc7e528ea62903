/* The steps between a shard and its messages, which coders_cpu.c and coders_cuda.cu run. Each
 * returns NULL, or why it failed. */
#ifndef TILEMLP_RANKS_CODERS_H
#define TILEMLP_RANKS_CODERS_H

#include "ranks/fsdp/format.h"
#include "tilemlp.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { TILEMLP_PACK = 8 }; /* the elements that one thread moves at a time */

/* A rank's message is the codes of its padded shard, then one fp32 scale or a row-major matrix of
 * E8M0 ones. */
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
  const int64_t width =
      job->scaling == TILEMLP_ALONG_ROWS ? (int64_t)TILEMLP_BLOCK : (int64_t)TILEMLP_PACK;
  const int64_t height = job->scaling == TILEMLP_ALONG_COLS ? TILEMLP_BLOCK : 1;
  return job->rows / height * ((job->cols + width - 1) / width);
}

static inline int64_t tilemlp_whole_items(const tilemlp_coding *job) {
  const int64_t per_row = (job->cols + TILEMLP_PACK - 1) / TILEMLP_PACK;
  const int64_t rest = job->count % job->cols;
  return (job->count / job->cols * per_row) + ((rest + TILEMLP_PACK - 1) / TILEMLP_PACK);
}

const char *tilemlp_load_coders(void);

/* Measuring only ever raises *maxima. */
tilemlp_coder tilemlp_measure_shard, tilemlp_quantize_shard, tilemlp_widen_messages;

#ifdef __cplusplus
}
#endif
#endif
