// How math warps wait for each other.
#pragma once

#include "atomattn/core/fragment.cuh"

namespace atomattn::sm90 {

// Hardware barriers. Each math warpgroup has its own of the last three kinds.
enum NamedBarrier : int { kNarrowMeeting = 1, kFirstTurn, kFirstSoloMeeting = 5, kFirstBaton = 7 };

CUTE_DEVICE void sync_at(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

CUTE_DEVICE void arrive_at(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads));
}

// Warpgroups take turns to start their products, so that one's exponentials run beside another's products.
template <int kGroups>
struct Turns {
  int group;

  CUTE_DEVICE void begin() const {
    if (group == kGroups - 1) pass();
  }
  CUTE_DEVICE void wait() const { sync_at(kFirstTurn + group, 256); }
  CUTE_DEVICE void pass() const { arrive_at(kFirstTurn + (group == kGroups - 1 ? 0 : group + 1), 256); }
};

// Of two warpgroups, one may read an atom's tiles while the other skips them. The reader then hands over a baton.
// The other catches up in its very next atom, which the reader cannot pass alone, so no two batons are ever due.
struct Relay {
  int group;
  bool has_skipped = false;

  CUTE_DEVICE void hand_over() const { arrive_at(kFirstBaton + (group ^ 1), 256); }
  CUTE_DEVICE void catch_up() {
    if (has_skipped) sync_at(kFirstBaton + group, 256);
    has_skipped = false;
  }
};

}  // namespace atomattn::sm90
