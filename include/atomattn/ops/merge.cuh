// Merges attention results over disjoint sets of keys into the result over all of them.
#pragma once

#include <cmath>

#include "atomattn/ops/flat_grid.cuh"
#include "atomattn/ops/pack.cuh"
#include "atomattn/ops/params.h"

namespace atomattn {

// Calls `visit` with the address of the state's output at `index`, in its own element type.
template <class Visit>
__device__ __forceinline__ void visit_output(const MergeState& state, const std::array<uint32_t, 4>& index,
                                             Visit visit) {
  const int64_t offset = offset_of(index, state.o_strides);
  visit_type(state.o_type, [&]<class Element>(Element) { visit(static_cast<Element*>(state.o_ptr) + offset); });
}

// A thread reads one pack of every part and only then writes that pack, so the output may be one of the parts.
template <int kWidth>
__global__ void __launch_bounds__(kFlatGridThreads) merge_kernel(const __grid_constant__ MergeParams params) {
  std::array<uint32_t, 4> index = flat_coordinates({params.rows[1], params.rows[2], params.d / kWidth});
  index[3] *= kWidth;
  const std::array<uint32_t, 3> row{index[0], index[1], index[2]};

  await_previous_kernel_and_release_next();
  if (row[0] >= params.rows[0]) return;

  Pack<float, kWidth> sum{};
  float top = -INFINITY, total = 0.f;
  for (int i = 0; i < params.num_parts; ++i) {
    const MergeState& part = params.parts[i];
    const float lse = part.lse_ptr[offset_of(row, part.lse_strides)];
    Pack<float, kWidth> out;
    visit_output(part, index, [&]<class Element>(const Element* from) {
      Pack<Element, kWidth> stored;
      stored.load(from);
      out = convert<float>(stored);
    });
    if (isinf(lse)) continue;  // A part without keys: its output may hold anything.

    const float new_top = fmaxf(top, lse), rescale = expf(top - new_top), weight = expf(lse - new_top);
    top = new_top;
    total = total * rescale + weight;
#pragma unroll
    for (int j = 0; j < kWidth; ++j) sum.values[j] = sum.values[j] * rescale + out.values[j] * weight;
  }

  const float normaliser = total == 0.f ? 0.f : 1.f / total;
#pragma unroll
  for (int j = 0; j < kWidth; ++j) sum.values[j] *= normaliser;
  visit_output(params.merged, index, [&]<class Element>(Element* to) { convert<Element>(sum).store(to); });
  if (index[3] == 0) params.merged.lse_ptr[offset_of(row, params.merged.lse_strides)] = top + logf(total);
}

}  // namespace atomattn
