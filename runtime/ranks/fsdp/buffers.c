#include "ranks/fsdp/buffers.h"

#include "ranks/transport/streams.h"

#include <stdlib.h>

/* Idle buffers come first, then those in a reduction, oldest first. */
struct tilemlp_shelf {
  tilemlp_shelf *next;
  int64_t bytes;
  tilemlp_purpose purpose;
  tilemlp_buffer *first, *last;
};

static tilemlp_shelf *find_shelf(tilemlp_pool *pool, tilemlp_purpose purpose, int64_t bytes) {
  tilemlp_shelf *shelf = pool->shelves;
  while (shelf && (shelf->bytes != bytes || shelf->purpose != purpose)) shelf = shelf->next;
  if (shelf) return shelf;
  shelf = tilemlp_allocate_host(pool->transport, sizeof *shelf);
  if (!shelf) return NULL;
  *shelf = (tilemlp_shelf){.next = pool->shelves, .bytes = bytes, .purpose = purpose};
  pool->shelves = shelf;
  return shelf;
}

/* If even the oldest reduction is the latest group's, taking its buffer would stall the model
 * behind a collective that has only just begun, so a second set is made instead. */
static tilemlp_buffer *reuse_buffer(tilemlp_pool *pool, tilemlp_shelf *shelf) {
  tilemlp_buffer *buffer = shelf->first;
  if (!buffer) return NULL;
  if (buffer->reduction > pool->finished_reductions) {
    if (buffer->group == shelf->last->group) return NULL;
    tilemlp_model_follows(pool->transport, buffer->done);
  }
  shelf->first = buffer->next_free;
  buffer->reduction = 0;
  return buffer;
}

static tilemlp_buffer *make_buffer(tilemlp_pool *pool, tilemlp_shelf *shelf, const char *name) {
  void *data = tilemlp_allocate(pool->transport, shelf->bytes, name);
  tilemlp_buffer *buffer = data ? tilemlp_allocate_host(pool->transport, sizeof *buffer) : NULL;
  if (!buffer) {
    tilemlp_free(pool->transport, data);
    return NULL;
  }
  *buffer = (tilemlp_buffer){
      .data = data, .bytes = shelf->bytes, .shelf = shelf, .next_made = pool->buffers};
  pool->buffers = buffer;
  pool->bytes += buffer->bytes;
  return buffer;
}

tilemlp_buffer *tilemlp_take_buffer(tilemlp_pool *pool, tilemlp_shelf **shelf,
                                    tilemlp_purpose purpose, int64_t bytes, const char *name) {
  if (bytes == 0) return NULL;
  if (!*shelf) *shelf = find_shelf(pool, purpose, bytes);
  if (!*shelf) return NULL;
  tilemlp_buffer *buffer = reuse_buffer(pool, *shelf);
  return buffer ? buffer : make_buffer(pool, *shelf, name);
}

void tilemlp_return_buffer(tilemlp_buffer **buffer) {
  tilemlp_buffer *idle = *buffer;
  if (!idle) return;
  *buffer = NULL;
  idle->next_free = idle->shelf->first;
  if (!idle->next_free) idle->shelf->last = idle;
  idle->shelf->first = idle;
}

void tilemlp_return_after_reduction(tilemlp_pool *pool, tilemlp_buffer **buffer, int32_t group) {
  tilemlp_buffer *busy = *buffer;
  if (!busy) return;
  *buffer = NULL;
  tilemlp_mark_collectives(pool->transport, &busy->done);
  busy->reduction = ++pool->reductions;
  busy->group = group;
  busy->next_free = NULL;
  tilemlp_shelf *shelf = busy->shelf;
  *(shelf->first ? &shelf->last->next_free : &shelf->first) = busy;
  shelf->last = busy;
}

void tilemlp_reductions_finished(tilemlp_pool *pool) {
  pool->finished_reductions = pool->reductions;
}

void tilemlp_empty_pool(tilemlp_pool *pool) {
  while (pool->buffers) {
    tilemlp_buffer *buffer = pool->buffers;
    pool->buffers = buffer->next_made;
    tilemlp_free(pool->transport, buffer->data);
    pool->transport->device->destroy_event(buffer->done);
    free(buffer);
  }
  while (pool->shelves) {
    tilemlp_shelf *shelf = pool->shelves;
    pool->shelves = shelf->next;
    free(shelf);
  }
}
