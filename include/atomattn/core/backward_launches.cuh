// The kernels that one backward call launches.
#pragma once

#include "atomattn/core/backward_pass.cuh"
#include "atomattn/core/backward_rows.cuh"
#include "atomattn/core/counters.cuh"

namespace atomattn {

// Under a mask, each pass has lists for its own tiles.
template <class Config>
static BackwardArgs with_lists(BackwardArgs args, const Destination& on) {
  args.walk.tile_keys = Config::kStreamed;
  args.rule.lists = list_tiles(args.walk, args.rule.mask, on);
  return args;
}

// A pass over keys starts with the heads that the kernel before it ended with, and finds them in L2.
inline BackwardArgs args_of(const BackwardParams& p, const Walk& walk, int pass) {
  BackwardArgs args{p, walk, ScoreRule(p, walk), p.h / p.h_k};
  if (walk.draws) args.walk.draws = p.counters + pass;
  args.walk.reverses_heads = walk.is_mirrored && pass < 2;
  return args;
}

template <int kArch>
using QuerySumOf = std::conditional_t<kArch == 90, QueryGradientSum, InterleavedQueryGradientSum>;

template <int kArch, class Element, int kDv>
static void prepare_backward(const BackwardParams& p, const Destination& on) {
  launch<prepare_backward_kernel<Element, kDv, QuerySumOf<kArch>>>(on, row_blocks(p), kRowThreads, 0, p);
}

// One to three passes in turn, through `Passes::launch_pass<kGradients>`. D comes first, from a kernel of its own or
// from Hopper's pass over queries.
template <int kArch, class Element, int kD, int kDv, class Passes>
static void launch_backward(const BackwardParams& p, const Destination& on) {
  if constexpr (can_fuse_backward(kArch, kD, kDv)) {
    if (kArch != 90 || p.dq_accum_ptr) prepare_backward<kArch, Element, kDv>(p, on);
    if (p.dq_accum_ptr) {
      Passes::template launch_pass<kGradQ | kGradK | kGradV>(args_of(p, p.over_keys, 0), on);
      return launch<finish_backward_kernel<Element, kD, QuerySumOf<kArch>>>(on, row_blocks(p), kRowThreads, 0, p);
    }
  }
  if (kArch == 90 && (p.over_keys.draws || p.over_queries.draws)) zero_counters(p.counters, kBackwardCounters, on);
  Passes::template launch_pass<kGradQ>(args_of(p, p.over_queries, 0), on);
  if constexpr (can_fuse_backward(kArch, kD, kDv) || kDv <= 128) {
    Passes::template launch_pass<kGradK | kGradV>(args_of(p, p.over_keys, 1), on);
  } else {
    // Both gradients together would fill a thread's registers.
    Passes::template launch_pass<kGradK>(args_of(p, p.over_keys, 1), on);
    Passes::template launch_pass<kGradV>(args_of(p, p.over_keys, 2), on);
  }
}

}  // namespace atomattn
