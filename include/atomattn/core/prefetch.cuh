// Brings memory into a cache without holding up the warp.
#pragma once

#include "atomattn/core/fragment.cuh"

namespace atomattn {

// By an asynchronous copy to a word that nobody reads.
CUTE_DEVICE void prefetch_to_l1(const int32_t& word, int32_t& unused_shared) {
  cute::SM80_CP_ASYNC_CACHEALWAYS<int32_t>::copy(word, unused_shared);
}

CUTE_DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

}  // namespace atomattn
