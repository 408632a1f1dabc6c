// A request cut into tiles of rows, and a row tile's keys cut into parts.
#pragma once

#include "atomattn/core/band.h"

namespace atomattn::plan {

// Where the keys lie that a request's tokens see beyond the band: from `begin` to `end` keys after a token's position,
// and never before `first_key`.
struct Reach {
  int32_t begin = 0, end = 0, first_key = kMaxLength;
};

// One of `parts` ranges of `keys`, which fill `tiles` tiles from `origin` on.
ATOMATTN_HD Interval part_of(Interval keys, int origin, int tile_keys, int tiles, int part, int parts) {
  const int whole = tiles / parts, rest = tiles % parts;
  const auto start_of = [&](int p) {
    return clamp(origin + (whole * p + rest * p / parts) * tile_keys, keys.begin, keys.end);
  };
  return {start_of(part), start_of(part + 1)};
}

struct RowTiles {
  const Request& request;
  Reach reach;
  Band band;
  int group, tile_rows, tile_keys;
  int key_alignment;  // of a row tile's first key tile

  template <class Params>
  ATOMATTN_HD RowTiles(const Params& params, const Request& request, Reach reach = {})
      : request(request),
        reach(reach),
        band(Band::of(params)),
        group(params.h_h_k_ratio),
        tile_rows(params.tile_rows),
        tile_keys(params.tile_keys),
        key_alignment(params.key_alignment) {}

  ATOMATTN_HD int num_rows() const { return request.num_tokens * group; }
  ATOMATTN_HD int count() const { return divide_up(num_rows(), tile_rows); }
  ATOMATTN_HD int rows(int tile) const { return lesser(tile_rows, num_rows() - tile * tile_rows); }

  // From the tile that sees most keys on. That is the last under a causal band, and the first under its mirror image.
  ATOMATTN_HD int by_length(int rank) const { return band.right < 0 ? rank : count() - 1 - rank; }

  ATOMATTN_HD Interval keys(int tile) const {
    const int first = tile * tile_rows, last = first + rows(tile) - 1;
    return keys_of_tokens(first / group, last / group);
  }

  ATOMATTN_HD Interval keys_of_tokens(int first, int last) const {
    const Interval in_band = band.visible(request, first, last);
    if (reach.first_key == kMaxLength) return in_band;
    const int64_t origin = request.first_position;
    return in_band.hull(
        Interval{reach.first_key, request.num_keys}.clip(origin + first + reach.begin, origin + last + reach.end));
  }

  ATOMATTN_HD int key_tiles(Interval keys) const {
    return greater(1, divide_up(keys.size() + keys.begin % key_alignment, tile_keys));
  }

  // The caller places its partial results, if it has several parts.
  ATOMATTN_HD Atom atom(int tile, int kv_head, int part, int num_parts) const {
    return atom(tile, keys(tile), kv_head, part, num_parts);
  }

  ATOMATTN_HD Atom atom(int tile, Interval all, int kv_head, int part, int num_parts) const {
    const int origin = all.begin - all.begin % key_alignment;
    const Interval own = num_parts > 1 ? part_of(all, origin, tile_keys, key_tiles(all), part, num_parts) : all;
    return {request,   tile * tile_rows, uint8_t(rows(tile)), /*narrow=*/false,   int16_t(kv_head),
            own.begin, own.end,          int16_t(part),       int16_t(num_parts), /*first_partial=*/0};
  }
};

}  // namespace atomattn::plan
