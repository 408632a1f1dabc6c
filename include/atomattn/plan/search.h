#pragma once

#include "atomattn/portable.h"

namespace atomattn::plan {

// The last index in [0, count) where `holds` is true. It must be true at 0, and stay false once it turns false.
template <class Predicate>
ATOMATTN_HD int last_where(int count, Predicate holds) {
  int low = 0, high = count;
  while (high - low > 1) {
    const int middle = low + (high - low) / 2;
    const bool found = holds(middle);
    low = found ? middle : low;
    high = found ? high : middle;
  }
  return low;
}

}  // namespace atomattn::plan
