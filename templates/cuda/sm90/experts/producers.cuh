/* How the operands of the experts' products reach the ring.
 *
 * TMA brings the weights, and whatever lies in the workspace. It cannot pick rows, so where the
 * left factor is x or dy, two more warps copy each routed row's token into the stage. */
#pragma once

#include "cuda/sm90/experts/tickets.cuh"

namespace {

/* A stack of matrices like `m`, each `apart` elements after the one before. TMA reads zeros beyond
 * the edges of each, so nothing of one expert's reaches another's sum. */
inline const char *map_layers(const tilemlp_queue *queue, const tilemlp_matrix &m, int64_t layers,
                              int64_t apart, CUtensorMap *map) {
  const TensorLayout layout = m.transposed ? Format::layout(m.rows, m.cols, m.stride)
                                           : Format::layout(m.cols, m.rows, m.stride);
  const cuuint64_t extents[] = {layout.extents[0], layout.extents[1], cuuint64_t(layers)};
  const cuuint64_t strides[] = {layout.stride_bytes, apart * sizeof(Element)};
  const cuuint32_t box[] = {layout.box[0], layout.box[1], 1};
  const cuuint32_t dense[] = {1, 1, 1};
  const CUresult result = state_of(queue).encode_tensor_map(
      map, layout.type, 3, m.data, extents, strides, box, dense, CU_TENSOR_MAP_INTERLEAVE_NONE,
      layout.swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? nullptr : "the driver refused a tensor map";
}

inline const char *map_weights(const tilemlp_queue *queue, const tilemlp_product &product, int term,
                               CUtensorMap *map) {
  return map_layers(queue, product.right[term], LAYER_EXPERTS, product.group.stride, map);
}

/* Layer n of a matrix in the workspace is that matrix from its row n on. */
inline const char *map_rows(const tilemlp_queue *queue, const tilemlp_matrix &m, CUtensorMap *map) {
  return map_layers(queue, m, m.transposed ? m.cols : m.rows, m.stride, map);
}

/* Runs `body` with a constant that says whether the cluster shares the item's right factor. */
template <class Body> DEVICE void with_sharing(const Item &item, Body body) {
  if (item.has(Item::kAlone)) {
    body(false);
  } else {
    body(true);
  }
}

/* A token's place in x or dy is counted in the largest power of two that divides a row. An address
 * is then a shift and an add. With a 64-bit product for each copy, two warps could not keep up. */
constexpr uint32_t kTokenBytes = LAYER_HIDDEN * sizeof(Element);
constexpr uint32_t kPlaceBytes = kTokenBytes & -kTokenBytes, kNowhere = UINT32_MAX;

inline const char *find_tokens(const tilemlp_routing &routing, const tilemlp_matrix &m,
                               const Element **source) {
  *source = static_cast<const Element *>(m.data);
  const bool fits = routing.all_rows / LAYER_TOP_K * (kTokenBytes / kPlaceBytes) <= kNowhere;
  return fits ? nullptr : "x is too large for the fused path to gather from";
}

/* A warp that copies tokens into the left panel, 16 bytes a thread. Each copy takes 128 bytes of
 * four rows, and lays them out as TMA's swizzle would. A row whose choice is negative is zeros. */
struct Gatherer {
  static constexpr int kRowsAtOnce = 4, kCopies = kLanes / kRowsAtOnce, kRowBytes = 128;

  Ring ring;
  int warp; /* 0 or 1 */

  /* Of 32 rows, eight neighbouring lanes look up those that they will copy together. */
  static DEVICE int my_row() {
    return static_cast<int>((threadIdx.x % kCopies * kRowsAtOnce) +
                            (threadIdx.x % kLanes / kCopies));
  }

  static DEVICE int choice_at(const tilemlp_routing &routing, int row, int end) {
    return row < end ? routing.choices[row] : -1;
  }

  static DEVICE uint32_t place_of(int choice) {
    return choice < 0 ? kNowhere
                      : static_cast<uint32_t>(token_of(choice)) * (kTokenBytes / kPlaceBytes);
  }

  /* Copies 32 rows to the same rows of kBoxes boxes. */
  template <int kBoxes>
  static DEVICE void copy_rows(uint32_t to, const Element *source, int first_col, uint32_t places) {
    const uint32_t row = threadIdx.x % kLanes / kCopies;
    const uint32_t chunk = threadIdx.x % kCopies;
    const uint32_t col = first_col + (chunk * kChunk);
    const uint32_t even = to + (row * kRowBytes) + ((chunk ^ row) * 16);
#pragma unroll
    for (int i = 0; i < kCopies; i++) {
      const uint32_t place = __shfl_sync(~0U, places, i, kCopies);
      const char *from = ptx::offset_by<kPlaceBytes>(source + col, place);
      const uint32_t into = (even ^ (i % 2 * kRowsAtOnce * 16)) + (i * kRowsAtOnce * kRowBytes);
#pragma unroll
      for (int box = 0; box < kBoxes; box++) {
        ptx::copy_16_bytes_or_zeros(into + (box * kBoxBytes), from + (box * kRowBytes),
                                    place != kNowhere && col + (box * kBox) < LAYER_HIDDEN);
      }
    }
  }

  template <class Copy> DEVICE void fill_stage(Copy copy) {
    ptx::barrier_wait(ring.empty(), ring.parity() ^ 1);
    copy(ring.tiles());
    ptx::arrive_after_copies(ring.full());
    ring.count++;
  }

  /* For a sum over the hidden dimension: each warp has one box of the item's rows. */
  DEVICE void gather_across(const tilemlp_routing &routing, const Element *source,
                            const Item &item) {
    const auto tile = static_cast<int>(routing.rows.start);
    const int row = tile + item.row + (warp * kBox) + my_row();
    const uint32_t upper = place_of(choice_at(routing, row, tile + item.end));
    const uint32_t lower = place_of(choice_at(routing, row + kLanes, tile + item.end));
#pragma unroll 1
    for (int step = 0; step < kHiddenSteps; step++) {
      fill_stage([&](uint32_t stage) {
        const uint32_t box = stage + (warp * kBoxBytes);
        copy_rows<1>(box, source, step * kStepDepth, upper);
        copy_rows<1>(box + (kLanes * kRowBytes), source, step * kStepDepth, lower);
      });
    }
  }

  /* For a sum over the expert's rows, from `first_term` on: each warp has half of a step's. */
  DEVICE void gather_down(const tilemlp_routing &routing, const Element *source, const Item &item,
                          int first_term) {
    const int begin = static_cast<int>(routing.rows.start) + item.first;
    const int end = begin + item.count;
    int top = begin + first_term + (warp * kLanes);

    /* A step is too short for a trip to L2, so the choices are fetched two ahead. */
    int choices[] = {top + my_row() < begin ? -1 : choice_at(routing, top + my_row(), end),
                     choice_at(routing, top + kStepDepth + my_row(), end)};
#pragma unroll 1
    while (top < end) {
#pragma unroll
      for (int &choice : choices) {
        if (top >= end) break;
        const uint32_t places = place_of(choice);
        fill_stage([&](uint32_t stage) {
          copy_rows<kLeftBoxes>(stage + (warp * kLanes * kRowBytes), source, item.row, places);
        });
        choice = choice_at(routing, top + (2 * kStepDepth) + my_row(), end);
        top += kStepDepth;
      }
    }
  }
};

/* The next kernel starts once every block has admitted it, so one block's wait is enough to keep
 * more than two kernels from overlapping. The other's warp is free to draw the tickets. */
template <class Job> DEVICE void feed_ring(const Job &job, Mailbox &mailbox, int warp) {
  if (warp == 0) {
    Producer producer{Ring{}, Job::kGathers};
    while (const Item item = mailbox.receive()) job.produce(producer, item);
  } else if (warp == 1 && ptx::cluster_rank() == 0) {
    ptx::admit_next_grid();
    Tickets<Job> tickets(job.work.routing);
    do {
      mailbox.wait_until_read();
    } while (tickets.draw(job));
  } else if (warp == 1) {
    ptx::wait_for_previous_grid();
    ptx::admit_next_grid();
  } else if constexpr (Job::kGathers) {
    Gatherer gatherer{Ring{}, warp % kGatherWarps};
    while (const Item item = mailbox.receive()) job.gather(gatherer, item);
  }
}

} // namespace
