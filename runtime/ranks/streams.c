/* Work for the two streams, and the order between them.
 *
 * Both axes share the one collective stream. Every rank queues in the same order, so two
 * communicators are never in use at once, which could deadlock. */
#include "clock.h"

#include "internal.h"

static bool is_broken(const tilemlp_ranks *ranks) {
  return ranks->broken.code != TILEMLP_OK;
}

void tilemlp_check_device(tilemlp_ranks *ranks, const char *failure) {
  if (!failure) return;
  tilemlp_note_fatal(ranks, tilemlp_error(TILEMLP_DEVICE_ERROR, "the %s device failed: %s",
                                          ranks->device->target, failure));
}

void tilemlp_copy_bytes(tilemlp_ranks *ranks, void *to, const void *from, int64_t bytes,
                        void *stream) {
  if (bytes == 0 || is_broken(ranks)) return;
  tilemlp_check_device(ranks, ranks->device->copy(to, from, bytes, stream));
}

void tilemlp_fill(tilemlp_ranks *ranks, void *to, int byte, int64_t bytes, void *stream) {
  if (bytes == 0 || is_broken(ranks)) return;
  tilemlp_check_device(ranks, ranks->device->fill(to, byte, bytes, stream));
}

void tilemlp_convert(tilemlp_ranks *ranks, tilemlp_conversion conversion, void *stream) {
  if (conversion.count == 0 || is_broken(ranks)) return;
  tilemlp_check_device(ranks, ranks->device->convert(&conversion, stream));
}

void tilemlp_run_coding(tilemlp_ranks *ranks, tilemlp_coder *coder, const tilemlp_coding *job) {
  if (!is_broken(ranks)) tilemlp_check_device(ranks, coder(job, ranks->config.stream));
}

void tilemlp_collectives_follow_model(tilemlp_ranks *ranks) {
  tilemlp_check_device(ranks, ranks->device->record(&ranks->fence, ranks->config.stream));
  tilemlp_check_device(ranks, ranks->device->wait(ranks->config.collective_stream, ranks->fence));
}

void tilemlp_mark_collectives(tilemlp_ranks *ranks, void **event) {
  tilemlp_check_device(ranks, ranks->device->record(event, ranks->config.collective_stream));
}

void tilemlp_model_follows(tilemlp_ranks *ranks, void *event) {
  tilemlp_check_device(ranks, ranks->device->wait(ranks->config.stream, event));
}

void tilemlp_communicate(tilemlp_ranks *ranks, const tilemlp_communicator *axis,
                         tilemlp_collective collective) {
  if (axis->ranks == 1 || collective.count == 0 || is_broken(ranks)) return;
  collective.stream = ranks->config.collective_stream;
  collective.timeout_seconds = ranks->config.timeout_seconds;
  tilemlp_note_fatal(ranks, axis->run(axis->state, &collective));
}

static void poll_axis(tilemlp_ranks *ranks, const tilemlp_communicator *axis) {
  if (axis->poll) tilemlp_note_fatal(ranks, axis->poll(axis->state));
}

void tilemlp_drain(tilemlp_ranks *ranks, void *stream) {
  const double since = tilemlp_now();
  bool idle = false;
  while (!idle && !is_broken(ranks)) {
    tilemlp_check_device(ranks, ranks->device->query(stream, &idle));
    poll_axis(ranks, &ranks->config.data);
    poll_axis(ranks, &ranks->config.tensor);
    if (!idle)
      tilemlp_note_fatal(ranks, tilemlp_keep_waiting(since, ranks->config.timeout_seconds));
  }
}
