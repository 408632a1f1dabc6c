// The backward kernel for Hopper, and its launch.
#pragma once

#include "atomattn/core/backward_launches.cuh"
#include "atomattn/sm90/backward_math.cuh"
#include "atomattn/sm90/backward_producer.cuh"
#include "atomattn/sm90/roles.cuh"

namespace atomattn::sm90 {

template <class Config>
CUTE_DEVICE void run_pass(const BackwardArgs& args, const BackwardMaps& maps) {
  split_into_roles<Config, BackwardShared<Config>>(
      [&](auto& shared, int warp) ATOMATTN_INLINE { produce(args, maps, shared, warp); },
      [&](auto& shared, int warp) ATOMATTN_INLINE { BackwardGroup<Config>(args, shared, warp).run(); });
}

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    backward_kernel(const __grid_constant__ BackwardArgs args, const __grid_constant__ BackwardMaps maps) {
  run_pass<Config>(args, maps);
}

// Both passes in one launch. The queries' CTAs take the SMs that the keys' leave idle.
template <class OverKeys, class OverQueries>
__global__ void __launch_bounds__(OverKeys::kThreads, 1)
    side_by_side_kernel(const __grid_constant__ BackwardArgs keys, const __grid_constant__ BackwardMaps key_maps,
                        const __grid_constant__ BackwardArgs queries, const __grid_constant__ BackwardMaps query_maps) {
  if (blockIdx.x >= (blockIdx.y == 0 ? keys.walk.num_sm : queries.walk.num_sm)) return;
  blockIdx.y == 0 ? run_pass<OverKeys>(keys, key_maps) : run_pass<OverQueries>(queries, query_maps);
}

template <class Element, int kD, int kDv>
struct backward_launcher {
  static bool serves(const BackwardParams& p) { return has_heads<Element, kD, kDv>(p); }

  static void run(const BackwardParams& p, int device, uintptr_t stream) {
    const Destination on(device, stream);
    if constexpr (kD <= 128) {
      const BackwardArgs keys = args_of(p, p.over_keys, 1);
      if (p.side_by_side && features_of(keys.rule, keys.walk) == Features::none) {
        return with_columns<kD>(greater(p.d, p.dv),
                                [&](auto columns) { launch_side_by_side<decltype(columns)::value>(keys, on); });
      }
    }
    launch_backward<90, Element, kD, kDv, backward_launcher>(p, on);
  }

  template <int kGradients>
  static void launch_pass(const BackwardArgs& p, const Destination& on) {
    constexpr bool kMayTrim = kGradients != (kGradQ | kGradK | kGradV);
    with_features<kD, kMayTrim>(features_of(p.rule, p.walk), greater(p.d, p.dv), [&](auto features, auto columns) {
      using Config = BackwardConfig<Element, kD, kDv, kGradients, decltype(features)::value, decltype(columns)::value>;
      launch<backward_kernel<Config>>(on, p.walk.num_sm, Config::kThreads, sizeof(BackwardShared<Config>),
                                      with_lists<Config>(p, on), maps_of<Config>(p));
    });
  }

 private:
  template <int kColumns>
  static void launch_side_by_side(BackwardArgs keys, const Destination& on) {
    using OverKeys = BackwardConfig<Element, kD, kDv, kGradK | kGradV, Features::none, kColumns>;
    using OverQueries = BackwardConfig<Element, kD, kDv, kGradQ, Features::none, kColumns, false>;
    const BackwardArgs queries = args_of(keys, keys.over_queries, 0);
    keys.walk.reverses_heads = false;
    prepare_backward<90, Element, kDv>(keys, on);
    launch<side_by_side_kernel<OverKeys, OverQueries>>(
        on, dim3(greater(keys.walk.num_sm, queries.walk.num_sm), 2), OverKeys::kThreads,
        greater(sizeof(BackwardShared<OverKeys>), sizeof(BackwardShared<OverQueries>)), keys, maps_of<OverKeys>(keys),
        queries, maps_of<OverQueries>(queries));
  }

  template <class Config>
  static BackwardMaps maps_of(const BackwardArgs& p) {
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
    return maps;
  }
};

}  // namespace atomattn::sm90
