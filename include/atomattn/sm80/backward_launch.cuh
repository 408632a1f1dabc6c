// The backward kernel for Ampere and Ada, and its launch.
#pragma once

#include "atomattn/core/backward_launches.cuh"
#include "atomattn/sm80/backward_atom.cuh"

namespace atomattn::sm80 {

template <class Config>
__global__ void __launch_bounds__(32 * Config::kWarps, 8 / Config::kWarps)
    backward_kernel(const __grid_constant__ BackwardArgs args) {
  const int warp = warp_id();
  Cta<typename Config::Tiles>::for_each_atom(args.walk, warp,
                                             [&](auto& tiles, const Atom& atom, AtomFinder& finder) ATOMATTN_INLINE {
                                               BackwardWarp<Config>(args, atom, tiles, warp).run(finder);
                                             });
  if (warp == 0) clear_uncovered_gradients<Config>(args);
}

template <class Element, int kD, int kDv>
struct backward_launcher {
  static bool serves(const BackwardParams& p) { return has_heads<Element, kD, kDv>(p); }

  static void run(const BackwardParams& p, int device, uintptr_t stream) {
    launch_backward<80, Element, kD, kDv, backward_launcher>(p, Destination(device, stream));
  }

  // The walk's tile tells which schedule it was cut for.
  template <int kGradients>
  static void launch_pass(const BackwardArgs& args, const Destination& on) {
    constexpr Tile kLarge = backward_tile(80, kD, kDv);
    const bool is_large = args.walk.tile_rows == kLarge.rows && args.walk.tile_keys == kLarge.keys;
    if (!is_large) return launch_config<BackwardConfig<Element, kD, kDv, kGradients, 86>>(args, on);
    // The fused pass does most training, so it has a kernel without features too.
    constexpr Features kPlain = kGradients == (kGradQ | kGradK | kGradV) ? Features::none : Features::all;
    features_of(args.rule, args.walk) == Features::none
        ? launch_config<BackwardConfig<Element, kD, kDv, kGradients, kLarge.arch, kPlain>>(args, on)
        : launch_config<BackwardConfig<Element, kD, kDv, kGradients, kLarge.arch>>(args, on);
  }

 private:
  template <class Config>
  static void launch_config(const BackwardArgs& args, const Destination& on) {
    launch<backward_kernel<Config>>(on, args.walk.num_sm, 32 * Config::kWarps, Cta<typename Config::Tiles>::kBytes,
                                    with_lists<Config>(args, on));
  }
};

}  // namespace atomattn::sm80
