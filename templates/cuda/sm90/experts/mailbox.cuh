/* How a cluster's warps hear of their next item.
 *
 * Finding an item takes several trips to memory, and gathering its rows two more. So the mail is
 * sent a whole item ahead: as soon as everyone has said that it has read the one before. */
#pragma once

#include "cuda/sm90/experts/items.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace {

constexpr int kGatherWarps = 2;

struct Mailbox {
  bool waits; /* the items may touch the workspace only once the kernel before has ended */
  uint32_t parity = 0;

  static DEVICE uint32_t slot() { return shared_base() + kMailOffset; }
  static DEVICE uint32_t barrier() { return shared_base() + kMailBarrierOffset; }
  static DEVICE uint32_t receipts() { return slot() + (2 * sizeof(uint4)); } /* the first block's */

  static DEVICE void expect_readers(uint32_t warps) {
    ptx::barrier_init(receipts(), kClusterSize * warps);
  }

  DEVICE void wait_until_read() {
    parity ^= 1;
    ptx::barrier_wait(receipts(), parity);
  }

  static DEVICE void send(uint32_t rank, const Item &item) {
    const uint32_t remote_barrier = ptx::in_block(barrier(), rank);
    const uint32_t to = ptx::in_block(slot(), rank);
    ptx::remote_arrive_expecting(remote_barrier, 2 * sizeof(uint4));
    ptx::remote_store(to, make_uint4(item.product, item.row, item.col, item.end), remote_barrier);
    ptx::remote_store(to + sizeof(uint4),
                      make_uint4(item.expert, item.first, item.count, item.flags), remote_barrier);
  }

  DEVICE Item receive() {
    ptx::barrier_wait(barrier(), parity);
    parity ^= 1;
    const uint4 mail = ptx::load_shared(slot());
    const uint4 more = ptx::load_shared(slot() + sizeof(uint4));
    const Item item{uniform(mail.x), uniform(mail.y), uniform(mail.z), uniform(mail.w),
                    uniform(more.x), uniform(more.y), uniform(more.z), uniform(more.w)};
    __syncwarp();
    ptx::remote_arrive_if(ptx::lane() == 0, ptx::in_block(receipts(), 0));
    return item;
  }
};

} // namespace
