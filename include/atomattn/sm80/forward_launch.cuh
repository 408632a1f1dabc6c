// The forward kernel for Ampere and Ada, and its launch.
#pragma once

#include "atomattn/core/prepare_forward.cuh"
#include "atomattn/sm80/forward_narrow.cuh"
#include "atomattn/sm80/forward_wide.cuh"
#include "atomattn/tiles.h"

namespace atomattn::sm80 {

template <class Element, int kD, int kDv>
union ForwardTiles {
  static constexpr Tile kTile = forward_tile(80, kD, kDv, 128);

  WideTiles<Element, kD, kDv, kTile.rows, kTile.keys> wide;
  NarrowTiles<Element, kD, kDv> narrow;
};

template <class Element, int kD, int kDv>
__global__ void __launch_bounds__(kThreads, 2) forward_kernel(const __grid_constant__ ForwardArgs args) {
  const int warp = warp_id();
  Cta<ForwardTiles<Element, kD, kDv>>::for_each_atom(
      args, warp, [&](auto& tiles, const Atom& atom, int32_t& unused) ATOMATTN_INLINE {
        if (warp == 0) prefetch_pages(args, atom, atom.key_begin, unused);
        uniform(atom.is_narrow()) ? run_narrow_atom(args, atom, tiles.narrow, warp, unused)
                                  : run_wide_atom(args, atom, tiles.wide, warp, unused);
      });
  if (warp == 0) clear_uncovered_output<Element>(args);
}

template <class Element, int kD, int kDv>
struct forward_launcher {
  static bool serves(const ForwardParams& p) { return has_heads<Element, kD, kDv>(p); }

  static void run(const ForwardParams& p, int device, uintptr_t stream) {
    const Destination on(device, stream);
    launch<forward_kernel<Element, kD, kDv>>(on, p.num_sm, kThreads, Cta<ForwardTiles<Element, kD, kDv>>::kBytes,
                                             prepare_forward(p, on));
  }
};

}  // namespace atomattn::sm80
