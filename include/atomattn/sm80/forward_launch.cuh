// The forward kernel for Ampere and Ada, and its launch.
#pragma once

#include "atomattn/core/features.cuh"
#include "atomattn/sm80/forward_narrow.cuh"
#include "atomattn/sm80/forward_wide.cuh"
#include "atomattn/tiles.h"

namespace atomattn::sm80 {

template <class Element_, int kD_, int kDv_, Features kFeatures_>
struct ForwardConfig {
  using Element = Element_;
  static constexpr int kD = kD_, kDv = kDv_;
  static constexpr Features kFeatures = kFeatures_;
  static constexpr int kRows = forward_tile(80, kD, kDv, 128).rows, kKeys = forward_tile(80, kD, kDv, 128).keys;
  static constexpr int kStages = kD == 64 ? 2 : 1;

  // Small heads go with short sequences, where branches and ragged tails are much of the work. So their plain kernel
  // leaves out pages, and takes a tail of up to kShortTile keys in a shorter step.
  static constexpr bool kTakesPages = kD > 64 || kFeatures != Features::none;
  static constexpr int kShortTile = kTakesPages ? 0 : kKeys / 2;
};

template <class Config>
union ForwardTiles {
  WideTiles<Config> wide;
  NarrowTiles<typename Config::Element, Config::kD, Config::kDv> narrow;
};

template <class Config>
__global__ void __launch_bounds__(32 * kWarps, 2) forward_kernel(const __grid_constant__ ForwardArgs args) {
  const int warp = warp_id();
  Cta<ForwardTiles<Config>>::for_each_atom(
      args, warp, [&](auto& tiles, const Atom& atom, AtomFinder& finder) ATOMATTN_INLINE {
        if (Config::kTakesPages && warp == 0) prefetch_pages(args, atom, atom.key_begin, finder.unused);
        uniform(atom.is_narrow()) ? run_narrow_atom<Config::kFeatures>(args, atom, tiles.narrow, warp, finder)
                                  : WideWarp<Config>(args, atom, tiles.wide, warp, finder).run();
      });
  if (warp == 0) clear_uncovered_output<typename Config::Element>(args);
}

template <class Element, int kD, int kDv>
struct forward_launcher {
  static bool serves(const ForwardParams& p) { return has_heads<Element, kD, kDv>(p); }

  static void run(const ForwardParams& p, int device, uintptr_t stream) {
    // Large heads hide the features' cost behind their products.
    using Plain = ForwardConfig<Element, kD, kDv, kD <= 128 ? Features::none : Features::all>;
    const Destination on(device, stream);
    const ForwardArgs args = prepare_forward(p, on);
    features_of(args.rule, args, args.is_raw) == Features::none && (Plain::kTakesPages || !p.is_paged)
        ? launch_config<Plain>(args, on)
        : launch_config<ForwardConfig<Element, kD, kDv, Features::all>>(args, on);
  }

 private:
  template <class Config>
  static void launch_config(const ForwardArgs& args, const Destination& on) {
    constexpr int kBytes = Cta<ForwardTiles<Config>>::kBytes;
    static_assert(kBytes <= most_shared_bytes(86));
    launch<forward_kernel<Config>>(on, args.num_sm, 32 * kWarps, kBytes, args);
  }
};

}  // namespace atomattn::sm80
