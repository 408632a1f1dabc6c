// The launchers of the small operations, declared without CUDA's headers.
#pragma once

#include <cstdint>

#include "atomattn/ops/params.h"

namespace atomattn {

void launch_append(const AppendParams& params, int device, uintptr_t stream);
void launch_merge(const MergeParams& params, int device, uintptr_t stream);
void launch_sum_parts(const SumParams& params, int device, uintptr_t stream);

}  // namespace atomattn
