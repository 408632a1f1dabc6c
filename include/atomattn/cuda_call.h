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

}  // namespace atomattn
