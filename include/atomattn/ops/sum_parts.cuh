// Adds up the parts that a split backward pass leaves of dq, dk and dv.
#pragma once

#include "atomattn/ops/flat_grid.cuh"
#include "atomattn/ops/pack.cuh"
#include "atomattn/ops/params.h"

namespace atomattn {

// A thread sums one pack of each gradient, in a fixed order.
template <class Element>
__global__ void __launch_bounds__(kFlatGridThreads) sum_parts_kernel(const __grid_constant__ SumParams params) {
  const int64_t index = (int64_t{blockIdx.x} * kFlatGridThreads + threadIdx.x) * kWidePack;
  await_previous_kernel_and_release_next();
#pragma unroll
  for (const SplitGradient& gradient : params.gradients) {
    if (index >= gradient.size) continue;
    const int64_t place = index % gradient.head_stride;
    const Element* first = static_cast<const Element*>(gradient.parts) + (index - place) * gradient.num_parts + place;
    Pack<float, kWidePack> sum{};
#pragma unroll 4
    for (int part = 0; part < gradient.num_parts; ++part) {
      Pack<Element, kWidePack> values;
      values.load(first + part * gradient.head_stride);
#pragma unroll
      for (int i = 0; i < kWidePack; ++i) sum.values[i] += static_cast<float>(values.values[i]);
    }
    convert<Element>(sum).store(static_cast<Element*>(gradient.total) + index);
  }
}

}  // namespace atomattn
