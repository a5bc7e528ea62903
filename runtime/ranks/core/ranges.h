/* A set of ranges that do not overlap, each with a number. Zeroed, it is empty. */
#ifndef TILEMLP_RANKS_RANGES_H
#define TILEMLP_RANKS_RANGES_H

#include "ranks/transport/transport.h"

typedef struct tilemlp_range {
  uint64_t start, length; /* the length is positive */
  int32_t number;
} tilemlp_range;

typedef struct tilemlp_ranges {
  void *tree;
} tilemlp_ranges;

static inline bool tilemlp_ranges_overlap(tilemlp_range a, tilemlp_range b) {
  return a.start < b.start + b.length && b.start < a.start + a.length;
}

/* One that overlaps `range`, or NULL. */
const tilemlp_range *tilemlp_find_range(const tilemlp_ranges *ranges, tilemlp_range range);

/* It takes the place of any that it overlaps. */
void tilemlp_add_range(tilemlp_transport *transport, tilemlp_ranges *ranges, tilemlp_range range);

void tilemlp_clear_ranges(tilemlp_ranges *ranges);

#endif
