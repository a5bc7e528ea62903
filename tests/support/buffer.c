#include "support/buffer.h"

#include "support/device.h"
#include "support/numbers.h"
#include "support/report.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static int64_t guard_bytes(void) { return under_sanitizer() ? 0 : 4096; }

buffer buffer_new(int64_t bytes, int64_t offset) {
  const int64_t before = guard_bytes() + offset, total = before + bytes + guard_bytes();
  char *start = device_allocate(total);
  device_fill(start, POISON, total);
  return (buffer){start + before, bytes, before};
}

void buffer_free(buffer *b) {
  if (b->data) device_free(b->data - b->bytes_before);
  b->data = NULL;
}

/* The first byte in [from, to) that is not poison, or `to`. */
static int64_t skip_poison(const unsigned char *bytes, int64_t from, int64_t to) {
  while (from < to && bytes[from] == POISON) ++from;
  return from;
}

void *buffer_read(const buffer *b, const char *name) {
  const int64_t start = b->bytes_before, end = start + b->bytes, total = end + guard_bytes();
  unsigned char *copy = allocate(total, 1);
  device_download(copy, b->data - start, total);
  int64_t written = skip_poison(copy, 0, start);
  if (written == start) written = skip_poison(copy, end, total);
  if (written != total) {
    complain("%s has %" PRId64 " bytes, but byte %" PRId64 " was written", name, b->bytes,
             written - start);
  }
  return memmove(copy, copy + start, (size_t)b->bytes);
}

void buffer_expect(const buffer *b, const void *bytes, const char *name) {
  unsigned char *copy = buffer_read(b, name);
  if (bytes ? memcmp(copy, bytes, (size_t)b->bytes) != 0
            : skip_poison(copy, 0, b->bytes) != b->bytes) {
    complain("%s has changed", name);
  }
  free(copy);
}
