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

/* A warp that copies tokens into the left panel, 16 bytes a thread. Each copy takes 128 bytes of
 * four rows, and lays them out as TMA's swizzle would. A row whose choice is negative is zeros. */
struct Gatherer {
  static constexpr int kRowsAtOnce = 4, kChunksInRow = kBox / kChunk, kRowBytes = kBoxBytes / kBox;

  Ring ring;
  int warp; /* 0 or 1 */

  static DEVICE int choice_at(const tilemlp_routing &routing, int row, bool exists) {
    return exists ? routing.choices[static_cast<int>(routing.rows.start) + row] : -1;
  }

  /* Copies 32 rows to the same place in kBoxes boxes. Lane i has the ith row's choice. */
  template <int kBoxes>
  static DEVICE void copy_rows(uint32_t to, const Element *source, int first_col, int choice) {
    const int tokens = choice < 0 ? -1 : token_of(choice);
    const int row = ptx::lane() / kChunksInRow;
    const int chunk = ptx::lane() % kChunksInRow;
    const int col = first_col + (chunk * kChunk);
    const uint32_t even = to + (row * kRowBytes) + ((chunk ^ row) * 16);
#pragma unroll
    for (int top = 0; top < kLanes; top += kRowsAtOnce) {
      const int token = __shfl_sync(~0U, tokens, top + row);
      const Element *from = ptx::row_of(source + col, token);
      const uint32_t place = (even ^ (top % 8 * 16)) + (top * kRowBytes);
#pragma unroll
      for (int box = 0; box < kBoxes; box++) {
        ptx::copy_16_bytes_or_zeros(place + (box * kBoxBytes), from + (box * kBox),
                                    token >= 0 && col + (box * kBox) < LAYER_HIDDEN);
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
    const int row = item.row + (warp * kBox) + ptx::lane();
    const int upper = choice_at(routing, row, row < item.end);
    const int lower = choice_at(routing, row + kLanes, row + kLanes < item.end);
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
    const auto choice_from = [&](int term) {
      const int mine = term + (warp * kLanes) + ptx::lane();
      return choice_at(routing, item.first + mine, mine >= 0 && mine < item.count);
    };
    /* A step is too short for a trip to L2, so the choices are fetched two ahead. */
    int choices[] = {choice_from(first_term), choice_from(first_term + kStepDepth)};
#pragma unroll 1
    for (int term = first_term; term < item.count;) {
#pragma unroll
      for (int &choice : choices) {
        if (term >= item.count) break;
        fill_stage([&](uint32_t stage) {
          copy_rows<kLeftBoxes>(stage + (warp * kLanes * kRowBytes), source, item.row, choice);
        });
        choice = choice_from(term + (2 * kStepDepth));
        term += kStepDepth;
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
