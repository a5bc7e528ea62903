/* The persistent grid: the order of the items, how clusters draw them, and the kernel's skeleton.
 *
 * Clusters draw tickets from one counter rather than own a fixed share. Items of different lengths
 * then fill each other's last waves, and a multiprocessor that is busy with a collective holds up
 * nothing. Each item has one owner and a fixed order of additions, so results still repeat. */
#pragma once

#include "cuda/sm90/pipeline.cuh"

#if LAYER_EXPERTS
#include "cuda/sm90/experts/mailbox.cuh"
#endif

#include <algorithm>
#if LAYER_ADAPTER
#include <type_traits>
#endif

namespace {

#if !LAYER_EXPERTS
/* One block's share of a ticket. */
struct Item {
  int product; /* negative once the tickets have run out */
  int row, col;

  DEVICE explicit operator bool() const { return product >= 0; }
};

#endif
/* A result cut into tickets of two items each. Tickets run down a band of rows before they move
 * right, so that the clusters at work cover a near square and share its operands in L2. */
struct Tiling {
  int down, across; /* tickets */
  int band;
  int item_cols;
  bool side_by_side; /* a ticket's items share their rows, not their columns */

  __host__ DEVICE uint32_t tickets() const { return static_cast<uint32_t>(down) * across; }

  static Tiling of(int64_t rows, int64_t cols, int item_cols, bool side_by_side = false) {
    const auto down = static_cast<int>(ceil_div<int64_t>(rows, kItemRows * (side_by_side ? 1 : 2)));
    const auto across =
        static_cast<int>(ceil_div<int64_t>(cols, item_cols * (side_by_side ? 2 : 1)));
    const int bands = std::max(1, down / (LAYER_KERNEL_BAND * (side_by_side ? 2 : 1)));
    return {down, across, ceil_div(down, bands), item_cols, side_by_side};
  }

  /* A block's item of a ticket. Every other band runs right to left, starting on warm columns. */
  DEVICE Item item(int product, uint32_t ticket, int rank) const {
    const uint32_t band_index = ticket / (band * across);
    const uint32_t within = ticket % (band * across);
    const uint32_t top = band_index * band;
    const uint32_t height = min(static_cast<uint32_t>(band), down - top);
    const auto row = static_cast<int>(top + (within % height));
    const auto col =
        static_cast<int>(band_index % 2 ? across - 1 - (within / height) : within / height);
    return side_by_side ? Item{product, row * kItemRows, ((2 * col) + rank) * item_cols}
                        : Item{product, ((2 * row) + rank) * kItemRows, col * item_cols};
  }
};

#if !LAYER_EXPERTS
template <int kCount> struct Work {
  Tiling tilings[kCount]; /* unused ones have no tickets */
  int steps[kCount];      /* of an item's main loop */
  uint32_t *counter;
  uint32_t last_ticket; /* one per item pair, plus one per cluster that says stop */
#if LAYER_SUMS_BESIDE
  bool follows_sums; /* so its operands are ready, and the kernel before writes none */
#endif

  /* A warp's other lanes get zero. The counter wraps to zero after the last ticket. */
  DEVICE uint32_t draw() const { return threadIdx.x % 32 ? 0 : atomicInc(counter, last_ticket); }

  DEVICE Item item(uint32_t ticket, int rank) const {
#pragma unroll 1
    for (int product = 0; product < kCount; ticket -= tilings[product++].tickets()) {
      if (ticket < tilings[product].tickets()) return tilings[product].item(product, ticket, rank);
    }
    return {-1, 0, 0};
  }
};

/* Holds a block's next item. One slot is enough: the one after is sent only when more steps of it
 * have been queued than the ring holds, so everyone has begun it. */
struct Mailbox {
  uint32_t parity = 0;

  static DEVICE uint32_t slot() { return shared_base() + kMailOffset; }
  static DEVICE uint32_t barrier() { return shared_base() + kMailBarrierOffset; }

  static DEVICE void send(uint32_t rank, const Item &item) {
    const uint32_t remote_barrier = ptx::in_block(barrier(), rank);
    ptx::remote_arrive_expecting(remote_barrier, sizeof(uint4));
    ptx::remote_store(ptx::in_block(slot(), rank), make_uint4(item.product, item.row, item.col, 0),
                      remote_barrier);
  }

  DEVICE Item receive() {
    ptx::barrier_wait(barrier(), parity);
    parity ^= 1;
    const uint4 mail = ptx::load_shared(slot());
    return {uniform(mail.x), uniform(mail.y), uniform(mail.z)};
  }
};

/* A warp of the first block draws for both, when its producer is this many steps from the end of an
 * item. A cluster that drew much earlier would take more than its share. */
constexpr int kDrawSteps = 4;

/* Called as an item nears its end. Products overloads it. */
template <class Job> DEVICE void prefetch(const Job & /*job*/, const Item & /*item*/) {}

template <class Job> DEVICE void send_items(const Job &job, uint32_t ticket) {
  for (Item ending{-1, 0, 0};; ticket = job.work.draw()) {
    const int rank = ptx::lane() % kClusterSize;
    const Item item = job.work.item(uniform(ticket), rank);
    if (ptx::lane() < kClusterSize) Mailbox::send(rank, item);
    if (ending) prefetch(job, ending);
    if (!item) return;
    ending = item;
    ptx::wait_for_other_warp();
  }
}

template <class Job> DEVICE void produce_items(const Job &job, Mailbox &mailbox) {
  Producer producer;
  while (const Item item = mailbox.receive()) {
    const int before =
        max(kStages + 1, job.work.steps[item.product] - kDrawSteps); /* see Mailbox */
    if (ptx::cluster_rank() == 0) producer.draws_at = producer.ring.count + before;
    job.produce(producer, item);
  }
}

#endif
constexpr int kThreads = 32 * (kConsumerWarps + 4);
#if LAYER_EXPERTS

/* What the four warps that are not consumers do. */
template <class Job> DEVICE void feed_ring(const Job &job, Mailbox &mailbox, int warp);
#endif

/* A Job has its `work`, produce(producer, item) for one item, and consume(consumer, mailbox) for
 * all of them.
 *
 * A block starts as soon as the kernel before leaves a multiprocessor. The job must call
 * wait_for_previous_grid() before it touches the workspace or a result, but may multiply the
 * caller's inputs at once, which fills that kernel's last wave. */
template <class Job> DEVICE void run_block(const Job &job) {
  const int warp = uniform(threadIdx.x / 32);
#if !LAYER_EXPERTS
  const bool draws = warp == kConsumerWarps + 2 && ptx::cluster_rank() == 0;
  const uint32_t ticket = draws ? job.work.draw() : 0;
#endif
  if (threadIdx.x == 0) {
#if LAYER_EXPERTS
    Ring::init(Job::kGathers ? kLanes * kGatherWarps : 0);
    Mailbox::expect_readers(kConsumerWarps + 1 + (Job::kGathers ? kGatherWarps : 0));
#else
    Ring::init();
#endif
    ptx::barrier_init(Mailbox::barrier(), 1);
    ptx::publish_barriers();
  }
  __syncthreads();
  ptx::cluster_sync();

#if LAYER_EXPERTS
  Mailbox mailbox{job.work.waits};
#else
  Mailbox mailbox;
#endif
  if (warp >= kConsumerWarps) {
    ptx::shrink_registers<24>();
#if LAYER_EXPERTS
    feed_ring(job, mailbox, warp - kConsumerWarps);
#else
    if (warp == kConsumerWarps + 1) {
      /* In this order, so that no more than two kernels ever overlap. */
      ptx::wait_for_previous_grid();
      ptx::admit_next_grid();
    }
    if (warp == kConsumerWarps) produce_items(job, mailbox);
    if (draws) send_items(job, ticket);
#endif
  } else {
    ptx::grow_registers<240>();
    Consumer consumer{Ring{}, warp};
    job.consume(consumer, mailbox);
  }

  /* A block must outlive its partner's arrivals on its barriers. */
  ptx::cluster_sync();
}

template <class Job>
__global__ void __launch_bounds__(kThreads, 1) hopper_kernel(const __grid_constant__ Job job) {
  if constexpr (kHasWgmma) run_block(job);
}

template <class Job> const char *load_job() {
  TRY(load(hopper_kernel<Job>));
  return why_failed(cudaFuncSetAttribute(
      hopper_kernel<Job>, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
}

/* The kernels' counters, at the start of the staging. Two kernels may be at work at once. */
constexpr int kTicketCounters = 2;

#if LAYER_ADAPTER
struct Products;

#endif
/* Starts a call. Each kernel leaves its counter at zero again. */
inline const char *begin_on_hopper(const tilemlp_queue *queue) {
  state_of(queue).fused_launches = 0;
#if LAYER_FP8
  state_of(queue).admits_cast = false;
#endif
#if LAYER_SUMS_BESIDE
  state_of(queue).running_sum = nullptr;
#endif
#if LAYER_EXPERTS
  state_of(queue).combine_runs = false;
#endif
  return why_failed(cudaMemsetAsync(queue->staging, 0, kTicketCounters * sizeof(uint32_t),
                                    static_cast<cudaStream_t>(queue->stream)));
}

template <class Job> const char *launch_job(const tilemlp_queue *queue, Job &job) {
  State &state = state_of(queue);
  const unsigned nth = state.fused_launches++;
#if LAYER_SUMS_BESIDE
  job.work.follows_sums = state.running_sum;
  state.running_sum = nullptr;
#endif
#if LAYER_ADAPTER
  state.follows_products = std::is_same_v<Job, Products>;
#endif
#if LAYER_EXPERTS
  const uint32_t clusters = state.multiprocessors / kClusterSize;
  if (state.combine_runs) job.work.waits = false;
  state.combine_runs = false;
#else
  uint32_t tickets = 0;
  for (const Tiling &tiling : job.work.tilings) tickets += tiling.tickets();
  const uint32_t clusters = std::min<uint32_t>(tickets, state.multiprocessors / kClusterSize);
#endif
  job.work.counter = static_cast<uint32_t *>(queue->staging) + (nth % kTicketCounters);
#if !LAYER_EXPERTS
  job.work.last_ticket = tickets + clusters - 1;
#endif

  /* A call's first kernel must not overlap the caller's. */
  return launch({queue, clusters * kClusterSize, kThreads, nth > 0, kClusterSize, kSharedBytes},
                hopper_kernel<Job>, job);
}

} // namespace
