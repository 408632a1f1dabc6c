// What the cache calls that take no plan need from CUDA, declared without its headers.
#pragma once

#include "atomattn/ops/locate.h"

namespace atomattn {

void launch_locate(const LocateParams& params, int device, uintptr_t stream);
// A number that differs for each capture of a CUDA graph, or 0 outside one.
uint64_t capture_id(int device, uintptr_t stream);

}  // namespace atomattn
