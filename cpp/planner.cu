#include "atomattn/plan/on_device.cuh"
#include "launchers.h"

namespace atomattn {

void plan_on_device(const PlanParams& params, const Batch& batch, int device, uintptr_t stream) {
  plan::launch_planner(params, batch, Destination(device, stream));
}

}  // namespace atomattn
