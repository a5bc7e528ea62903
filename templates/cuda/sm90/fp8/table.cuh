/* An item's scales and biases, as a table in shared memory. The producer fetches it with the item's
 * last step, when every consumer has finished with the table of two items earlier, which it
 * overwrites. */
#pragma once

#include "cuda/common/activate.cuh"
#include "cuda/sm90/fp8/pieces.cuh"
#include "cuda/sm90/grid.cuh"

namespace {

/* Which of a projection's columns is the first for one side of the 16 units from `unit`. */
DEVICE int first_column(int unit, int side) {
  return LAYER_PAIRED ? (2 * unit) + (side * kAlignment) : unit;
}

struct Table {
  static constexpr int kTokenBytes = kItemRows * sizeof(float);

  /* Where its vectors start. The first three have both sides of each unit. The tokens' come last,
   * with forward's two first. */
  enum : uint16_t {
    kProject = 0,
    kPreGradCast = kProject + (2 * kItemCols * sizeof(float)),
    kBiases = kPreGradCast + (2 * kItemCols * sizeof(float)),
    kValueCast = kBiases + (2 * kItemCols * sizeof(Element)),
    kTokenProject = kValueCast + (kItemCols * sizeof(float)),
    kTokenValueCast = kTokenProject + kTokenBytes,
    kTokenPreGradCast = kTokenValueCast + kTokenBytes,
    kBytes = kTokenPreGradCast + kTokenBytes
  };

  /* Two tables take turns, in the upper half of the consumers' scratch. */
  static constexpr int kOffset = kScratchOffset + (kConsumerWarps * kWarpScratchBytes / 2);
  static_assert(kOffset + (2 * kBytes) <= kColValuesOffset);

  static DEVICE uint32_t of_item(uint32_t nth) {
    return shared_base() + kOffset + (nth % 2 * kBytes);
  }

  struct Sources {
    struct Vector {
      const char *data;
      uint32_t offset, bytes_each;
    } vectors[4 + (3 * LAYER_PROJECTIONS)];
    int count;

    void add(const void *data, uint32_t offset, uint32_t bytes_each) {
      vectors[count++] = {static_cast<const char *>(data), offset, bytes_each};
    }

    static Sources of(const tilemlp_pointwise &out, bool backward) {
      constexpr uint32_t kFloat = sizeof(float), kEach = LAYER_PAIRED ? 2 : 1;
      const tilemlp_scales &tokens = out.token_scales;
      const tilemlp_scales &units = out.unit_scales;
      Sources from{};
      for (uint32_t i = 0; i < LAYER_PROJECTIONS; i++) {
        const uint32_t first = i * kItemCols;
        from.add(units.project[i], kProject + (first * kFloat), kEach * kFloat);
        if (backward)
          from.add(units.pre_grad_cast[i], kPreGradCast + (first * kFloat), kEach * kFloat);
        if (LAYER_BIAS)
          from.add(units.biases[i], kBiases + (first * sizeof(Element)), kEach * sizeof(Element));
      }
      from.add(units.value_cast, kValueCast, kFloat);
      from.add(tokens.project[0], kTokenProject, kFloat);
      from.add(tokens.value_cast, kTokenValueCast, kFloat);
      if (backward) from.add(tokens.pre_grad_cast[0], kTokenPreGradCast, kFloat);
      return from;
    }

    /* A lane copies each vector. Their bytes count on the barrier of the step that comes next. */
    DEVICE void fetch(Producer &producer, const tilemlp_pointwise &out, const Item &item,
                      int item_units) const {
      const uint32_t table = of_item(producer.tables++);
      ptx::barrier_wait(producer.ring.empty(), producer.ring.parity() ^ 1);
      if (ptx::lane() < count && item.row < static_cast<int>(out.rows)) {
        const Vector &vector = vectors[ptx::lane()];
        const bool of_tokens = vector.offset >= kTokenProject;
        const int rows = ceil_div(static_cast<int>(out.rows) - item.row, kAlignment) * kAlignment;
        const int entries = of_tokens ? min(kItemRows, rows)
                                      : min(item_units, static_cast<int>(out.units) - item.col);
        const uint32_t first = of_tokens ? item.row : item.col;
        ptx::copy_bytes_async(table + vector.offset,
                              vector.data + (uint64_t{first} * vector.bytes_each),
                              entries * vector.bytes_each, producer.ring.full());
      }
      __syncwarp();
    }
  };
};

/* One thread's entries of a table, for the slice that starts `unit` units into the item. */
struct SliceScales {
  uint32_t columns; /* the table's address, plus this thread's place among 8 floats */
  uint32_t tokens;  /* or among the item's tokens */
  int unit = 0;
  float2 by_token[3] = {};

  static DEVICE SliceScales of(uint32_t table, uint32_t first_token) {
    const int lane = ptx::lane();
    return {table + (lane % 4 * 8), table + (4 * (first_token + (lane / 4)))};
  }

  static DEVICE float2 two_apart(uint32_t from, int distance) {
    return {__uint_as_float(ptx::load_shared_word(from)),
            __uint_as_float(ptx::load_shared_word(from + (4 * distance)))};
  }

  DEVICE int column(int side, int group) const {
    return first_column(unit, side) + (LAYER_PAIRED ? 0 : side * kItemCols) + (8 * group);
  }

  /* As `columns`, but for entries half as far apart. */
  DEVICE uint32_t closer() const { return columns - (columns % 32 / 2); }

  /* Reads the first `count` of the tokens' vectors. */
  DEVICE void load_tokens(int count) {
#pragma unroll
    for (int i = 0; i < count; i++) {
      by_token[i] = two_apart(tokens + Table::kTokenProject + (i * Table::kTokenBytes), kSlab);
    }
  }

  DEVICE float2 of_tokens(int vector) const {
    return by_token[(vector - Table::kTokenProject) / Table::kTokenBytes];
  }

  DEVICE float2 of_columns(int vector, int side, int group) const {
    return ptx::load_shared_floats(columns + vector + (4 * column(side, group)));
  }

  DEVICE float2 of_values(int half) const {
    const uint32_t offset = Table::kValueCast + (4 * (unit + (8 * half)));
    return LAYER_PAIRED ? two_apart(closer() + offset, 4)
                        : ptx::load_shared_floats(columns + offset);
  }

  DEVICE float2 biases(int side, int group) const {
    const uint32_t pair =
        ptx::load_shared_word(closer() + Table::kBiases + (2 * column(side, group)));
    return {unpack_pair(pair, 0), unpack_pair(pair, 1)};
  }
};

} // namespace
