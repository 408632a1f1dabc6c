// How a warp fills a shared tile from scattered rows, with cp.async.
#pragma once

#include "atomattn/atom.h"
#include "atomattn/core/shared_tile.cuh"

namespace atomattn {

// Copies 16 bytes, or writes zeros without reading.
CUTE_DEVICE void copy_async(uint32_t shared_address, const void* source, bool zeros) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p; }" ::"r"(
                   shared_address),
               "l"(source), "r"(int(zeros)));
}

template <class Element>
struct RowSource {
  const Element* address;
  uint32_t is_missing;  // and so reads as zeros
};

// Copies kCount rows from `first` on, which is a multiple of 8. Eight lanes copy a row, so the warp copies four at a
// time: `source_of(row, own_row, column)` gives that column of row first + row + own_row. Columns past the data become
// zeros.
template <int kCount, class Tile, class SourceOf>
CUTE_DEVICE void copy_rows(Tile& tile, int first, Columns columns, SourceOf source_of) {
  const int own_row = lane_id() / 8, column = lane_id() % 8 * 8;
  const uint32_t target = cute::cast_smem_ptr_to_uint(&tile.panels[0][first + own_row][column ^ own_row * 8]);
  CUTE_UNROLL
  for (int row = 0; row < kCount; row += 4) {
    const auto source = source_of(row, own_row, column);
    CUTE_UNROLL
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      if (!columns.takes(panel)) continue;
      const int offset = columns.first_of(panel);
      copy_async((target ^ row % 8 * 16) + panel * sizeof(tile.panels[0]) + row * sizeof(tile.panels[0][0]),
                 source.address + offset, source.is_missing | (offset + column >= columns.count));
    }
  }
}

// The same, where lane i brings the address of row first + i, or null for a row of zeros.
template <int kCount, class Tile>
CUTE_DEVICE void gather_rows(Tile& tile, int first, const typename Tile::Element* address, Columns columns) {
  using Element = typename Tile::Element;
  const uint32_t missing = __ballot_sync(kAllLanes, !address);
  copy_rows<kCount>(tile, first, columns, [&](int row, int own_row, int column) {
    const uintptr_t source = from_lane(reinterpret_cast<uintptr_t>(address), row + own_row);
    return RowSource<Element>{reinterpret_cast<const Element*>(source) + column, missing >> own_row >> row & 1};
  });
}

// Copies the rows [begin, end), both multiples of 8. `address_of(row)` is as above.
template <class Tile, class AddressOf>
CUTE_DEVICE void gather_rows(Tile& tile, Interval rows, Columns columns, AddressOf address_of) {
  int first = rows.begin;
  CUTE_NO_UNROLL
  for (; first + 32 <= rows.end; first += 32) gather_rows<32>(tile, first, address_of(first + lane_id()), columns);
  if (first >= rows.end) return;
  auto address = reinterpret_cast<uintptr_t>(address_of(first + lane_id()));
  CUTE_NO_UNROLL
  for (; first < rows.end; first += 8, address = __shfl_down_sync(kAllLanes, address, 8)) {
    gather_rows<8>(tile, first, reinterpret_cast<const typename Tile::Element*>(address), columns);
  }
}

}  // namespace atomattn
