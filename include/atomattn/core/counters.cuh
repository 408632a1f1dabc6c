// Zeroes the counters of a call that has no plan.
#pragma once

#include "atomattn/launch.cuh"
#include "atomattn/portable.h"

namespace atomattn {

// Unlike a memset, this lets the kernel after it launch early.
static __global__ void zero_counters_kernel(uint32_t* counters, int count) {
  release_next_kernel();
  wait_for_tensors();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < count) counters[index] = 0;
}

static void zero_counters(uint32_t* counters, int count, const Destination& on) {
  constexpr int kThreads = 256;
  if (count > 0) launch<zero_counters_kernel>(on, divide_up(count, kThreads), kThreads, 0, counters, count);
}

}  // namespace atomattn
