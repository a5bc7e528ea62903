/* Both axes share the one collective stream. Every rank queues in the same order, so two
 * communicators are never in use at once, which could deadlock. */
#ifndef _POSIX_C_SOURCE
#define _POSIX_C_SOURCE 200809L
#endif

#include "ranks/transport/streams.h"

#include "ranks/transport/clock.h"

void tilemlp_copy_bytes(tilemlp_transport *transport, void *to, const void *from, int64_t bytes,
                        void *stream) {
  if (bytes == 0 || tilemlp_is_broken(transport)) return;
  tilemlp_check_device(transport, transport->device->copy(to, from, bytes, stream));
}

void tilemlp_fill(tilemlp_transport *transport, void *to, int byte, int64_t bytes, void *stream) {
  if (bytes == 0 || tilemlp_is_broken(transport)) return;
  tilemlp_check_device(transport, transport->device->fill(to, byte, bytes, stream));
}

void tilemlp_convert(tilemlp_transport *transport, tilemlp_conversion conversion, void *stream) {
  if (conversion.count == 0 || tilemlp_is_broken(transport)) return;
  tilemlp_check_device(transport, transport->device->convert(&conversion, stream));
}

void tilemlp_collectives_follow_model(tilemlp_transport *transport) {
  tilemlp_check_device(transport,
                       transport->device->record(&transport->fence, transport->config.stream));
  tilemlp_check_device(
      transport, transport->device->wait(transport->config.collective_stream, transport->fence));
}

void tilemlp_mark_collectives(tilemlp_transport *transport, void **event) {
  tilemlp_check_device(transport,
                       transport->device->record(event, transport->config.collective_stream));
}

void tilemlp_model_follows(tilemlp_transport *transport, void *event) {
  tilemlp_check_device(transport, transport->device->wait(transport->config.stream, event));
}

void tilemlp_model_follows_collectives(tilemlp_transport *transport) {
  tilemlp_mark_collectives(transport, &transport->fence);
  tilemlp_model_follows(transport, transport->fence);
}

void tilemlp_communicate(tilemlp_transport *transport, const tilemlp_communicator *axis,
                         tilemlp_collective collective) {
  if (axis->ranks == 1 || collective.count == 0 || tilemlp_is_broken(transport)) return;
  collective.stream = transport->config.collective_stream;
  collective.timeout_seconds = transport->config.timeout_seconds;
  tilemlp_note_fatal(transport, axis->run(axis->state, &collective));
}

void tilemlp_all_gather(tilemlp_transport *transport, const tilemlp_communicator *axis,
                        const void *send, void *receive, int64_t bytes_per_rank) {
  tilemlp_communicate(
      transport, axis,
      (tilemlp_collective){
          .kind = TILEMLP_ALL_GATHER, .send = send, .receive = receive, .count = bytes_per_rank});
}

static void poll_axis(tilemlp_transport *transport, const tilemlp_communicator *axis) {
  if (axis->poll) tilemlp_note_fatal(transport, axis->poll(axis->state));
}

void tilemlp_drain(tilemlp_transport *transport, void *stream) {
  const double since = tilemlp_now();
  bool idle = false;
  while (!idle && !tilemlp_is_broken(transport)) {
    tilemlp_check_device(transport, transport->device->query(stream, &idle));
    poll_axis(transport, &transport->config.data);
    poll_axis(transport, &transport->config.tensor);
    if (!idle)
      tilemlp_note_fatal(transport, tilemlp_keep_waiting(since, transport->config.timeout_seconds));
  }
}
