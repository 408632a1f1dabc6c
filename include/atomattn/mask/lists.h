// Under a mask, each row tile of a dense walk has a list of the key tiles that it sees anything of. The list works like
// a page table: an atom's keys count along it, so empty tiles cost nothing and parts come out equal.
#pragma once

#include <cstddef>

#include "atomattn/mask/layout.h"

namespace atomattn {

// An entry is the number of keys skipped before its tile, plus the tile's flags.
inline constexpr int kEntryFlags = 15;

struct ListLayout {
  // Row tiles share one list where the mask's rows are all alike, and a list needs one entry where its columns are.
  int batches, heads, row_tiles, lists, length;

  ListLayout(const Walk& walk, const MaskSide& mask)
      : batches(mask.batches),
        heads(lesser(mask.heads, walk.h_k)),
        row_tiles(divide_up(walk.total_q * walk.h_h_k_ratio, walk.tile_rows)),
        lists(mask.rows == 1 ? 1 : row_tiles),
        length(divide_up(mask.columns, walk.tile_keys)) {}

  int64_t num_row_tiles() const { return int64_t(batches) * heads * row_tiles; }

  // The entries follow the row tiles. The first is the list of every row tile that sees nothing.
  size_t bytes() const {
    return num_row_tiles() * sizeof(ListedTile) + 4 * (1 + int64_t(batches) * heads * lists * length);
  }
};

// Enough for each pass over this walk, some of which narrow its tiles.
inline size_t tile_list_bytes(Walk walk, const Mask& mask) {
  walk.tile_keys = lesser(walk.tile_keys, kMaskBlock);
  return ListLayout(walk, MaskSide(mask, walk.is_mirrored)).bytes();
}

}  // namespace atomattn
