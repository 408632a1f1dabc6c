// A narrow atom. Each warp loads its own slices into a ring of its own, so none waits for another until the end.
#pragma once

#include "atomattn/core/keys.cuh"
#include "atomattn/core/narrow_end.cuh"
#include "atomattn/sm80/cta.cuh"

namespace atomattn::sm80 {

template <class Element, int kD, int kDv>
struct NarrowTiles {
  struct Slice {
    SharedTile<Element, kSliceKeys, kD> keys;
    SharedTile<Element, kSliceKeys, kDv> values;
  };
  static constexpr int kStages = (16 << 10) / sizeof(Slice);

  SharedTile<Element, kNarrowRows, kD> queries;
  Slice slices[kWarps][kStages];

  // Once the keys are done, the results take their place.
  CUTE_DEVICE NarrowExchange<kDv, kWarps> exchange() {
    using Exchange = NarrowExchange<kDv, kWarps>;
    static_assert(sizeof(typename Exchange::Values) <= sizeof(slices));
    return {reinterpret_cast<typename Exchange::Values&>(slices), reinterpret_cast<typename Exchange::Stats&>(queries)};
  }
};

template <Features kFeatures, bool kIsRaw, class Element, int kD, int kDv>
CUTE_DEVICE void attend_slices(const ForwardArgs& args, const Atom& atom, NarrowTiles<Element, kD, kDv>& tiles,
                               int warp, int32_t& unused) {
  constexpr int kStages = NarrowTiles<Element, kD, kDv>::kStages;
  const NarrowTeams<kWarps> teams(uniform(atom.num_rows));
  const int end_key = uniform(atom.key_end), step = teams.warps_per_group * kSliceKeys;
  const auto load = [&](auto& tile, const Cache<Element>& cache, int first_key) {
    if (first_key < end_key)
      gather_rows<kSliceKeys>(tile, 0, cache.row_of(args, atom, first_key + lane_id() % kSliceKeys),
                              {cache.columns.count, kIsRaw});
    cute::cp_async_fence();
  };
  const auto wait_for_oldest = [] {
    cute::cp_async_wait<2 * kStages - 1>();
    __syncwarp();
  };

  int key = uniform(first_tile_key(args, atom)) + teams.first_slice(warp) * kSliceKeys;
  load_scattered<kWarps>(tiles.queries, warp, args.d, [&](int row) { return query_row<Element>(args, atom, row); });
  cute::cp_async_fence();
  CUTE_NO_UNROLL
  for (int stage = 0; stage < kStages; ++stage) {
    load(tiles.slices[warp][stage].keys, Cache<Element>::keys(args), key + stage * step);
    load(tiles.slices[warp][stage].values, Cache<Element>::values(args), key + stage * step);
  }
  wait_for_tiles<2 * kStages>();
  NarrowWarp<Element, kD, kDv, kIsRaw> own(args, atom, tiles.queries, teams.first_row(warp));
  PagePrefetcher prefetcher;

  CUTE_NO_UNROLL
  for (unsigned count = 0; key < end_key; key += step, ++count) {
    auto& slice = tiles.slices[warp][count % kStages];
    const int next_key = key + kStages * step;
    wait_for_oldest();
    const auto products = own.multiply(args, slice.keys, 0);
    __syncwarp();
    load(slice.keys, Cache<Element>::keys(args), next_key);
    const auto weights = own.template weigh<kFeatures>(args, atom, products, key);
    wait_for_oldest();
    own.accumulate(args, weights, own.read_values(slice.values, 0));
    __syncwarp();
    if (warp == 0) prefetcher.advance(args, atom, next_key, step, unused);
    load(slice.values, Cache<Element>::values(args), next_key);
  }

  wait_for_tiles<0>();
  own.publish(tiles.exchange(), warp);
  __syncthreads();
}

template <Features kFeatures, class Element, int kD, int kDv>
CUTE_DEVICE void run_narrow_atom(const ForwardArgs& args, const Atom& atom, NarrowTiles<Element, kD, kDv>& tiles,
                                 int warp, AtomFinder& finder) {
  const NarrowEnd<Element, kDv, kWarps> end(args, atom, NarrowTeams<kWarps>(uniform(atom.num_rows)), warp);
  constexpr bool kMayBeRaw = kFeatures == Features::all;
  (kMayBeRaw && args.is_raw) ? attend_slices<kFeatures, kMayBeRaw>(args, atom, tiles, warp, finder.unused)
                             : attend_slices<kFeatures, false>(args, atom, tiles, warp, finder.unused);
  end.combine_warps(tiles.exchange());
  end.meet_other_parts([&] { return finder.is_last(args); });
}

}  // namespace atomattn::sm80
