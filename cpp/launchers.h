// What the bindings call in the CUDA sources, declared without CUDA's headers.
#pragma once

#include <cstdint>

#include "atomattn/ops/locate.h"
#include "atomattn/ops/params.h"
#include "atomattn/params.h"

namespace atomattn {

void plan_on_device(const PlanParams& params, const Batch& batch, int device, uintptr_t stream);
void pack_mask(const Mask& mask, int device, uintptr_t stream);
void launch_append(const AppendParams& params, int device, uintptr_t stream);
void launch_merge(const MergeParams& params, int device, uintptr_t stream);
void launch_sum_parts(const SumParams& params, int device, uintptr_t stream);
void launch_locate(const LocateParams& params, int device, uintptr_t stream);

// A number that differs for each capture of a CUDA graph, or 0 outside one.
uint64_t capture_id(int device, uintptr_t stream);

}  // namespace atomattn
