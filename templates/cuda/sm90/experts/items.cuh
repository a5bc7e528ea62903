/* The items of a product that each expert makes on its own rows of a tile.
 *
 * Most products' results have the routed rows as their rows. A weight's gradient sums over them
 * instead, and its items' rows run along the hidden dimension. */
#pragma once

#include "cuda/experts/warps.cuh"

namespace {

/* One block's share of a ticket. */
struct Item {
  enum : int {
    kAlone = 1, /* the cluster's other item lies beside this one, so they share no operand */
    kOpens = 2,
    kCloses = 4,
    kSecondSlot = 8
  };

  int product; /* negative once the tickets have run out */
  int row, col;
  int end = 0; /* of the expert's rows, where the item has routed rows */
  int expert = 0;
  int first = 0, count = 0; /* the expert's rows in the tile */
  int flags = 0;

  DEVICE explicit operator bool() const { return product >= 0; }
  DEVICE bool has(int flag) const { return flags & flag; }
};

/* Up to kCount products of one shape. How many tickets they have only the card knows. */
template <int kCount> struct Work {
  tilemlp_routing routing;
  int products, across; /* items, in each product */
  bool waits;           /* it depends on the kernel before */
  uint32_t *counter;
};

} // namespace
