/* Which group of parameters will be used next, so that its gather can start early. */
#ifndef TILEMLP_RANKS_ROUTES_H
#define TILEMLP_RANKS_ROUTES_H

#include "ranks/transport/transport.h"

enum { TILEMLP_NO_GROUP = -1 };

/* The groups in the order of the last forward pass, and how far this one has come. */
typedef struct tilemlp_route {
  int32_t *groups;
  int32_t length, position;
} tilemlp_route;

/* Forward is expected to repeat the last forward pass. Off that route, groups are expected in the
 * order in which they were added. */
int32_t tilemlp_follow_route(tilemlp_transport *transport, tilemlp_route *route, int32_t group,
                             int32_t group_count);

/* One micro-batch's forward uses whose backward has not come. Backward is expected to take them
 * from the latest to the earliest. Zeroed, it is empty. */
typedef struct tilemlp_trail {
  struct tilemlp_visit *visits;
  int32_t visit_count;
  int32_t *latest; /* by group: its last visit with uses left, counting from 1 */
  bool has_replays;
} tilemlp_trail;

void tilemlp_extend_trail(tilemlp_transport *transport, tilemlp_trail *trail, int32_t group,
                          int32_t group_count);
void tilemlp_retrace_trail(tilemlp_trail *trail, int32_t group);
bool tilemlp_is_on_trail(const tilemlp_trail *trail, int32_t group);

/* The latest group on the trail other than `except`, which may be TILEMLP_NO_GROUP. */
int32_t tilemlp_latest_on_trail(const tilemlp_trail *trail, int32_t except);

void tilemlp_free_trail(tilemlp_trail *trail);

#endif
