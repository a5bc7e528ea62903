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
  int8_t *carry; /* NULL, or a byte per element that keeps what a 16-bit `to` loses in rounding */
} tilemlp_conversion;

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
} tilemlp_device_operations;

const tilemlp_device_operations *tilemlp_ranks_device(void);

#ifdef __cplusplus
}
#endif
#endif
