#include "ranks/core/ranges.h"

#include "ranks/status.h"

#include <search.h>
#include <stdlib.h>

static int compare_ranges(const void *left, const void *right) {
  const tilemlp_range *a = left, *b = right;
  if (tilemlp_ranges_overlap(*a, *b)) return 0;
  return a->start < b->start ? -1 : 1;
}

const tilemlp_range *tilemlp_find_range(const tilemlp_ranges *ranges, tilemlp_range range) {
  tilemlp_range *const *node = tfind(&range, &ranges->tree, compare_ranges);
  return node ? *node : NULL;
}

static void remove_overlaps(tilemlp_ranges *ranges, tilemlp_range range) {
  for (const tilemlp_range *old = tilemlp_find_range(ranges, range); old;
       old = tilemlp_find_range(ranges, range)) {
    tdelete(old, &ranges->tree, compare_ranges);
    free((void *)old);
  }
}

void tilemlp_add_range(tilemlp_transport *transport, tilemlp_ranges *ranges, tilemlp_range range) {
  remove_overlaps(ranges, range);
  tilemlp_range *kept = tilemlp_allocate_host(transport, sizeof *kept);
  if (!kept) return;
  *kept = range;
  if (tsearch(kept, &ranges->tree, compare_ranges)) return;
  free(kept);
  tilemlp_note_fatal(transport, tilemlp_error(TILEMLP_OUT_OF_MEMORY, "no host memory"));
}

void tilemlp_clear_ranges(tilemlp_ranges *ranges) {
  remove_overlaps(ranges, (tilemlp_range){.length = UINT64_MAX});
}
