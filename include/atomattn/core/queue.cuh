// How a CTA finds its next chain of atoms.
#pragma once

#include "atomattn/core/fragment.cuh"
#include "atomattn/params.h"

namespace atomattn {

// A whole warp uses this together.
class AtomQueues {
 public:
  explicit CUTE_DEVICE AtomQueues(Schedule* schedule) : schedule_(schedule), initial_(*schedule) {}

  CUTE_DEVICE int first() const { return int(blockIdx.x) < initial_.num_ctas ? int(blockIdx.x) : kNoAtom; }

  CUTE_DEVICE bool may_hold_more() const { return is_open(initial_.narrow) || is_open(initial_.wide); }

  CUTE_DEVICE int draw() {
    const bool prefers_narrow = blockIdx.x < initial_.num_narrow_ctas;
    int atom = prefers_narrow ? draw(initial_.narrow, schedule_->narrow) : kNoAtom;
    if (atom == kNoAtom) atom = draw(initial_.wide, schedule_->wide);
    if (atom == kNoAtom) atom = draw(initial_.narrow, schedule_->narrow);
    return atom;
  }

 private:
  static CUTE_DEVICE bool is_open(const Queue& queue) { return queue.begin < queue.end; }

  // Every CTA draws one blank from a queue and then closes it. So the number of draws is known, and the counter can
  // wrap to 0 with the last.
  CUTE_DEVICE int draw(Queue& own_copy, Queue& shared) {
    if (!is_open(own_copy)) return kNoAtom;
    const uint32_t last_draw = own_copy.end - own_copy.begin + initial_.num_ctas - 1;
    const int atom = own_copy.begin + uniform(lane_id() == 0 ? atomicInc(&shared.draws, last_draw) : 0);
    if (atom < own_copy.end) return atom;
    own_copy.end = own_copy.begin;
    return kNoAtom;
  }

  Schedule* schedule_;
  Schedule initial_;
};

// The index of the dense atom that follows `index` in this CTA. A whole warp calls this.
CUTE_DEVICE unsigned next_dense_index(const Walk& walk, unsigned index) {
  return walk.num_sm + (walk.draws ? uniform(lane_id() == 0 ? atomicAdd(walk.draws, 1) : 0) : index);
}

}  // namespace atomattn
