// Error handling and device selection around CUDA runtime calls.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace atomattn {

inline void check_cuda(cudaError_t status, const char* action) {
  if (status != cudaSuccess) throw std::runtime_error(std::string(action) + ": " + cudaGetErrorString(status));
}

class DeviceGuard {
 public:
  // Always sets the device: a thread that has made no CUDA call yet has no context.
  explicit DeviceGuard(int device) : device_(device) {
    check_cuda(cudaGetDevice(&previous_), "reading the current device");
    check_cuda(cudaSetDevice(device), "selecting the device");
  }
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_;
};

// Raises a kernel's limit on dynamic shared memory, once for each thread and device.
template <auto kKernel>
void allow_shared_memory(int bytes, int device) {
  thread_local int allowed_on = -1;
  if (allowed_on == device) return;
  check_cuda(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
             "reserving shared memory");
  allowed_on = device;
}

// Launches a kernel that may start while the one before it still runs. It must call
// cudaGridDependencySynchronize() before it touches a tensor. Only sm90 and later GPUs can do this.
template <class... Parameters, class... Arguments>
void launch_early(void (*kernel)(Parameters...), dim3 grid, int threads, size_t shared_bytes, cudaStream_t stream,
                  const Arguments&... arguments) {
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid, dim3(threads), shared_bytes, stream, &early, 1};
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

}  // namespace atomattn
