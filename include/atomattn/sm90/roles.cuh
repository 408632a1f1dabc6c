// The frame of a persistent, warp-specialised kernel: the first warpgroup produces, and the others do the maths.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>

#include "atomattn/launch.cuh"
#include "atomattn/sm90/ring.cuh"

namespace atomattn::sm90 {

template <class Shared>
CUTE_DEVICE Shared& shared_memory() {
  static_assert(sizeof(Shared) <= 227 * 1024);
  extern __shared__ __align__(1024) char shared_bytes[];
  return *reinterpret_cast<Shared*>(shared_bytes);
}

template <class Config, class Shared, class Produce, class Consume>
CUTE_DEVICE void split_into_roles(Produce produce, Consume consume) {
  Shared& shared = shared_memory<Shared>();
  const int warp = warp_id();
  if (warp == 0 && cute::elect_one_sync()) shared.init_barriers();
  __syncthreads();
  release_next_kernel();

  // The report of a bounded wait needs more registers than a producer keeps.
  if (warp < 4) {
    if (!kBoundedWaits) cutlass::arch::warpgroup_reg_dealloc<Config::kProducerRegisters>();
    produce(shared, warp);
  } else {
    if (!kBoundedWaits) cutlass::arch::warpgroup_reg_alloc<Config::kMathRegisters>();
    consume(shared, warp - 4);
  }
  asm volatile("cp.async.wait_all;" ::: "memory");  // no copy may outlive the CTA
}

}  // namespace atomattn::sm90
