// Zeroes the counters of a call that has no plan. Unlike a memset, it lets the kernel after it launch early.
#pragma once

#include "atomattn/launch.cuh"
#include "atomattn/params.h"

namespace atomattn {

static __global__ void zero_counters_kernel(uint32_t* counters, int count) {
  release_next_kernel();
  wait_for_tensors();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < count) counters[index] = 0;
}

static void zero_counters(const ForwardParams& params, const Destination& on) {
  constexpr int kThreads = 256;
  const int count = params.num_counters;
  if (count > 0) launch<zero_counters_kernel>(on, divide_up(count, kThreads), kThreads, 0, params.arrivals, count);
}

}  // namespace atomattn
