// What runs before the forward kernel in a call that has no plan.
#pragma once

#include "atomattn/core/rows.cuh"
#include "atomattn/launch.cuh"

namespace atomattn {

// Unlike a memset, this lets the kernel after it launch early.
static __global__ void zero_counters_kernel(uint32_t* counters, int count) {
  release_next_kernel();
  wait_for_tensors();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < count) counters[index] = 0;
}

static ForwardArgs prepare_forward(const ForwardParams& params, const Destination& on) {
  constexpr int kThreads = 256;
  const int count = params.num_counters;
  if (count > 0) launch<zero_counters_kernel>(on, divide_up(count, kThreads), kThreads, 0, params.arrivals, count);
  ForwardArgs args(params);
  args.rule.lists = list_tiles(args, args.rule.mask, on);
  return args;
}

}  // namespace atomattn
