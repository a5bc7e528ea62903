/* Device memory between guard bytes. Both start as 0xff, which is NaN in every type. */
#ifndef TESTS_BUFFER_H
#define TESTS_BUFFER_H

#include <stdbool.h>
#include <stdint.h>

enum { POISON = 0xff };

typedef struct buffer {
  char *data; /* NULL for a buffer that was never made */
  int64_t bytes, bytes_before;
} buffer;

/* `data` lies `offset` bytes past a multiple of 256. */
buffer buffer_new(int64_t bytes, int64_t offset);
void buffer_free(buffer *b);

/* A host copy, for the caller to free. Complains, using `name`, if a guard was written. */
void *buffer_read(const buffer *b, const char *name);

/* Complains unless the guards are whole and the buffer holds `bytes`, or poison if that is NULL. */
void buffer_expect(const buffer *b, const void *bytes, const char *name);

#endif
