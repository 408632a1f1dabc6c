// How math warps wait for each other.
#pragma once

#include "atomattn/core/fragment.cuh"

namespace atomattn::sm90 {

// Hardware barriers. Each math warpgroup has its own turn, from kFirstTurn on.
enum NamedBarrier : int { kNarrowMeeting = 1, kFirstTurn };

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

}  // namespace atomattn::sm90
