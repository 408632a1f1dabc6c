// Which keys a query sees. Causal masks, windows, chunks and ragged tails only move the ends of one interval.
#pragma once

#include "atomattn/params.h"

namespace atomattn {

struct Interval {
  int begin, end;

  ATOMATTN_HD int size() const { return end - begin; }
};

struct Band {
  int left, right;  // -1 is open
  int chunk;        // 0 is off
  bool is_mirrored, is_listed;

  ATOMATTN_HD static Band of(const BandParams& params) {
    return {params.window_size_left, params.is_causal ? 0 : params.window_size_right, params.attention_chunk,
            params.is_mirrored, params.is_listed};
  }

  // The keys that at least one of a request's tokens [first, last] sees.
  ATOMATTN_HD Interval visible(const Request& request, int first, int last) const {
    return visible(request.first_position, first, last, {0, request.num_keys});
  }

  // The keys of an atom that one token of its request sees.
  ATOMATTN_HD Interval visible(const Atom& atom, int token) const {
    const bool takes_all = is_listed && atom.key_begin < atom.key_end;
    return visible(atom.request.first_position, token, token,
                   takes_all ? Interval{0, atom.request.num_keys} : Interval{atom.key_begin, atom.key_end});
  }

 private:
  // The part of `keys` that at least one of the tokens [first, last] sees. Token 0 has the position `origin`.
  ATOMATTN_HD Interval visible(int64_t origin, int first, int last, Interval keys) const {
    if (chunk > 0) keys = clip(chunk_start(origin, first), chunk_start(origin, last) + chunk, keys);
    return clip(left < 0 ? keys.begin : origin + first - left, right < 0 ? keys.end : origin + last + right + 1, keys);
  }

  // Chunks are aligned among the keys, which are a mirrored band's tokens. No key shares a negative position's chunk.
  ATOMATTN_HD int64_t chunk_start(int64_t origin, int token) const {
    const int64_t position = origin + token, among_keys = is_mirrored ? token : position;
    return among_keys < 0 ? -chunk : position - uint32_t(among_keys) % uint32_t(chunk);
  }

  ATOMATTN_HD static Interval clip(int64_t begin, int64_t end, Interval keys) {
    const int first = int(clamp<int64_t>(begin, keys.begin, keys.end));
    return {first, int(clamp<int64_t>(end, first, keys.end))};
  }
};

}  // namespace atomattn
