// Which keys a query sees. Causal masks, windows, chunks and ragged tails only move the ends of one interval.
#pragma once

#include "atomattn/params.h"

namespace atomattn {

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
  // As unsigned numbers, open sides are simply long, and nothing here overflows.
  ATOMATTN_HD Interval visible(int origin, int first, int last, Interval keys) const {
    uint32_t back = left, ahead = right;
    if (chunk > 0) {
      back = lesser(back, place_in_chunk(origin, first));
      ahead = lesser(ahead, chunk - 1 - place_in_chunk(origin, last));
    }
    const uint32_t before = greater(origin + first - keys.begin, 0), after = greater(keys.end - 1 - (origin + last), 0);
    const int begin = lesser(keys.begin + int(before - lesser(before, back)), keys.end);
    return {begin, greater(keys.end - int(after - lesser(after, ahead)), begin)};
  }

  // Chunks are aligned among the keys, which are a mirrored band's tokens. A negative position counts as the last of
  // its chunk, which holds no keys.
  ATOMATTN_HD uint32_t place_in_chunk(int origin, int token) const {
    const int among_keys = is_mirrored ? token : origin + token;
    return uint32_t(among_keys < 0 ? chunk - 1 : among_keys) % uint32_t(chunk);
  }
};

// Which of its request's new keys each token sees as a node of a tree.
struct TreeBits {
  const uint32_t* bits;
  int words;

  ATOMATTN_HD const uint32_t* row(int token) const { return bits + int64_t(token) * words; }
  ATOMATTN_HD static bool holds(uint32_t word, int node) { return word >> (node & 31) & 1; }
};

// The keys of an atom that one of its tokens sees, in a plan that has an interval for each token.
ATOMATTN_HD Interval own_keys(const Walk& walk, const Atom& atom, int token) {
  const Interval own = walk.token_keys[atom.request.first_token + token];
  return Interval{atom.key_begin, atom.key_end}.clip(own.begin, own.end);
}

// The same for any atom.
ATOMATTN_HD Interval visible_keys(const Walk& walk, const Atom& atom, int token) {
  Interval keys = Band::of(walk).visible(atom, token);
  if (__builtin_expect(atom.is_shared() | (walk.token_keys && !walk.is_mirrored), false))
    keys = atom.is_shared() ? Interval{atom.key_begin, atom.key_end} : own_keys(walk, atom, token);
  return keys;
}

}  // namespace atomattn
