#include <algorithm>

#include "atomattn/ops/append.cuh"
#include "atomattn/ops/merge.cuh"
#include "ops.h"

namespace atomattn {

void launch_append(const AppendParams& params, int device, uintptr_t stream) {
  if (params.num_pages == 0 || params.page_size == 0) return;
  const auto is_wide = [](const CacheWrite& side) {
    return has_wide_packs(side.new_ptr, side.new_strides, side.d) &&
           has_wide_packs(side.cache_ptr, side.cache_strides, side.d);
  };
  const bool wide = is_wide(params.k) && is_wide(params.v);
  const int64_t elements = int64_t{params.num_tokens} * params.h_k * greater(params.k.d, params.v.d);
  const Destination on(device, stream);
  wide ? launch_flat<append_kernel<kWidePack>>(elements / kWidePack, params, on)
       : launch_flat<append_kernel<1>>(elements, params, on);
}

void launch_merge(const MergeParams& params, int device, uintptr_t stream) {
  const auto is_wide = [&](const MergeState& state) { return has_wide_packs(state.o_ptr, state.o_strides, params.d); };
  const bool wide =
      is_wide(params.merged) && std::all_of(params.parts.begin(), params.parts.begin() + params.num_parts, is_wide);
  const int64_t elements = int64_t{params.rows[0]} * params.rows[1] * params.rows[2] * params.d;
  const Destination on(device, stream);
  wide ? launch_flat<merge_kernel<kWidePack>>(elements / kWidePack, params, on)
       : launch_flat<merge_kernel<1>>(elements, params, on);
}

}  // namespace atomattn
