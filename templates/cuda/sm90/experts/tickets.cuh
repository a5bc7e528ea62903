/* From a ticket to its expert and its two items.
 *
 * Tickets run through the tile's experts in order. No table says where an expert's tickets start:
 * the warp that draws them adds them up from the rows' counts, 32 experts at a time. A cluster's
 * tickets only rise, so it never has to look back. */
#pragma once

#include "cuda/sm90/grid.cuh"

namespace {

template <class Job> struct Tickets {
  int first_expert = 0;
  uint32_t before = 0; /* the tickets of the experts before that one */

  /* Skips the experts that end before the tile. */
  DEVICE explicit Tickets(const tilemlp_routing &routing) {
    static_assert(LAYER_EXPERTS <= kLanes * kLanes);
    const int next = min((ptx::lane() + 1) * kLanes, LAYER_EXPERTS);
    const bool passed = next < LAYER_EXPERTS && routing.starts[next] < routing.rows.start;
    first_expert = kLanes * __popc(__ballot_sync(~0U, passed));
  }

  static DEVICE int items_down(const expert_span &span) {
    if (Job::kSumsRows) return span.reached ? ceil_div(LAYER_HIDDEN, kItemRows) : 0;
    return ceil_div(span.count, kItemRows);
  }

  /* Items pair off one above the other. An odd last row of them pairs off sideways, which halves
   * what an expert's ragged end wastes. */
  static DEVICE Item locate(const Job &job, int down, uint32_t ticket, int rank) {
    const auto &work = job.work;
    const Tiling pairs{down / 2, work.products * work.across, LAYER_KERNEL_BAND, 1, false};
    Item item{0, (down - 1) * kItemRows, (2 * static_cast<int>(ticket - pairs.tickets())) + rank};
    item.flags = Item::kAlone;
    if (ticket < pairs.tickets()) item = pairs.item(0, ticket, rank);
    item.product = work.products > 1 && item.col >= work.across;
    item.col = (item.col - (item.product * work.across)) * Job::kCols;
    return item;
  }

  static DEVICE Item of_expert(const tilemlp_routing &routing, int expert, Item item) {
    const expert_span span = span_of(&routing, routing.starts, expert);
    item.expert = expert;
    item.first = span.first - static_cast<int>(routing.rows.start);
    item.count = span.count;
    if constexpr (Job::kSumsRows) {
      item.flags |= (span.opens ? Item::kOpens : 0) | (span.closes ? Item::kCloses : 0) |
                    (routing.carry_slots[expert] ? Item::kSecondSlot : 0);
    } else {
      item.row += item.first;
      item.end = item.first + item.count;
    }
    return item;
  }

  /* The sort wrote them long ago, and a gather cannot wait for DRAM twice. */
  static DEVICE void prefetch_choices(const tilemlp_routing &routing, const Item &item) {
    constexpr int kInLine = 128 / sizeof(int32_t);
    const int first = Job::kSumsRows ? item.first : item.row;
    const int end = Job::kSumsRows ? item.first + item.count : min(item.end, item.row + kItemRows);
    const int lane = Job::kSumsRows ? ptx::lane() : ptx::lane() / kClusterSize;
#pragma unroll 1
    for (int row = first + (lane * kInLine); row < end + kInLine; row += kLanes * kInLine) {
      ptx::prefetch(routing.choices + routing.rows.start + min(row, end));
    }
  }

  /* A whole warp calls this. Lane r tells block r. Returns false once it has said stop. */
  DEVICE bool draw(const Job &job) {
    const auto &work = job.work;
    const int across = work.products * work.across;
    const uint32_t drawn = ptx::lane() == 0 ? atomicAdd(work.counter, 1) : 0;
    for (;; first_expert += kLanes) {
      const int expert = first_expert + ptx::lane();
      const expert_span span =
          span_of(&work.routing, work.routing.starts, min(expert, LAYER_EXPERTS - 1));
      const int down = expert < LAYER_EXPERTS ? items_down(span) : 0;
      const int tickets = (down / 2 * across) + (down % 2 * ceil_div(across, 2));
      const uint32_t end = before + running_sum(tickets);
      const uint32_t ticket = __shfl_sync(~0U, drawn, 0);
      const uint32_t last = __shfl_sync(~0U, end, kLanes - 1);
      if (ticket < last) {
        const int owner = __popc(__ballot_sync(~0U, end <= ticket));
        const uint32_t within = __shfl_sync(~0U, ticket + tickets - end, owner);
        const int rank = ptx::lane();
        const Item item = locate(job, __shfl_sync(~0U, down, owner), within, rank % kClusterSize);
        const Item mail = of_expert(work.routing, first_expert + owner, item);
        if (rank < kClusterSize) Mailbox::send(rank, mail);
        if constexpr (Job::kGathers) prefetch_choices(work.routing, mail);
        return true;
      }
      before = last;
      if (first_expert + kLanes >= LAYER_EXPERTS || __any_sync(~0U, !span.closes)) break;
    }

    /* Every cluster draws one ticket too many, and the last to do so leaves the counter at zero. */
    const int rank = ptx::lane();
    if (rank == 0 && drawn + 1 == before + (gridDim.x / kClusterSize)) *work.counter = 0;
    if (rank < kClusterSize) Mailbox::send(rank, Item{-1, 0, 0});
    return false;
  }
};

} // namespace
