// The forward kernel: one persistent CTA on each SM, which runs wide and narrow atoms as they come.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "atomattn/sm90/forward_wide.cuh"
// clang-format off
#include "atomattn/sm90/forward_narrow.cuh"
#include "atomattn/sm90/forward_producer.cuh"

namespace atomattn::sm90 {

template <class Config>
CUTE_DEVICE void consume(const ForwardArgs& args, ForwardShared<Config>& shared, int warp) {
  Rings<Config> rings(shared);
  Turns<Config>{warp / 4}.begin();
  trace_event(args, 0);
  while (const int num_rows = uniform(rings.atoms.wait_full().num_rows)) {
    if (num_rows <= kNarrowRows) {
      run_narrow_atom(args, shared, rings, warp);
    } else {
      WideGroup<Config>(args, rings, warp).run();
    }
  }
}

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    forward_kernel(const __grid_constant__ ForwardArgs args, const __grid_constant__ CUtensorMap key_map,
                   const __grid_constant__ CUtensorMap value_map) {
  extern __shared__ __align__(1024) char shared_bytes[];
  auto& shared = *reinterpret_cast<ForwardShared<Config>*>(shared_bytes);
  const int warp = warp_id();
  if (warp == 0) shared.init_barriers();
  __syncthreads();
  asm volatile("griddepcontrol.launch_dependents;");

  if (warp < 4) {
#ifndef ATOMATTN_BOUNDED_WAITS
    cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
#endif
    produce(args, key_map, value_map, shared, warp);
  } else {
#ifndef ATOMATTN_BOUNDED_WAITS
    cutlass::arch::warpgroup_reg_alloc<Config::kMathRegisters>();
#endif
    consume(args, shared, warp - 4);
  }
}

}  // namespace atomattn::sm90
