#include "atomattn/ops/flat_grid.cuh"
#include "locate.h"

namespace atomattn {

static __global__ void __launch_bounds__(kFlatGridThreads) locate_kernel(const __grid_constant__ LocateParams params) {
  await_previous_kernel_and_release_next();
  locate(params, blockIdx.x * kFlatGridThreads + threadIdx.x);
}

void launch_locate(const LocateParams& params, int device, uintptr_t stream) {
  launch_flat<locate_kernel>(params.num_items(), params, Destination(device, stream));
}

uint64_t capture_id(int device, uintptr_t stream) {
  const Destination on(device, stream);
  cudaStreamCaptureStatus status;
  unsigned long long id;
  check_cuda(cudaStreamGetCaptureInfo(on.stream, &status, &id), "asking whether the stream is being captured");
  return status == cudaStreamCaptureStatusNone ? 0 : id + 1;
}

}  // namespace atomattn
