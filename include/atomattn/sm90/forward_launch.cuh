// Launches the forward kernel from its params.
#pragma once

#include "atomattn/sm90/forward_kernel.cuh"
#include "atomattn/sm90/counters.cuh"
#include "atomattn/sm90/tma.cuh"

namespace atomattn::sm90 {

template <class Element, int kHeadDim, int kHeadDimV>
struct forward_launcher {
  using Params = ForwardParams;
  static constexpr bool kIsBf16 = std::is_same_v<Element, cutlass::bfloat16_t>;
  static constexpr int kD = kHeadDim, kDv = kHeadDimV;

  static void launch(const Params& p, int device, uintptr_t stream) {
    using Config = ForwardConfig<Element, kD, kDv>;
    constexpr int kSharedBytes = sizeof(ForwardShared<Config>);
    static_assert(kSharedBytes <= 227 * 1024);
    const DeviceGuard guard(device);
    allow_shared_memory<forward_kernel<Config>>(kSharedBytes, device);

    CUtensorMap key_map{}, value_map{};
    if (p.box_rows > 1) {
      key_map = make_tensor_map(p.k_ptr, p.d, {p.page_size, p.k_row_stride}, {p.h_k, p.k_head_stride},
                                {p.num_pages, p.k_batch_stride}, p.box_rows);
      value_map = make_tensor_map(p.v_ptr, p.dv, {p.page_size, p.v_row_stride}, {p.h_k, p.v_head_stride},
                                  {p.num_pages, p.v_batch_stride}, p.box_rows);
    }
    if (p.num_counters > 0) zero_counters(p.arrivals, p.num_counters, reinterpret_cast<cudaStream_t>(stream));
    launch_early(forward_kernel<Config>, p.num_sm, Config::kThreads, kSharedBytes, reinterpret_cast<cudaStream_t>(stream),
                 ForwardArgs(p), key_map, value_map);
  }
};

}  // namespace atomattn::sm90
