// Writes the lists of mask/lists.h before a launch, and looks keys up in them.
#pragma once

#include "atomattn/core/divisor.cuh"
#include "atomattn/core/fragment.cuh"
#include "atomattn/launch.cuh"
#include "atomattn/mask/lists.h"
#include "atomattn/plan/dense.h"

namespace atomattn {

// The words that hold a row's bits of a tile.
using RowBits = uint32_t[4];

// A tile's first key as its atom counts it, and its entry and a thread's bits if those have been looked up already.
struct ListedKey {
  int key, entry;
  bool has_entry, has_bits = false;
  RowBits bits[2];

  CUTE_DEVICE ListedKey(int key) : key(key), entry(0), has_entry(false) {}
  CUTE_DEVICE ListedKey(int key, int entry) : key(key), entry(entry), has_entry(true) {}

  CUTE_DEVICE int place() const { return key + (entry & ~kEntryFlags); }
};

struct KeyLists {
  int is_on = 0;
  int32_t* entries;
  int last_entry;
  Divisor by_tile;

  CUTE_DEVICE int entry_of(const Request& request, int listed_key) const {
    return entries[request.first_page + min(by_tile.div(listed_key), last_entry)];
  }

  // From a key as its atom counts it to its place in the request.
  CUTE_DEVICE int key_of(const Request& request, int listed_key) const {
    return is_on ? listed_key + (entry_of(request, listed_key) & ~kEntryFlags) : listed_key;
  }
};

inline constexpr int kListsPerCta = 32;

// A warp lists one row tile. A CTA takes row tiles from all over a head and orders them, the longest first.
static __global__ void __launch_bounds__(32 * kListsPerCta)
    list_tiles_kernel(const __grid_constant__ Walk walk, const __grid_constant__ MaskSide mask,
                      const __grid_constant__ ListLayout layout, int32_t* entries) {
  const int ctas = divide_up(layout.row_tiles, kListsPerCta), plane = blockIdx.x / ctas, cta = blockIdx.x % ctas;
  const int lane = lane_id(), warp = warp_id(), tile = cta + warp * ctas, width = walk.tile_keys;
  const Request request = plan::dense_request(walk);
  const plan::RowTiles tiles(walk, request);
  release_next_kernel();
  wait_for_tensors();

  ListedTile listed{0, tile, 0, -1};
  if (tile < layout.row_tiles) {
    const int first_row = tile * walk.tile_rows, group = mask.heads / layout.heads;
    const int first_block = first_row / tiles.group / kMaskBlock;
    const int last_block = (first_row + tiles.rows(tile) - 1) / tiles.group / kMaskBlock;
    const auto flags_of = [&](int key_tile) {
      uint32_t flags = 0;
      for (int head = 0; head < group; ++head) {
        for (int row = first_block; row <= last_block; ++row) {
#pragma unroll 4
          for (int column = key_tile * width / kMaskBlock; column * kMaskBlock < (key_tile + 1) * width; ++column)
            flags |= mask.block(int64_t(plane) * group + head, row, column);
        }
      }
      return flags;
    };

    const Interval keys = tiles.keys(tile);
    const int begin = keys.begin / width, end = keys.size() ? divide_up(keys.end, width) : begin;
    listed = {1 + (int64_t(plane) * layout.lists + min(tile, layout.lists - 1)) * layout.length, tile, 0, 0};
    if (mask.columns == 1) {
      const uint32_t flags = entries[listed.list] = flags_of(0);
      if (flags & kVisible) listed.begin = begin, listed.end = end;
    } else {
      for (int first = 0; first < end; first += 32) {
        const uint32_t flags = first + lane < end ? flags_of(first + lane) : 0;
        const uint32_t seen = __ballot_sync(kAllLanes, flags & kVisible);
        const int place = listed.end + __popc(seen & ((1u << lane) - 1));
        if (flags & kVisible) entries[listed.list + place] = (first + lane - place) * width | flags;
        listed.begin += __popc(seen & __ballot_sync(kAllLanes, first + lane < begin));
        listed.end += __popc(seen);
      }
    }
    if (listed.begin == listed.end) listed = {entries[0] = 0, tile, 0, 0};
  }

  __shared__ int lengths[kListsPerCta];
  const int length = listed.end - listed.begin;
  if (lane == 0) lengths[warp] = length;
  __syncthreads();
  const int rank = __popc(__ballot_sync(kAllLanes, lengths[lane] > length || (lengths[lane] == length && lane < warp)));
  if (length >= 0 && lane == 0) walk.listed_tiles[int64_t(plane) * layout.row_tiles + cta + rank * ctas] = listed;
}

// Lists the tiles of a walk that has room for them, and completes it.
static KeyLists list_tiles(Walk& walk, const MaskSide& mask, const Destination& on) {
  if (!walk.listed_tiles) return {};
  const ListLayout layout(walk, mask);
  walk.is_listed = true, walk.listed_batches = layout.batches, walk.listed_heads = layout.heads;
  auto* entries = reinterpret_cast<int32_t*>(walk.listed_tiles + layout.num_row_tiles());
  launch<list_tiles_kernel>(on, layout.batches * layout.heads * divide_up(layout.row_tiles, kListsPerCta),
                            32 * kListsPerCta, 0, walk, mask, layout, entries);
  return {true, entries, layout.length - 1, Divisor(walk.tile_keys)};
}

}  // namespace atomattn
