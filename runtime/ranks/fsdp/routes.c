#include "ranks/fsdp/routes.h"

#include <stdlib.h>

int32_t tilemlp_follow_route(tilemlp_transport *transport, tilemlp_route *route, int32_t group,
                             int32_t group_count) {
  const int32_t at = route->position;
  if (at > 0 && route->groups[at - 1] == group) {
    return at < route->length ? route->groups[at] : TILEMLP_NO_GROUP;
  }
  if (at < route->length && route->groups[at] == group) {
    route->position++;
    return at + 1 < route->length ? route->groups[at + 1] : TILEMLP_NO_GROUP;
  }
  int32_t *groups = tilemlp_grow(transport, route->groups, at + 1, sizeof *groups);
  if (!groups) return TILEMLP_NO_GROUP;
  groups[at] = group;
  groups[at + 1] = group + 1 < group_count ? group + 1 : TILEMLP_NO_GROUP;
  *route = (tilemlp_route){.groups = groups, .length = at + 2, .position = at + 1};
  return groups[at + 1];
}

/* Uses of one group, one straight after another. */
struct tilemlp_visit {
  int32_t group, uses;
  int32_t earlier; /* the group's visit before this one, counting from 1 */
};

void tilemlp_extend_trail(tilemlp_transport *transport, tilemlp_trail *trail, int32_t group,
                          int32_t group_count) {
  if (!trail->latest) {
    trail->latest = tilemlp_allocate_host(transport, (size_t)group_count * sizeof *trail->latest);
    if (!trail->latest) return;
  }
  if (trail->visit_count == 0 || trail->latest[group] != trail->visit_count) {
    struct tilemlp_visit *visits =
        tilemlp_grow(transport, trail->visits, trail->visit_count, sizeof *visits);
    if (!visits) return;
    trail->visits = visits;
    visits[trail->visit_count++] = (struct tilemlp_visit){group, 0, trail->latest[group]};
    trail->latest[group] = trail->visit_count;
  }
  trail->visits[trail->visit_count - 1].uses++;
}

bool tilemlp_is_on_trail(const tilemlp_trail *trail, int32_t group) {
  return trail->latest && trail->latest[group];
}

void tilemlp_retrace_trail(tilemlp_trail *trail, int32_t group) {
  if (!tilemlp_is_on_trail(trail, group)) return;
  struct tilemlp_visit *visit = &trail->visits[trail->latest[group] - 1];
  if (--visit->uses == 0) trail->latest[group] = visit->earlier;
  while (trail->visit_count > 0 && trail->visits[trail->visit_count - 1].uses == 0) {
    trail->visit_count--;
  }
}

int32_t tilemlp_latest_on_trail(const tilemlp_trail *trail, int32_t except) {
  for (int32_t i = trail->visit_count - 1; i >= 0; i--) {
    if (trail->visits[i].uses && trail->visits[i].group != except) return trail->visits[i].group;
  }
  return TILEMLP_NO_GROUP;
}

void tilemlp_free_trail(tilemlp_trail *trail) {
  free(trail->visits);
  free(trail->latest);
}
