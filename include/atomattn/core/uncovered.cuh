// Tokens outside every sequence have no atom, but their results must still be written.
#pragma once

#include "atomattn/core/fragment.cuh"
#include "atomattn/params.h"

namespace atomattn {

// One warp of each CTA calls `visit(token, head)` for its share of the tokens that a plan does not cover.
template <class Visit>
CUTE_DEVICE void for_each_uncovered(const Walk& walk, int heads, Visit visit) {
  if (!walk.atoms) return;
  for (int64_t first = blockIdx.x; first < walk.total_q; first += 32 * walk.num_sm) {
    const int64_t own = first + lane_id() * walk.num_sm;
    for (uint32_t lanes = __ballot_sync(kAllLanes, own < walk.total_q && !walk.covered[own]); lanes;
         lanes &= lanes - 1) {
      CUTE_NO_UNROLL
      for (int head = 0; head < heads; ++head) visit(int(first + (__ffs(lanes) - 1) * walk.num_sm), head);
    }
  }
}

template <class Element>
CUTE_DEVICE void clear_row(Element* row, int num_columns) {
  if (8 * lane_id() < num_columns) reinterpret_cast<uint4*>(row)[lane_id()] = {};
}

}  // namespace atomattn
