// A math warp's loop over one narrow atom. No warp waits for another until the atom's end.
#pragma once

#include "atomattn/sm90/forward_config.cuh"
#include "atomattn/sm90/turns.cuh"

namespace atomattn::sm90 {

template <class Config>
CUTE_DEVICE void run_narrow_atom(const ForwardArgs& args, ForwardShared<Config>& shared, Rings<Config>& rings,
                                 int warp) {
  using Element = typename Config::Element;
  using Exchange = NarrowExchange<Config::kDv, kNarrowWarps>;
  const Atom& atom = rings.atoms.slot();
  const NarrowTeams<kNarrowWarps> teams(uniform(atom.num_rows));
  const int end_key = uniform(atom.key_end), step = teams.warps_per_group * kSliceKeys;
  int tile_key = uniform(first_tile_key(args, atom));
  const bool is_spare =
      Config::kMathWarps > kNarrowWarps && warp >= kNarrowWarps;  // it only keeps its place in the rings
  int key = is_spare ? end_key : tile_key + teams.first_slice(warp) * kSliceKeys;

  auto& queries = rings.queries.wait_full();
  NarrowWarp<Element, Config::kD, Config::kDv> own(args, atom, queries, teams.first_row(warp));

  CUTE_NO_UNROLL
  for (int tiles = num_key_tiles<Config::kKeys>(args, atom); tiles > 0; --tiles, tile_key += Config::kKeys) {
    const int tile_end = min(tile_key + Config::kKeys, end_key);
    const auto& keys = rings.keys.wait_full();
    if (key >= tile_end) rings.keys.release();
    CUTE_NO_UNROLL
    for (; key < tile_end; key += step) {
      const auto products = own.multiply(keys, key - tile_key);
      if (key + step >= tile_end) rings.keys.release();
      const auto weights = own.weigh(args, atom, products, key);
      own.accumulate(weights, rings.values.wait_full(), key - tile_key);
    }
    rings.values.wait_full();
    rings.values.release();
  }

  // Once every warp has read its queries, their tile can hold the results.
  static_assert(sizeof(typename Exchange::Values) <= sizeof(queries));
  const Exchange exchange{reinterpret_cast<typename Exchange::Values&>(queries), shared.narrow_stats};
  if (!is_spare) {
    sync_at(kNarrowMeeting, 32 * kNarrowWarps);
    own.publish(exchange, warp);
    sync_at(kNarrowMeeting, 32 * kNarrowWarps);
    combine_warps<Element>(args, atom, exchange, warp);
  }
  rings.queries.release();
  if (!is_spare) merge_narrow_if_last<Element, Config::kDv, kNarrowWarps>(args, atom, warp);
  rings.atoms.release();
}

}  // namespace atomattn::sm90
