// A math warp's work on one narrow atom. No warp waits for another until the atom's end.
//
// Starting and ending an atom takes as long as reading a few tiles, and far longer if its rows must meet other parts.
// So a CTA's short atoms run solo, on its two warpgroups in turn: one reads tiles while the other ends its atom.
#pragma once

#include "atomattn/core/keys.cuh"
#include "atomattn/sm90/forward_config.cuh"
#include "atomattn/sm90/turns.cuh"

namespace atomattn::sm90 {

// Four warps hold each tile for longer than eight, which slows a long atom by more than its end does.
inline constexpr int kMostSoloTiles = 8;

template <class Config>
class NarrowAtom {
  using Element = typename Config::Element;
  using Exchange = NarrowExchange<Config::kDv, kNarrowWarps>;

 public:
  // Warps are numbered so that the even ones make the first warpgroup.
  CUTE_DEVICE NarrowAtom(const ForwardArgs& args, ForwardShared<Config>& shared, Rings<Config>& rings, Relay& relay,
                         int warp, bool is_first)
      : args_(args),
        shared_(shared),
        rings_(rings),
        relay_(relay),
        atom_(rings.atoms.slot()),
        warp_(warp % 4 * 2 + warp / 4 % 2),
        is_spare_(Config::kMathWarps > kNarrowWarps && warp >= kNarrowWarps),
        num_tiles_(num_key_tiles<Config::kKeys>(args, atom_, Config::kDoublesRawTiles && Config::is_raw(args))),
        teams_(uniform(atom_.num_rows), runs_solo(is_first)) {}

  CUTE_DEVICE void run() {
    if (teams_.is_solo && rings_.atoms.parity() != relay_.group) return skip();

    // Once every warp has read its queries, their tile can hold the results.
    static_assert(sizeof(typename Exchange::Values) <= sizeof(rings_.queries.slot()));
    const Exchange exchange{reinterpret_cast<typename Exchange::Values&>(rings_.queries.slot()),
                            shared_.narrow_stats[rings_.queries.stage()]};
    const NarrowEnd<Element, Config::kDv, kNarrowWarps> end(args_, atom_, teams_, warp_);
    Config::is_raw(args_) ? attend<Config::kFeatures == Features::all>(exchange) : attend<false>(exchange);
    if (!is_spare_) end.combine_warps(exchange);
    release(rings_.queries);
    if (!is_spare_) end.meet_other_parts([&] { return is_last(rings_.atoms); });
    rings_.atoms.release();
  }

 private:
  // Four warps are too few to widen an FP8 cache, and the next atom needs a tile of its own for its queries.
  CUTE_DEVICE bool runs_solo(bool is_first) const {
    if constexpr (Config::kMathGroups != 2 || Config::kQueryStages == 1) return false;
    const bool is_only = is_first && (args_.atoms ? atom_.next == kNoAtom : args_.num_atoms <= gridDim.x);
    return uniform(atom_.num_rows <= 8 && !is_only && num_tiles_ <= kMostSoloTiles && !Config::is_raw(args_));
  }

  CUTE_DEVICE void skip() {
    rings_.queries.advance(), rings_.keys.skip(num_tiles_), rings_.values.skip(num_tiles_);
    relay_.has_skipped = true;
    rings_.atoms.release();
  }

  // A spare warp only keeps its place in the rings.
  template <bool kIsRaw>
  CUTE_DEVICE void attend(const Exchange& exchange) {
    const int end_key = uniform(atom_.key_end), step = teams_.warps_per_group * kSliceKeys;
    const int width = Config::kKeys << (kIsRaw && Config::kDoublesRawTiles);
    const Interval data = keys_with_data(args_, atom_);
    int tile_key = uniform(first_tile_key(args_, atom_));
    int key = is_spare_ ? end_key : tile_key + teams_.first_slice(warp_) * kSliceKeys;

    NarrowWarp<Element, Config::kD, Config::kDv, kIsRaw> own(args_, atom_, rings_.queries.wait_full(),
                                                             teams_.first_row(warp_));
    relay_.catch_up();
    CUTE_NO_UNROLL
    for (int tiles = num_tiles_; tiles > 0; --tiles, tile_key += width) {
      const int tile_end = min(tile_key + width, end_key);
      const auto& keys = rings_.keys.wait_full();
      if (key >= tile_end) release(rings_.keys), rings_.values.wait_full(), release(rings_.values);
      CUTE_NO_UNROLL
      for (; key < tile_end; key += step) {
        // Each tile is released as soon as the warp has read it, which keeps more loads in flight.
        const bool is_last = key + step >= tile_end;
        const auto products = own.multiply(args_, keys, key - tile_key);
        if (is_last) release(rings_.keys);
        const auto values =
            own.read_values(rings_.values.wait_full(), key - tile_key, {data.begin - key, data.end - key});
        if (is_last) release(rings_.values);
        own.accumulate(args_, own.template weigh<Config::kFeatures>(args_, atom_, products, key), values);
      }
    }

    if (teams_.is_solo) relay_.hand_over();
    if (is_spare_) return;
    meet();
    own.publish(exchange, warp_);
    meet();
  }

  template <class Ring>
  CUTE_DEVICE void release(Ring& ring) const {
    ring.release_for(1 + teams_.is_solo);
  }

  CUTE_DEVICE void meet() const {
    sync_at(teams_.is_solo ? kFirstSoloMeeting + relay_.group : kNarrowMeeting, 32 * teams_.size());
  }

  const ForwardArgs& args_;
  ForwardShared<Config>& shared_;
  Rings<Config>& rings_;
  Relay& relay_;
  const Atom& atom_;
  const int warp_;
  const bool is_spare_;
  const int num_tiles_;
  const NarrowTeams<kNarrowWarps> teams_;
};

}  // namespace atomattn::sm90
