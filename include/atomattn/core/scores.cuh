// From raw products q.k to the scores that softmax takes.
#pragma once

#include "atomattn/core/band.h"
#include "atomattn/core/variants.cuh"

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
  Interval keys[2];

  // Most tiles are plain and wholly visible, and cost only the test. `identify(r)` gives a row's identity, and
  // `after_cap(first_key)` runs if the rule is varied. Returns the tile's first key, once it has been looked up.
  template <class Fragment, class Identify, class AfterCap = DoNothing>
  CUTE_DEVICE int apply(const ScoreRule& rule, const Atom& atom, Fragment& products, ListedKey tile, Identify identify,
                        AfterCap after_cap = {}) const {
    auto scores = View::view(products);
    int first_key = tile.key;
    const auto is_cut = [&] {
      const int end_key = first_key + size<1>(scores) / View::kRun * 8;
      return first_key < max(keys[0].begin, keys[1].begin) || end_key > min(keys[0].end, keys[1].end);
    };
    if (__builtin_expect(!__any_sync(kAllLanes, is_cut() || !rule.is_plain), true)) return first_key;

    if (__builtin_expect(!rule.is_plain, false)) {
      const int entry = tile.has_entry ? tile.entry : reread(rule).lists.look_up(reread(atom).request, first_key).entry;
      first_key += entry & ~kEntryFlags;
      if (rule.is_varied) {
        reread(rule).scale_and_cap(products, reread(atom));
        after_cap(first_key);
        reread(rule).add_biases<View>(products, reread(atom), first_key, entry & kBiased, identify);
      }
      if (__builtin_expect(entry & kHidden, false)) {
        CUTE_UNROLL
        for (int r = 0; r < 2; ++r) reread(rule).hide_masked<View>(scores(r, _), identify(r), first_key);
      }
      if (!__any_sync(kAllLanes, is_cut())) return first_key;
    }
    uint32_t extra[2] = {};
    if (__builtin_expect(rule.extra_keys.is_on, false)) {
      CUTE_UNROLL
      for (int r = 0; r < 2; ++r) {
        extra[r] = reread(rule).extra_keys.find<View, decltype(size<1>(scores))::value, kIsMirrored>(
            reread(atom), identify(r).token, first_key);
      }
    }
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r)
      mask_row<View>(scores(r, _), {keys[r].begin - first_key, keys[r].end - first_key}, extra[r]);
    return first_key;
  }
};

}  // namespace atomattn
