// A request cut into tiles of rows, and a row tile's keys cut into parts.
#pragma once

#include "atomattn/core/band.h"

namespace atomattn::plan {

struct RowTiles {
  const Request& request;
  Band band;
  int group, tile_rows, tile_keys;
  int key_alignment;  // of a row tile's first key tile

  template <class Params>
  ATOMATTN_HD RowTiles(const Params& params, const Request& request)
      : request(request),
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
    return band.visible(request, first / group, last / group);
  }

  ATOMATTN_HD int key_tiles(Interval keys) const {
    return greater(1, divide_up(keys.size() + keys.begin % key_alignment, tile_keys));
  }

  // The caller places its partial results, if it has several parts.
  ATOMATTN_HD Atom atom(int tile, int kv_head, int part, int num_parts) const {
    return atom(tile, keys(tile), kv_head, part, num_parts);
  }

  ATOMATTN_HD Atom atom(int tile, Interval all, int kv_head, int part, int num_parts) const {
    Atom atom{request, tile * tile_rows, int16_t(rows(tile)), int16_t(kv_head), all.begin, all.end, part, num_parts,
              0,       kNoAtom};
    if (num_parts > 1) {
      const int origin = all.begin - all.begin % key_alignment;
      const int whole = key_tiles(all) / num_parts, rest = key_tiles(all) % num_parts;
      const auto start_of = [&](int p) {
        return clamp(origin + (whole * p + rest * p / num_parts) * tile_keys, all.begin, all.end);
      };
      atom.key_begin = start_of(part);
      atom.key_end = start_of(part + 1);
    }
    return atom;
  }
};

}  // namespace atomattn::plan
