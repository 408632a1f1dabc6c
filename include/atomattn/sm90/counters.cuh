// Zeroes the counters of a call that has no plan. Unlike a memset, it lets the kernel after it launch early.
#pragma once

#include "atomattn/cuda_call.h"
#include "atomattn/portable.h"

namespace atomattn::sm90 {

static __global__ void zero_counters_kernel(uint32_t* counters, int count) {
  cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < count) counters[index] = 0;
}

inline void zero_counters(uint32_t* counters, int count, cudaStream_t stream) {
  constexpr int kThreads = 256;
  launch_early(zero_counters_kernel, divide_up(count, kThreads), kThreads, 0, stream, counters, count);
}

}  // namespace atomattn::sm90
