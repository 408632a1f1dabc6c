// Keys that a row sees beside its interval: a node's ancestors, or in the walk over keys the queries whose spans hold
// it.
#pragma once

#include "atomattn/core/band.h"
#include "atomattn/core/fragment.cuh"

namespace atomattn {

struct ExtraKeys {
  const Interval* spans;
  TreeBits tree;
  int is_on;

  explicit ExtraKeys(const Walk& walk)
      : spans(walk.is_mirrored ? walk.token_keys : nullptr),
        tree{walk.tree_bits, walk.tree_words},
        is_on(spans || tree.bits) {}

  // Returns a bit for each of a thread's kCount columns that a row sees. Few tiles come here, but all their scores are
  // in registers, so these loops are not unrolled.
  template <class View, int kCount, bool kIsMirrored>
  CUTE_DEVICE uint32_t find(const Atom& atom, int token, int first_key) const {
    static_assert(kCount <= 32);
    // Columns count the queries in q, or the nodes of a tree. Loads are clamped, since predicates would hold registers.
    const int origin = kIsMirrored ? -atom.request.first_key : atom.request.first_position;
    const int first = first_key + View::first_column() - origin, begin = max(atom.key_begin - origin, 0);
    const int end = kIsMirrored ? atom.key_end - origin : min(atom.key_end - origin, 32 * tree.words);
    const uint32_t* ancestors = tree.row(token);
    uint32_t bits = 0;
    CUTE_NO_UNROLL
    for (int column = kCount - 1; column >= 0; --column) {
      const int index = first + View::offset_of_column(column), loaded = max(min(index, end - 1), 0);
      const bool sees = kIsMirrored ? spans[loaded].holds(token) : TreeBits::holds(ancestors[loaded >> 5], index);
      bits = 2 * bits + (sees & Interval{begin, end}.holds(index));
    }
    return bits;
  }
};

}  // namespace atomattn
