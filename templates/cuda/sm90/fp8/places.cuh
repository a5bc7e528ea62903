/* Where the codes of A, dG and dU go. Each has a copy by units, and a transposed one by tokens. */
#pragma once

#include "cuda/sm90/fp8/activate.cuh"

namespace {

/* The copies of A, and those of dG and dU, which lie alike. */
struct Copies {
  struct Pair {
    tilemlp_matrix plain, transposed;
  } value, pre_grad;

  /* The words from the first projection's copies to the second's. */
  int64_t plain_apart, transposed_apart;

  /* Two bits for A, and two for each projection: whether its copies are wanted. */
  uint32_t wanted;

  static Copies of(const tilemlp_pointwise &out) {
    Copies all{{out.value, out.transposed_value}, {}, 0, 0, 0};
    all.pre_grad = {first_of(out.pre_grad, all.plain_apart),
                    first_of(out.transposed_pre_grad, all.transposed_apart)};
    all.wanted = bits_of(out.value, out.transposed_value);
    for (int i = 0; i < LAYER_PROJECTIONS; i++) {
      all.wanted |= bits_of(out.pre_grad[i], out.transposed_pre_grad[i]) << (2 * (i + 1));
    }
    return all;
  }

private:
  static uint32_t bits_of(const tilemlp_matrix &plain, const tilemlp_matrix &transposed) {
    return (plain.data ? 1 : 0) | (transposed.data ? 2 : 0);
  }

  /* A copy that is not wanted has no stride either, so the other one stands in for it. */
  static tilemlp_matrix first_of(const tilemlp_matrix *copies, int64_t &apart) {
    const tilemlp_matrix &last = copies[LAYER_PROJECTIONS - 1];
    if (!copies->data) return last;
    if (last.data)
      apart = static_cast<uint32_t *>(last.data) - static_cast<uint32_t *>(copies->data);
    return *copies;
  }
};

/* This thread's word of the first piece of a warp's 16 tokens, in both of a result's copies. */
struct Pieces {
  uint32_t *plain, *transposed;

  static DEVICE Pieces of(const Copies::Pair &in, uint32_t token, uint32_t col, int lane) {
    return {in_piece<uint32_t, 32>(in.plain, token / kSlab, col / kAlignment, lane),
            in_piece<uint32_t, 32>(in.transposed, col / kSlab, token / kAlignment, lane)};
  }

  /* Stores the encoded quads of the 16 columns from `col`. Bits 0 and 1 say in which copies. */
  DEVICE void store(const Copies::Pair &in, uint32_t wanted, uint32_t col, uint32_t left,
                    uint32_t right) const {
    const auto words = [](const tilemlp_matrix &m, uint32_t rows) {
      return uint64_t{static_cast<uint32_t>(m.stride)} * (rows / 4);
    };
    uint32_t *upper = plain + (col * kSlab / 4);
    ptx::store_if(wanted & 1, upper, __byte_perm(left, right, 0x6240));
    ptx::store_if(wanted & 1, upper + words(in.plain, kSlab), __byte_perm(left, right, 0x7351));
    ptx::store_if(wanted & 2, transposed + words(in.transposed, col), ptx::transpose(left));
    ptx::store_if(wanted & 2, transposed + words(in.transposed, col + kSlab),
                  ptx::transpose(right));
  }
};

/* A warp's places for an item, worked out once so that slices stay short. */
struct CodePlaces {
  Pieces value, pre_grad;

  /* Tokens in the padding are summed over too, so they must be zero whatever the activation. */
  uint32_t real;

  /* It depends on the lane only so that it stays in an ordinary register, whose bits become
   * predicates in one instruction. */
  uint32_t wanted;

  static DEVICE CodePlaces of(const Copies &in, int64_t tokens, int token, int unit) {
    const int lane = ptx::lane();
    const int left = static_cast<int>(tokens) - token - (lane / 4);
    return {Pieces::of(in.value, token, unit, lane),
            Pieces::of(in.pre_grad, token, first_column(unit, 0), lane),
            (left > 0 ? 0x00ff00ffU : 0) | (left > kSlab ? 0xff00ff00U : 0),
            left > -kSlab ? in.wanted : 0};
  }

  /* Stores the slice that starts `unit` units into the item, if it is inside the result. */
  DEVICE void store(const Copies &in, bool inside, int unit, const Codes &codes,
                    bool backward) const {
    const uint32_t bits = inside ? wanted : 0;
    value.store(in.value, bits, unit, codes.value[0] & real, codes.value[1] & real);
#pragma unroll
    for (int side = 0; side < (backward ? kSides : 0); side++) {
      const int i = LAYER_PAIRED ? 0 : side;
      const Pieces to{pre_grad.plain + (i * in.plain_apart),
                      pre_grad.transposed + (i * in.transposed_apart)};
      to.store(in.pre_grad, bits >> (2 * (i + 1)), first_column(unit, side),
               codes.pre_grad[side][0] & real, codes.pre_grad[side][1] & real);
    }
  }
};

} // namespace
