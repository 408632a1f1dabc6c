// From raw products q.k to the scores that softmax takes.
#pragma once

#include "atomattn/core/band.h"
#include "atomattn/core/fragment.cuh"

namespace atomattn {

// Sets the columns outside `keep` to -inf. A bit for each column lets one instruction set several predicates.
template <class View, class Row>
CUTE_DEVICE void mask_row(Row&& row, Interval keep) {
  const auto own_columns_below = [](int column) {
    const int shifted = column - View::first_column();
    return (shifted >> 3) * View::kRun + min(shifted & 7, View::kRun);
  };
  const auto low_bits = [](int count) { return __funnelshift_lc(~0u, 0u, max(count, 0)); };
  const int begin = own_columns_below(keep.begin), end = own_columns_below(keep.end);
  CUTE_UNROLL
  for (int first = 0; first < size(row); first += 32) {
    const uint32_t kept = low_bits(end - first) & ~low_bits(begin - first);
    CUTE_UNROLL
    for (int column = first; column < lesser<int>(first + 32, size(row)); ++column) {
      if (!(kept & 1u << (column - first))) row(column) = -INFINITY;
    }
  }
}

// How products become base-2 scores. Softmax folds a positive scale into its exponent for free, so a plain rule leaves
// nothing to do beforehand.
struct ScoreRule {
  bool is_plain;
  float early_scale, softmax_scale;

  explicit ScoreRule(float scale_log2)
      : is_plain(scale_log2 > 0), early_scale(scale_log2), softmax_scale(is_plain ? scale_log2 : 1.f) {}

  CUTE_DEVICE float early(float product) const { return product * early_scale; }
};

// The scores of a thread's two rows.
template <class View>
struct Scores {
  Interval keys[2];

  // Most tiles are plain and wholly visible, and cost only the test.
  template <class Fragment>
  CUTE_DEVICE void apply(const ScoreRule& rule, Fragment& products, int first_key) const {
    auto scores = View::view(products);
    const int end_key = first_key + size<1>(scores) / View::kRun * 8;
    const bool is_cut = first_key < max(keys[0].begin, keys[1].begin) || end_key > min(keys[0].end, keys[1].end);
    if (__builtin_expect(!__any_sync(kAllLanes, is_cut || !rule.is_plain), true)) return;

    if (__builtin_expect(!rule.is_plain, false)) {
      CUTE_UNROLL
      for (int i = 0; i < size(products); ++i) products(i) = rule.early(products(i));
    }
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) mask_row<View>(scores(r, _), {keys[r].begin - first_key, keys[r].end - first_key});
  }
};

}  // namespace atomattn
