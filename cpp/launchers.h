// What the bindings call in the CUDA sources.
#pragma once

#include <cstdint>

#include "atomattn/params.h"

namespace atomattn {

void plan_on_device(const PlanParams& params, const Batch& batch, int device, uintptr_t stream);
void pack_mask(const Mask& mask, int device, uintptr_t stream);

}  // namespace atomattn
