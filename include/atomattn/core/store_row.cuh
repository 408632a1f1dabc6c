// Stores an accumulator's rows straight from the registers.
#pragma once

#include "atomattn/core/fragment.cuh"

namespace atomattn {

// Swaps words among the four lanes that share a row: word j of lane i goes to word i of lane j.
CUTE_DEVICE void transpose_among_four(uint32_t (&words)[4]) {
  CUTE_UNROLL
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool is_high = lane_id() & bit;
    CUTE_UNROLL
    for (int low = 0; low < 4; ++low) {
      if (low & bit) continue;
      const uint32_t received = __shfl_xor_sync(kAllLanes, is_high ? words[low] : words[low + bit], bit);
      words[low] = is_high ? received : words[low];
      words[low + bit] = is_high ? words[low + bit] : received;
    }
  }
}

// Stores one row of a RowsAsM accumulator times `factor`, 16 bytes a lane. A null `target` stores nothing.
template <class Element, class Row>
CUTE_DEVICE void store_row(const Row& row, float factor, Element* target, int num_columns) {
  CUTE_UNROLL
  for (int first = 0; first < size(row); first += 8) {
    uint32_t words[4];
    CUTE_UNROLL
    for (int j = 0; j < 4; ++j) words[j] = pack<Element>(row(first + 2 * j) * factor, row(first + 2 * j + 1) * factor);
    transpose_among_four(words);
    const int column = 4 * first + lane_id() % 4 * 8;
    if (target && column < num_columns) {
      *reinterpret_cast<uint4*>(target + column) = {words[0], words[1], words[2], words[3]};
    }
  }
}

}  // namespace atomattn
