// Dropout. Whether a weight stays follows from the seed, its query row and its key, so every pass finds the same.
#pragma once

#include "atomattn/core/fragment.cuh"
#include "atomattn/params.h"

namespace atomattn {

// A bit for each element of a fragment.
using Kept = uint64_t;

struct Dropout {
  int is_on;
  const uint2* seed;
  uint32_t last_dropped;  // of the draws, in the upper half of a word
  float scale;

  explicit Dropout(const Variants& variants)
      : is_on(threshold(variants) > 0),
        seed(static_cast<const uint2*>(variants.dropout_seed_ptr)),
        last_dropped((threshold(variants) << 16) - 1),
        scale(variants.p_dropout < 1 ? float(1 / (1 - variants.p_dropout)) : 0.f) {}

  // For kCount elements whose rows are queries. `rows` index the LSE, and `first_key` is a multiple of 16.
  template <class View, int kCount>
  CUTE_DEVICE Kept by_query(const uint32_t (&rows)[2], int first_key) const {
    const int own_key = first_key + View::first_column();
    return collect<View, kCount>([&](uint2 seed, int first, int element) {
      const int offset = View::offset_of_element(element);
      const uint2 draws = draw(seed, rows[View::row_of_element(element)], own_key + first);
      return keeps(offset & 8 ? draws.y : draws.x, View::kRun == 2 ? offset & 1 : own_key & 1);
    });
  }

  // For kCount elements of a RowsAsM fragment whose rows are the keys `own_key` and `own_key + 8`.
  template <int kCount>
  CUTE_DEVICE Kept by_key(int own_key, uint32_t first_row) const {
    const uint32_t own_row = first_row + RowsAsM::first_column();
    return collect<RowsAsM, kCount>([&](uint2 seed, int first, int element) {
      const uint2 draws = draw(seed, own_row + first + RowsAsM::offset_of_element(element), own_key);
      return keeps(RowsAsM::row_of_element(element) ? draws.y : draws.x, own_key & 1);
    });
  }

  template <class Fragment>
  static CUTE_DEVICE void drop(Fragment& fragment, Kept kept) {
    static_assert(decltype(size(fragment))::value <= 8 * sizeof(Kept));
    CUTE_UNROLL
    for (int i = 0; i < size(fragment); ++i) {
      if (!(kept >> i & 1)) fragment(i) = {};
    }
  }

  // The same for weights that are rounded already, two to a register.
  template <class Fragment>
  static CUTE_DEVICE void drop_rounded(Fragment& fragment, Kept kept) {
    auto pairs = cute::recast<uint32_t>(fragment);
    CUTE_UNROLL
    for (int i = 0; i < 2 * size(pairs); ++i) {
      if (!(kept >> i & 1)) pairs(i / 2) &= i % 2 ? 0xffff : 0xffff0000;
    }
  }

 private:
  static uint32_t threshold(const Variants& variants) { return uint32_t(variants.p_dropout * 65536 + 0.5); }

  // Calls `is_kept(seed, first column, element)` for the elements of each 16 columns. A loop keeps the kernel small.
  template <class View, int kCount, class IsKept>
  CUTE_DEVICE Kept collect(IsKept is_kept) const {
    constexpr int kAtOnce = 4 * View::kRun;
    const uint2 key = *seed;
    Kept kept = 0;
    CUTE_NO_UNROLL
    for (int first = (kCount / kAtOnce - 1) * 16; first >= 0; first -= 16) {
      uint32_t bits = 0;
      CUTE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) bits |= is_kept(key, first, i) ? 1u << i : 0;
      kept = kept << kAtOnce | bits;
    }
    return kept;
  }

  // Philox-2x32. Its four 16-bit draws serve the keys j, j + 1, j + 8 and j + 9, which one thread holds.
  static CUTE_DEVICE uint2 draw(uint2 seed, uint32_t row, uint32_t key) {
    uint2 state{row ^ seed.x, (key / 16 * 4 + key % 8 / 2) ^ seed.y};
    CUTE_UNROLL
    for (uint32_t round = 1; round <= 7; ++round) {
      state = {__umulhi(state.x, 0xD256D193) ^ state.y ^ round * 0x9E3779B9, state.x * 0xD256D193};
    }
    return state;
  }

  CUTE_DEVICE bool keeps(uint32_t draws, bool is_odd) const { return (is_odd ? draws : draws << 16) > last_dropped; }
};

}  // namespace atomattn
