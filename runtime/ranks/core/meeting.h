/* Agree and finish both hold a meeting: each rank gets every rank's report, and so they all reach
 * the same verdict. */
#ifndef TILEMLP_RANKS_MEETING_H
#define TILEMLP_RANKS_MEETING_H

#include "ranks/core/splitter.h"

/* What all ranks must have in common. */
typedef enum tilemlp_topic {
  TILEMLP_TOPIC_CONFIG,
  TILEMLP_TOPIC_SPECS,
  TILEMLP_TOPIC_TIES,
  TILEMLP_TOPIC_PARAMETERS,
  TILEMLP_TOPIC_GATHER,
  TILEMLP_TOPIC_CALLS, /* since the last meeting */
  TILEMLP_TOPICS
} tilemlp_topic;

/* Hashes of the weights that a rank's neighbours on each axis have copies of. */
typedef struct tilemlp_copies {
  uint64_t data, tensor;
} tilemlp_copies;

typedef struct tilemlp_meeting {
  tilemlp_transport *transport;
  uint64_t hashes[TILEMLP_TOPICS];
  tilemlp_copies copies; /* for the next meeting only */
  struct tilemlp_report *reports, *device_reports;
} tilemlp_meeting;

void tilemlp_open_meeting(tilemlp_meeting *meeting, tilemlp_transport *transport);
void tilemlp_close_meeting(tilemlp_meeting *meeting);

void tilemlp_mention(tilemlp_meeting *meeting, tilemlp_topic topic, uint64_t value);

/* Hears from every rank, and clears this one's failure. `demand` becomes its tensor axis's. */
tilemlp_status tilemlp_meet(tilemlp_meeting *meeting, tilemlp_demand *demand);

/* Finds two ranks whose `copies` differed at the last meeting. */
bool tilemlp_copies_differed(const tilemlp_meeting *meeting, int32_t *rank, int32_t *other);

#endif
