// A math warp's loop over one narrow atom. No warp waits for another until the atom's end.
#pragma once

#include "atomattn/sm90/forward_config.cuh"
#include "atomattn/sm90/turns.cuh"

namespace atomattn::sm90 {

// A spare warp only keeps its place in the rings.
template <class Config, bool kIsRaw, class Exchange>
CUTE_DEVICE void attend_slices(const ForwardArgs& args, Rings<Config>& rings, const Exchange& exchange, int warp,
                               bool is_spare) {
  const Atom& atom = rings.atoms.slot();
  const NarrowTeams<kNarrowWarps> teams(uniform(atom.num_rows));
  const int end_key = uniform(atom.key_end), step = teams.warps_per_group * kSliceKeys;
  int tile_key = uniform(first_tile_key(args, atom));
  int key = is_spare ? end_key : tile_key + teams.first_slice(warp) * kSliceKeys;

  NarrowWarp<typename Config::Element, Config::kD, Config::kDv, kIsRaw> own(args, atom, rings.queries.wait_full(),
                                                                            teams.first_row(warp));

  const int doubling = kIsRaw && Config::kDoublesRawTiles, width = Config::kKeys << doubling;
  CUTE_NO_UNROLL
  for (int tiles = num_key_tiles<Config::kKeys>(args, atom, doubling); tiles > 0; --tiles, tile_key += width) {
    const int tile_end = min(tile_key + width, end_key);
    const auto& keys = rings.keys.wait_full();
    if (key >= tile_end) rings.keys.release();
    CUTE_NO_UNROLL
    for (; key < tile_end; key += step) {
      const auto products = own.multiply(args, keys, key - tile_key);
      if (key + step >= tile_end) rings.keys.release();
      const auto weights = own.template weigh<Config::kFeatures>(args, atom, products, key);
      own.accumulate(args, weights, rings.values.wait_full(), key - tile_key);
    }
    rings.values.wait_full();
    rings.values.release();
  }

  if (is_spare) return;
  sync_at(kNarrowMeeting, 32 * kNarrowWarps);
  own.publish(exchange, warp);
  sync_at(kNarrowMeeting, 32 * kNarrowWarps);
}

template <class Config>
CUTE_DEVICE void run_narrow_atom(const ForwardArgs& args, ForwardShared<Config>& shared, Rings<Config>& rings,
                                 int warp) {
  using Element = typename Config::Element;
  using Exchange = NarrowExchange<Config::kDv, kNarrowWarps>;
  const Atom& atom = rings.atoms.slot();
  const bool is_spare = Config::kMathWarps > kNarrowWarps && warp >= kNarrowWarps;

  // Once every warp has read its queries, their tile can hold the results.
  static_assert(sizeof(typename Exchange::Values) <= sizeof(rings.queries.slot()));
  const Exchange exchange{reinterpret_cast<typename Exchange::Values&>(rings.queries.slot()), shared.narrow_stats};
  const NarrowEnd<Element, Config::kDv, kNarrowWarps> end(args, atom, warp);
  Config::is_raw(args)
      ? attend_slices<Config, Config::kFeatures == Features::all>(args, rings, exchange, warp, is_spare)
      : attend_slices<Config, false>(args, rings, exchange, warp, is_spare);
  if (!is_spare) end.combine_warps(exchange);
  rings.queries.release();
  if (!is_spare) end.merge_if_last();
  rings.atoms.release();
}

}  // namespace atomattn::sm90
