// Which keys a query sees. Causal masks, windows and ragged tails only move the ends of one interval.
#pragma once

#include "atomattn/atom.h"

namespace atomattn {

struct Interval {
  int begin, end;

  ATOMATTN_HD int size() const { return end - begin; }
};

struct Band {
  int left, right;  // -1 is open

  template <class Params>
  ATOMATTN_HD static Band of(const Params& params) {
    return {params.window_size_left, params.is_causal ? 0 : params.window_size_right};
  }

  // The part of `keys` that at least one of the positions [first, last] sees.
  ATOMATTN_HD Interval visible(int64_t first, int64_t last, Interval keys) const {
    const int begin = left < 0 ? keys.begin : int(clamp<int64_t>(first - left, keys.begin, keys.end));
    const int end = right < 0 ? keys.end : int(clamp<int64_t>(last + right + 1, begin, keys.end));
    return {begin, end};
  }

  // The keys that at least one of a request's tokens [first, last] sees.
  ATOMATTN_HD Interval visible(const Request& request, int first, int last) const {
    const int64_t origin = request.first_position;
    return visible(origin + first, origin + last, {0, request.num_keys});
  }

  // The keys of an atom that one token of its request sees.
  ATOMATTN_HD Interval visible(const Atom& atom, int token) const {
    const int64_t position = int64_t(atom.request.first_position) + token;
    return visible(position, position, {atom.key_begin, atom.key_end});
  }
};

}  // namespace atomattn
