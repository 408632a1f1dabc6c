// Launches of the small operations around attention.
#include <algorithm>

#include "atomattn/ops/append.cuh"
#include "atomattn/ops/append_converted.cuh"
#include "atomattn/ops/merge.cuh"
#include "atomattn/ops/sum_parts.cuh"
#include "launchers.h"

namespace atomattn {
namespace {

__global__ void __launch_bounds__(kFlatGridThreads) locate_kernel(const __grid_constant__ LocateParams params) {
  await_previous_kernel_and_release_next();
  locate(params, blockIdx.x * kFlatGridThreads + threadIdx.x);
}

template <int kWidth>
void launch_append_in_packs(const AppendParams& params, const Destination& on) {
  const int64_t tokens = params.num_tokens;
  if (params.cache_type == params.new_type && params.new_type != ElementType::float32 && !params.rotary.num_angles) {
    launch_flat<append_kernel<kWidth>>(tokens * params.h_k * greater(params.k.d, params.v.d) / kWidth, params, on);
  } else {
    const int64_t pairs = tokens * heads_of_all_sides(params) * pack_pairs<kWidth>(params);
    launch_flat<append_converted_kernel<kWidth>>(pairs, params, on);
  }
}

}  // namespace

void launch_append(const AppendParams& params, int device, uintptr_t stream) {
  const auto is_wide = [](const CacheWrite& side) {
    return has_wide_packs(side.new_ptr, side.new_strides, side.d) &&
           has_wide_packs(side.cache_ptr, side.cache_strides, side.d);
  };
  const Rotary& rotary = params.rotary;
  const bool wide_tables =
      !rotary.num_angles || (has_wide_packs(rotary.cos_ptr, rotary.cos_strides, rotary.num_angles) &&
                             has_wide_packs(rotary.sin_ptr, rotary.sin_strides, rotary.num_angles));
  const bool wide = is_wide(params.k) && is_wide(params.v) && (!params.h || is_wide(params.q)) && wide_tables;
  const Destination on(device, stream);
  wide ? launch_append_in_packs<kWidePack>(params, on) : launch_append_in_packs<1>(params, on);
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

void launch_sum_parts(const SumParams& params, int device, uintptr_t stream) {
  const auto& [q, k, v] = params.gradients;
  const int64_t packs = std::max({q.size, k.size, v.size}) / kWidePack;
  const Destination on(device, stream);
  params.is_bf16 ? launch_flat<sum_parts_kernel<__nv_bfloat16>>(packs, params, on)
                 : launch_flat<sum_parts_kernel<__half>>(packs, params, on);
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
