/* fsdp's whole tensors. Buffers are reused, so a step like the last one allocates nothing. */
#include "internal.h"

#include <stdlib.h>

/* The free buffer whose reduction is oldest. If that is the latest group's, taking it would stall
 * the model behind a collective that has only just begun, so a second set is made instead. */
static tilemlp_buffer *find_free(const tilemlp_ranks *ranks, int64_t bytes,
                                 tilemlp_purpose purpose) {
  tilemlp_buffer *oldest = NULL;
  const tilemlp_buffer *latest = NULL;
  for (tilemlp_buffer *buffer = ranks->buffers; buffer; buffer = buffer->next) {
    if (buffer->taken || buffer->bytes != bytes || buffer->purpose != purpose) continue;
    if (buffer->emission == 0) return buffer;
    if (!oldest || buffer->emission < oldest->emission) oldest = buffer;
    if (!latest || buffer->emission > latest->emission) latest = buffer;
  }
  return oldest && oldest->group != latest->group ? oldest : NULL;
}

static tilemlp_buffer *add_buffer(tilemlp_ranks *ranks, int64_t bytes, const char *name) {
  void *data = tilemlp_allocate(ranks, bytes, name);
  tilemlp_buffer *buffer = data ? calloc(1, sizeof *buffer) : NULL;
  if (!buffer) {
    tilemlp_free(ranks, data);
    tilemlp_note_fatal(ranks, tilemlp_error(TILEMLP_OUT_OF_MEMORY, "no host memory"));
    return NULL;
  }
  *buffer = (tilemlp_buffer){.next = ranks->buffers, .data = data, .bytes = bytes};
  ranks->buffers = buffer;
  return buffer;
}

static int64_t bytes_per_rank(const tilemlp_parameter *one, tilemlp_purpose purpose) {
  if (purpose == TILEMLP_FOR_CODES) return tilemlp_message_bytes(one);
  return one->shard_count *
         tilemlp_dtype_bytes(purpose == TILEMLP_FOR_GRADS ? one->grad_dtype : one->dtype);
}

tilemlp_buffer *tilemlp_take_buffer(tilemlp_ranks *ranks, const tilemlp_parameter *parameter,
                                    tilemlp_purpose purpose) {
  const int64_t bytes = ranks->config.data.ranks * bytes_per_rank(parameter, purpose);
  if (bytes == 0) return NULL;
  tilemlp_buffer *buffer = find_free(ranks, bytes, purpose);
  if (!buffer) buffer = add_buffer(ranks, bytes, parameter->name);
  if (!buffer) return NULL;
  if (buffer->emission) tilemlp_model_follows(ranks, buffer->done);
  buffer->purpose = purpose;
  buffer->taken = true;
  return buffer;
}
