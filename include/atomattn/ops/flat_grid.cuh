// Launches with one thread for each item of work, overlapped with the neighbouring kernels where the GPU can do that.
#pragma once

#include <array>
#include <cstdint>

#include "atomattn/launch.cuh"
#include "atomattn/portable.h"

namespace atomattn {

inline constexpr int kFlatGridThreads = 256;

// This thread's coordinates in a row-major array whose dimensions after the first have these sizes.
template <size_t kInner>
__device__ __forceinline__ std::array<uint32_t, kInner + 1> flat_coordinates(const int (&inner_sizes)[kInner]) {
  std::array<uint32_t, kInner + 1> coordinates;
  uint64_t rest = uint64_t{blockIdx.x} * kFlatGridThreads + threadIdx.x;
#pragma unroll
  for (size_t dim = kInner; dim > 0; --dim) {
    const uint32_t size = inner_sizes[dim - 1];
    coordinates[dim] = rest % size;
    rest /= size;
  }
  coordinates[0] = rest;
  return coordinates;
}

// Every thread calls this before it touches a tensor. The next kernel's own set-up then runs beside this one.
__device__ __forceinline__ void await_previous_kernel_and_release_next() {
  wait_for_tensors();
  release_next_kernel();
}

template <auto kKernel, class Params>
void launch_flat(int64_t items, const Params& params, const Destination& on) {
  if (items > 0) launch<kKernel>(on, divide_up(items, kFlatGridThreads), kFlatGridThreads, 0, params);
}

}  // namespace atomattn
