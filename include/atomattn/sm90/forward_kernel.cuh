// The forward kernel: one persistent CTA on each SM, which runs wide and narrow atoms as they come.
#pragma once

#include "atomattn/sm90/forward_narrow.cuh"
#include "atomattn/sm90/forward_producer.cuh"
#include "atomattn/sm90/forward_wide.cuh"
#include "atomattn/sm90/roles.cuh"

namespace atomattn::sm90 {

template <class Config>
CUTE_DEVICE void consume(const ForwardArgs& args, const ForwardMaps& maps, ForwardShared<Config>& shared, int warp) {
  Rings<Config> rings(shared);
  Turns<Config::kMathGroups>{warp / 4}.begin();
  if (args.is_paged && has_work(rings.atoms)) {
    const Atom& first = rings.atoms.slot();
    prefetch_keys<typename Config::Element>(args, first, first.key_begin + kSliceKeys * warp, shared.unused);
  }
  Relay relay{warp / 4};
  for (bool is_first = true; has_work(rings.atoms); is_first = false) {
    if (uniform(rings.atoms.slot().is_narrow())) {
      NarrowAtom<Config>(args, shared, rings, relay, warp, is_first).run();
    } else {
      relay.catch_up();
      WideGroup<Config>(args, maps, shared, rings, warp).run();
    }
  }
  wait_for_stores_to_read();
}

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    forward_kernel(const __grid_constant__ ForwardArgs args, const __grid_constant__ ForwardMaps maps) {
  prefetch_plan(args, shared_memory<ForwardShared<Config>>().unused);
  split_into_roles<Config, ForwardShared<Config>>(
      [&](auto& shared, int warp) ATOMATTN_INLINE { produce(args, maps, shared, warp); },
      [&](auto& shared, int warp) ATOMATTN_INLINE { consume(args, maps, shared, warp); });
}

}  // namespace atomattn::sm90
