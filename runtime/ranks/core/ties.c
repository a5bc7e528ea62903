/* Borrowed tensors stay alive, so their addresses settle everything. A tensor that is copied may
 * have been freed since, and its address given to another. So there a tie needs equal values too.
 */
#include "ranks/core/ties.h"

#include "ranks/core/state.h"
#include "ranks/status.h"

typedef enum role { WEIGHTS, GRADIENT, CARRY, ROLES } role;
static const char *const ROLE_NAMES[ROLES] = {"", "the gradient of ", "the carry of "};

/* Its length is 0 if the trainer has given no such buffer. */
static tilemlp_range range_of(const tilemlp_ranks *ranks, const tilemlp_parameter *one,
                              role which) {
  const void *starts[ROLES] = {one->values, one->grad, one->carry};
  const int64_t sizes[ROLES] = {tilemlp_dtype_bytes(one->dtype),
                                tilemlp_dtype_bytes(one->grad_dtype), 1};
  if (!starts[which] || (which != WEIGHTS && !ranks->transport.config.borrow))
    return (tilemlp_range){0};
  return (tilemlp_range){(uintptr_t)starts[which],
                         (uint64_t)(tilemlp_whole_count(one) * sizes[which]), 0};
}

void tilemlp_remember_addresses(tilemlp_ranks *ranks, int32_t parameter) {
  for (role which = WEIGHTS; which < ROLES; which++) {
    tilemlp_range range = range_of(ranks, &ranks->parameters[parameter], which);
    range.number = parameter;
    if (range.length) tilemlp_add_range(&ranks->transport, &ranks->addresses.ranges, range);
  }
}

/* Refuses a buffer of `one` that overlaps one of the first `roles` buffers of `other`. */
static tilemlp_status check_apart(const tilemlp_ranks *ranks, const tilemlp_parameter *one,
                                  role which, const tilemlp_parameter *other, role roles) {
  for (role theirs = WEIGHTS; theirs < roles; theirs++) {
    if (!tilemlp_ranges_overlap(range_of(ranks, one, which), range_of(ranks, other, theirs)))
      continue;
    const bool both_weights = which == WEIGHTS && theirs == WEIGHTS;
    return tilemlp_error(TILEMLP_BAD_ARGUMENT, "%s%s overlaps %s%s%s", ROLE_NAMES[which], one->name,
                         ROLE_NAMES[theirs], other->name,
                         both_weights ? ", but the spec does not tie them" : "");
  }
  return tilemlp_ok();
}

static tilemlp_gather gather_of(const tilemlp_parameter *one) {
  if (one->format.scaling == TILEMLP_UNSCALED) return TILEMLP_GATHER_DTYPE;
  return one->format.scaling == TILEMLP_PER_TENSOR ? TILEMLP_GATHER_FP8 : TILEMLP_GATHER_MXFP8;
}

static const char *why_no_tie(const tilemlp_parameter *draft, const tilemlp_parameter *known,
                              bool borrowed) {
  if (draft->values != known->values) {
    return borrowed ? "they start at different addresses"
                    : "they start at different addresses (if memory was reused, set `distinct`)";
  }
  if (draft->distinct) return "it is added as `distinct`";
  if (draft->dtype != known->dtype) return "their types differ";
  if (draft->shape.rows != known->shape.rows || draft->shape.cols != known->shape.cols) {
    return "their shapes differ (for a transpose, set `transposed`)";
  }
  if (draft->grad_dtype != known->grad_dtype) return "only one of them is frozen";
  if (borrowed && draft->grad != known->grad) return "they have different gradient buffers";
  if (borrowed && draft->carry && known->carry && draft->carry != known->carry) {
    return "they have different carries";
  }
  if (draft->slice.split != known->slice.split || draft->slice.runs != known->slice.runs) {
    return "the tensor axis splits them differently";
  }
  if (draft->of_mlp && gather_of(draft) != gather_of(known)) {
    return known->of_mlp ? "they are gathered in different formats"
                         : "only the MLP gathers it as FP8 (add the MLP first, and both do)";
  }
  return NULL;
}

static tilemlp_status check_tie(const tilemlp_parameter *draft, const tilemlp_parameter *known,
                                bool borrowed) {
  const char *why = why_no_tie(draft, known, borrowed);
  if (!why) return tilemlp_ok();
  return tilemlp_error(TILEMLP_BAD_ARGUMENT, "%s overlaps %s, but is not a tie: %s", draft->name,
                       known->name, why);
}

static tilemlp_status find_borrowed_tie(const tilemlp_ranks *ranks, const tilemlp_parameter *draft,
                                        int32_t *tie) {
  for (role which = WEIGHTS; which < ROLES; which++) {
    const tilemlp_range range = range_of(ranks, draft, which);
    const tilemlp_range *found =
        range.length ? tilemlp_find_range(&ranks->addresses.ranges, range) : NULL;
    if (!found) continue;
    const tilemlp_parameter *known = &ranks->parameters[found->number];
    if (which == WEIGHTS && found->start == (uintptr_t)known->values) {
      TILEMLP_TRY(check_tie(draft, known, true));
      *tie = found->number;
    } else if (found->number != *tie || range.start != range_of(ranks, known, which).start) {
      return check_apart(ranks, draft, which, known, ROLES);
    }
  }
  return tilemlp_ok();
}

static tilemlp_status find_copied_tie(tilemlp_ranks *ranks, tilemlp_parameter *draft, int32_t *tie,
                                      bool *reused) {
  const tilemlp_range range = range_of(ranks, draft, WEIGHTS);
  const tilemlp_range *found =
      draft->distinct ? NULL : tilemlp_find_range(&ranks->addresses.ranges, range);
  const tilemlp_parameter *known = found ? &ranks->parameters[found->number] : NULL;
  if (found && (found->start != range.start || found->length != range.length)) {
    return check_tie(draft, known, false); /* which cannot pass */
  }
  draft->contents = tilemlp_sample_contents(&ranks->transport, draft->values,
                                            tilemlp_whole_count(draft), draft->dtype);
  if (!found) return tilemlp_ok();
  if (draft->contents.hash != known->contents.hash) {
    *reused = true;
    return tilemlp_ok();
  }
  *tie = found->number;
  return check_tie(draft, known, false);
}

/* Once a trainer is known to reuse addresses, equal values are weak proof if they are all alike, as
 * a fresh bias's are, or if another tensor of the same MLP has turned out to be new. */
static tilemlp_status weigh_ties(tilemlp_addresses *addresses, const tilemlp_parameter *drafts,
                                 int count, const int32_t *ties, bool reused) {
  const char *doubtful = addresses->doubtful_tie;
  for (int i = 0; i < count && !*doubtful; i++) {
    if (ties[i] >= 0 && (reused || drafts[i].contents.uniform)) doubtful = drafts[i].name;
  }
  if (*doubtful && (reused || addresses->were_reused)) {
    return tilemlp_error(
        TILEMLP_BAD_ARGUMENT,
        "%s has an earlier tensor's address and values, but addresses are being reused, so it "
        "may be no tie: keep all tensors until the last is added, or set `distinct`",
        doubtful);
  }
  addresses->were_reused |= reused;
  memmove(addresses->doubtful_tie, doubtful, sizeof addresses->doubtful_tie);
  return tilemlp_ok();
}

tilemlp_status tilemlp_find_ties(tilemlp_ranks *ranks, tilemlp_parameter *drafts, int count,
                                 int32_t *ties) {
  bool reused = false;
  for (int i = 0; i < count; i++) {
    for (role which = WEIGHTS; which < ROLES; which++) {
      for (int j = 0; j <= i; j++) {
        TILEMLP_TRY(check_apart(ranks, &drafts[i], which, &drafts[j], j < i ? ROLES : which));
      }
    }
    ties[i] = -1;
    TILEMLP_TRY(ranks->transport.config.borrow
                    ? find_borrowed_tie(ranks, &drafts[i], &ties[i])
                    : find_copied_tie(ranks, &drafts[i], &ties[i], &reused));
  }
  return weigh_ties(&ranks->addresses, drafts, count, ties, reused);
}
