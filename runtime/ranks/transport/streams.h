/* Work for the model's stream and the collectives' stream, and the order between the two. Empty
 * work is skipped, and so is all work once the transport is broken. */
#ifndef TILEMLP_RANKS_STREAMS_H
#define TILEMLP_RANKS_STREAMS_H

#include "ranks/transport/transport.h"

void tilemlp_copy_bytes(tilemlp_transport *transport, void *to, const void *from, int64_t bytes,
                        void *stream);
void tilemlp_fill(tilemlp_transport *transport, void *to, int byte, int64_t bytes, void *stream);
void tilemlp_convert(tilemlp_transport *transport, tilemlp_conversion conversion, void *stream);

/* Later collectives wait for the model's work so far. */
void tilemlp_collectives_follow_model(tilemlp_transport *transport);

/* The model's later work waits for the collectives so far. */
void tilemlp_model_follows_collectives(tilemlp_transport *transport);

/* The same in two steps: an event marks the collectives so far, and the model waits for it. */
void tilemlp_mark_collectives(tilemlp_transport *transport, void **event);
void tilemlp_model_follows(tilemlp_transport *transport, void *event);

/* Does nothing on an axis of one rank, so there it has to be in place. */
void tilemlp_communicate(tilemlp_transport *transport, const tilemlp_communicator *axis,
                         tilemlp_collective collective);
void tilemlp_all_gather(tilemlp_transport *transport, const tilemlp_communicator *axis,
                        const void *send, void *receive, int64_t bytes_per_rank);

/* The host waits for a stream, until the timeout. */
void tilemlp_drain(tilemlp_transport *transport, void *stream);

#endif
