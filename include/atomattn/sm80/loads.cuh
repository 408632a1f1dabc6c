// How a whole CTA fills its shared tiles, with cp.async.
#pragma once

#include "atomattn/core/gather.cuh"

namespace atomattn::sm80 {

// Waits until at most kPending later groups of copies are on their way, for the whole CTA.
template <int kPending>
CUTE_DEVICE void wait_for_tiles() {
  cute::cp_async_wait<kPending>();
  __syncthreads();
}

// Each warp copies its share of a tile's rows. `address_of(row)` is as for gather_rows.
template <int kWarps, class Tile, class AddressOf>
CUTE_DEVICE void load_scattered(Tile& tile, int warp, Columns columns, AddressOf address_of) {
  constexpr int kShare = greater(Tile::kRows / kWarps, 8);
  const int first = warp * kShare;
  if (first < Tile::kRows) gather_rows<kShare>(tile, first, address_of(first + lane_id() % kShare), columns);
}

// Rows that lie evenly spaced in global memory. Past them and past their columns, a tile reads as zeros.
template <class Element>
struct StridedRows {
  const Element* first;
  int64_t stride;
  int num_rows, num_columns;
};

template <int kWarps, class Tile>
CUTE_DEVICE void load_strided(Tile& tile, int warp, const StridedRows<typename Tile::Element>& rows) {
  // Eight threads copy a row.
  constexpr int kRowsAtOnce = 4 * kWarps;
  static_assert(Tile::kRows % kRowsAtOnce == 0);
  const int own_row = 4 * warp + lane_id() / 8, column = lane_id() % 8 * 8;
  const uint32_t target = cute::cast_smem_ptr_to_uint(&tile.panels[0][own_row][column ^ (own_row & 7) * 8]);
  const auto* source = rows.first + own_row * rows.stride + column;
  CUTE_UNROLL
  for (int row = 0; row < Tile::kRows; row += kRowsAtOnce, source += kRowsAtOnce * rows.stride) {
    CUTE_UNROLL
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      const int rows_left = column + panel * kPanelColumns < rows.num_columns ? rows.num_rows - own_row : 0;
      copy_async(target + panel * sizeof(tile.panels[0]) + row * sizeof(tile.panels[0][0]),
                 source + panel * kPanelColumns, row >= rows_left);
    }
  }
}

}  // namespace atomattn::sm80
