// Launches the backward pass: D first, then one to three passes of the main kernel.
#pragma once

#include "atomattn/core/backward_rows.cuh"
#include "atomattn/sm90/backward_math.cuh"
#include "atomattn/sm90/backward_producer.cuh"
#include "atomattn/sm90/roles.cuh"

namespace atomattn::sm90 {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    backward_kernel(const __grid_constant__ BackwardArgs args, const __grid_constant__ BackwardMaps maps) {
  split_into_roles<Config, BackwardShared<Config>>(
      [&](auto& shared, int warp) { produce(args, maps, shared, warp); },
      [&](auto& shared, int warp) { BackwardGroup<Config>(args, shared, warp).run(); });
}

template <class Element, int kD, int kDv>
struct backward_launcher {
  static bool serves(const BackwardParams& p) { return has_heads<Element, kD, kDv>(p); }

  static void launch(const BackwardParams& p, int device, uintptr_t stream_handle) {
    const DeviceGuard guard(device);
    const auto stream = reinterpret_cast<cudaStream_t>(stream_handle);
    launch_early(prepare_backward_kernel<Element, kDv>, row_blocks(p), kRowThreads, 0, stream, p);
    if constexpr (can_fuse_backward(kD, kDv)) {
      if (p.dq_accum_ptr) {
        launch_pass<kGradQ | kGradK | kGradV>(p, 0, device, stream);
        return launch_early(finish_backward_kernel<Element, kD>, row_blocks(p), kRowThreads, 0, stream, p);
      }
    }
    launch_pass<kGradQ>(p, 0, device, stream);
    if constexpr (kDv <= 128) {
      launch_pass<kGradK | kGradV>(p, 1, device, stream);
    } else {
      // Both gradients together would fill a thread's registers.
      launch_pass<kGradK>(p, 1, device, stream);
      launch_pass<kGradV>(p, 2, device, stream);
    }
  }

 private:
  template <int kGradients>
  static void launch_pass(const BackwardParams& p, int pass, int device, cudaStream_t stream) {
    using Config = BackwardConfig<Element, kD, kDv, kGradients>;
    BackwardArgs args{p, Config::kOwnsKeys ? p.over_keys : p.over_queries, ScoreRule(p.scale_softmax_log2),
                      p.h / p.h_k};
    if (args.walk.draws) args.walk.draws = p.counters + pass;

    const auto map = [&](const HeadTensor& tensor, int columns, int rows, int heads, int box_rows) {
      return args.walk.atoms ? Sequence::packed_map(tensor, columns, rows, heads, box_rows)
                             : Sequence::dense_map(tensor, columns, rows, heads, p.b, box_rows);
    };
    const int query_box = Config::kOwnsKeys ? Config::kStreamed : Config::kRows;
    const int key_box = Config::kOwnsKeys ? Config::kRows : Config::kStreamed;
    const CUtensorMap q = map(p.q, p.d, p.seqlen_q, p.h, query_box),
                      grad_o = map(p.grad_o, p.dv, p.seqlen_q, p.h, query_box);
    const CUtensorMap k = map(p.k, p.d, p.seqlen_k, p.h_k, key_box), v = map(p.v, p.dv, p.seqlen_k, p.h_k, key_box);
    const BackwardMaps maps = Config::kOwnsKeys ? BackwardMaps{k, v, q, grad_o} : BackwardMaps{q, grad_o, k, v};

    constexpr int kSharedBytes = sizeof(BackwardShared<Config>);
    allow_shared_memory<backward_kernel<Config>>(kSharedBytes, device);
    launch_early(backward_kernel<Config>, args.walk.num_sm, Config::kThreads, kSharedBytes, stream, args, maps);
  }
};

}  // namespace atomattn::sm90
