// Launches with one thread for each item of work, overlapped with the neighbouring kernels where the GPU can do that.
#pragma once

#include <array>
#include <cstdint>

#include "atomattn/cuda_call.h"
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
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

template <class Params>
void launch_flat(void (*kernel)(Params), int64_t items, const Params& params, int device, cudaStream_t stream) {
  if (items == 0) return;
  const DeviceGuard guard(device);
  const dim3 grid(divide_up(items, kFlatGridThreads));
  // This holds while the build carries no PTX: sm80 code has no wait, so it must not start early on a newer GPU.
  int major;
  check_cuda(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device), "reading the architecture");
  if (major >= 9) return launch_early(kernel, grid, kFlatGridThreads, 0, stream, params);
  const cudaLaunchConfig_t config{grid, dim3(kFlatGridThreads), 0, stream};
  check_cuda(cudaLaunchKernelEx(&config, kernel, params), "launching a kernel");
}

}  // namespace atomattn
