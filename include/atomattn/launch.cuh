// Kernel launches. Code compiled for sm90 starts early, while the kernel before it still runs.
#pragma once

#include <cstdint>

#include "atomattn/cuda_call.h"

namespace atomattn {

// Every kernel that `launch` starts calls this before it touches a tensor.
__device__ __forceinline__ void wait_for_tensors() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// Where kernels go. The device is current for as long as this lives.
struct Destination {
  int device;
  cudaStream_t stream;
  DeviceGuard guard;

  Destination(int device, uintptr_t stream)
      : device(device), stream(reinterpret_cast<cudaStream_t>(stream)), guard(device) {}
};

// `shared_bytes` is the same for every launch of a kernel.
template <auto kKernel, class... Arguments>
static void launch(const Destination& on, dim3 ctas, int threads, int shared_bytes, const Arguments&... arguments) {
  thread_local int prepared_on = -1;
  thread_local bool waits_itself;
  if (prepared_on != on.device) {
    cudaFuncAttributes attributes;
    check_cuda(cudaFuncGetAttributes(&attributes, kKernel), "loading a kernel");
    check_cuda(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
               "reserving shared memory");
    waits_itself = attributes.ptxVersion >= 90;
    prepared_on = on.device;
  }
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{ctas, dim3(threads), size_t(shared_bytes), on.stream, &early, waits_itself};
  check_cuda(cudaLaunchKernelEx(&config, kKernel, arguments...), "launching a kernel");
}

}  // namespace atomattn
