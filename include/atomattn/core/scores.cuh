// From raw products q.k to the scores that softmax takes.
#pragma once

#include "atomattn/core/band.h"
#include "atomattn/core/features.cuh"

namespace atomattn {

// Sets to -inf the columns that are neither in `keep` nor in `extra`. A bit for each column lets one instruction set
// several predicates.
template <class View, class Row>
CUTE_DEVICE void mask_row(Row&& row, Interval keep, uint32_t extra) {
  const auto own_columns_below = [](int column) {
    const int shifted = column - View::first_column();
    return (shifted >> 3) * View::kRun + min(shifted & 7, View::kRun);
  };
  const auto low_bits = [](int count) { return __funnelshift_lc(~0u, 0u, max(count, 0)); };
  const int begin = own_columns_below(keep.begin), end = own_columns_below(keep.end);
  CUTE_UNROLL
  for (int first = 0; first < size(row); first += 32) {
    const uint32_t kept = (low_bits(end - first) & ~low_bits(begin - first)) | extra;
    CUTE_UNROLL
    for (int column = first; column < lesser<int>(first + 32, size(row)); ++column) {
      if (!(kept & 1u << (column - first))) row(column) = -INFINITY;
    }
  }
}

struct DoNothing {
  CUTE_DEVICE void operator()(int) const {}
};

// The scores of a thread's two rows.
template <class View, bool kIsMirrored = false>
struct Scores {
  // Of biases, in the registers that are left. Before Hopper, a warp holds two blocks of rows.
#if __CUDA_ARCH__ >= 900
  static constexpr int kMostLoads = kIsMirrored ? 8 : 16;
#else
  static constexpr int kMostLoads = kIsMirrored ? 4 : 2;
#endif

  Interval keys[2];

  CUTE_DEVICE bool cuts(int first_key, int count) const {
    return first_key < max(keys[0].begin, keys[1].begin) || first_key + count > min(keys[0].end, keys[1].end);
  }

  // Whether `apply` has work for this thread in a tile of `count` keys.
  template <Features kFeatures = Features::all>
  CUTE_DEVICE bool changes(const ScoreRule& rule, int first_key, int count) const {
    return cuts(first_key, count) || goes_beyond_band<kFeatures>(rule);
  }

  // Most tiles are plain and wholly visible, and cost only the test. `identify(r)` gives a row's identity, and
  // `after_cap(first_key)` runs if the rule is varied. Returns the tile's first key, once it has been looked up.
  template <Features kFeatures, class Fragment, class Identify, class AfterCap = DoNothing>
  CUTE_DEVICE int apply(const ScoreRule& rule, const Atom& atom, Fragment& products, ListedKey tile, Identify identify,
                        AfterCap after_cap = {}) const {
    auto scores = View::view(products);
    constexpr int kColumns = decltype(size<1>(scores))::value, kKeys = kColumns / View::kRun * 8;
    int first_key = tile.key;
    const bool has_work =
        kFeatures == Features::boolean_mask || __any_sync(kAllLanes, changes<kFeatures>(rule, first_key, kKeys));
    if (__builtin_expect(!has_work, true)) return first_key;

    if (__builtin_expect(goes_beyond_band<kFeatures>(rule), false)) {
      if (!tile.has_entry) tile = look_up<kFeatures>(reread(rule), reread(atom).request, first_key);
      first_key = tile.place();
      if constexpr (kFeatures == Features::all) {
        if (rule.is_varied) {
          reread(rule).scale_and_cap(products, reread(atom));
          after_cap(first_key);
          reread(rule).add_biases<View, kIsMirrored, kMostLoads>(products, reread(atom), first_key,
                                                                 tile.entry & kBiased, identify);
        }
      }
      if (__builtin_expect(tile.entry & kHidden, false)) {
        CUTE_UNROLL
        for (int r = 0; r < 2; ++r) {
          if (!tile.has_bits) reread(rule).load_bits<kKeys>(tile.bits[r], identify(r), first_key);
          hide_by_bits<View>(scores(r, _), first_key, tile.bits[r]);
        }
      }
      if (!__any_sync(kAllLanes, cuts(first_key, kKeys))) return first_key;
    }
    uint32_t extra[2] = {};
    if (kFeatures == Features::all && __builtin_expect(rule.extra_keys.is_on, false)) {
      CUTE_UNROLL
      for (int r = 0; r < 2; ++r)
        extra[r] =
            reread(rule).extra_keys.find<View, kColumns, kIsMirrored>(reread(atom), identify(r).token, first_key);
    }
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r)
      mask_row<View>(scores(r, _), {keys[r].begin - first_key, keys[r].end - first_key}, extra[r]);
    return first_key;
  }
};

}  // namespace atomattn
