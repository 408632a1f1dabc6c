// The backward kernel for Hopper, and its launch.
#pragma once

#include "atomattn/core/backward_launches.cuh"
#include "atomattn/sm90/backward_math.cuh"
#include "atomattn/sm90/backward_producer.cuh"
#include "atomattn/sm90/roles.cuh"

namespace atomattn::sm90 {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    backward_kernel(const __grid_constant__ BackwardArgs args, const __grid_constant__ BackwardMaps maps) {
  split_into_roles<Config, BackwardShared<Config>>(
      [&](auto& shared, int warp) ATOMATTN_INLINE { produce(args, maps, shared, warp); },
      [&](auto& shared, int warp) ATOMATTN_INLINE { BackwardGroup<Config>(args, shared, warp).run(); });
}

template <class Element, int kD, int kDv>
struct backward_launcher {
  static bool serves(const BackwardParams& p) { return has_heads<Element, kD, kDv>(p); }

  static void run(const BackwardParams& p, int device, uintptr_t stream) {
    launch_backward<90, Element, kD, kDv, backward_launcher>(p, Destination(device, stream));
  }

  template <int kGradients>
  static void launch_pass(const BackwardArgs& p, const Destination& on) {
    constexpr bool kMayTrim = kGradients != (kGradQ | kGradK | kGradV);
    with_features<kD, kMayTrim>(features_of(p.rule, p.walk), greater(p.d, p.dv), [&](auto features, auto columns) {
      launch_config<BackwardConfig<Element, kD, kDv, kGradients, decltype(features)::value, decltype(columns)::value>>(
          p, on);
    });
  }

 private:
  template <class Config>
  static void launch_config(const BackwardArgs& p, const Destination& on) {
    const auto map = [&](const HeadTensor& tensor, int columns, int rows, int heads, int box_rows) {
      return p.walk.atoms ? Sequence::packed_map(tensor, columns, rows, heads, box_rows)
                          : Sequence::dense_map(tensor, columns, rows, heads, p.b, box_rows);
    };
    const int query_box = Config::kOwnsKeys ? Config::kStreamed : Config::kRows;
    const int key_box = Config::kOwnsKeys ? Config::kRows : Config::kStreamed;
    const CUtensorMap q = map(p.q, p.d, p.seqlen_q, p.h, query_box),
                      grad_o = map(p.grad_o, p.dv, p.seqlen_q, p.h, query_box);
    const CUtensorMap k = map(p.k, p.d, p.seqlen_k, p.h_k, key_box), v = map(p.v, p.dv, p.seqlen_k, p.h_k, key_box);
    BackwardMaps maps =
        Config::kOwnsKeys ? BackwardMaps{k, v, q, grad_o, {}, {}} : BackwardMaps{q, grad_o, k, v, {}, {}};
    const auto result = [&](const HeadTensor& tensor, int columns) {
      return map(tensor, columns, p.walk.total_q, p.walk.h_k * p.walk.num_splits, Config::kRows);
    };
    if constexpr (!Config::kAddsQueryGradients) {
      maps.first_result =
          !Config::kHasScoreGradients ? result(p.grad_v, p.dv) : result(Config::kOwnsKeys ? p.grad_k : p.grad_q, p.d);
      if (Config::kHasTwoResults) maps.second_result = result(p.grad_v, p.dv);
    }

    launch<backward_kernel<Config>>(on, p.walk.num_sm, Config::kThreads, sizeof(BackwardShared<Config>),
                                    with_lists<Config>(p, on), maps);
  }
};

}  // namespace atomattn::sm90
