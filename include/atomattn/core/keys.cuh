// Where a request's keys lie in K and V, and how they and their page ids are fetched ahead.
#pragma once

#include "atomattn/core/prefetch.cuh"
#include "atomattn/core/rows.cuh"

namespace atomattn {

// Where an atom's first key tile starts. In a paged cache that is the start of a box, so no box spans two pages.
CUTE_DEVICE int first_tile_key(const ForwardArgs& args, const Atom& atom) {
  return args.by_alignment.div(atom.key_begin) * args.key_alignment;
}

// Even an atom without keys has one tile, which spares every loop a special case.
template <int kTileKeys>
CUTE_DEVICE int num_key_tiles(const ForwardArgs& args, const Atom& atom, int doubling = 0) {
  return uniform((max(1, divide_up(atom.key_end - first_tile_key(args, atom), kTileKeys)) + doubling) >> doubling);
}

struct KeyPlace {
  int page, row;
};

// A key past the request's end is on page -1. Table entries outside a request's keys may be junk, so they are not read.
template <Features kFeatures = Features::all>
CUTE_DEVICE KeyPlace place_of_key(const ForwardArgs& args, const Request& request, int key) {
  if (!args.is_paged) {
    if (kFeatures != Features::none && key < request.num_keys) key = args.rule.lists.key_of(request, key);
    return {key < request.num_keys ? request.batch : -1, request.first_key + key};
  }
  int column, row;
  args.by_page(column, row, key);
  return {key < request.num_keys ? args.block_table[request.first_page + column] : -1, row};
}

// Brings page ids into L1, one sector for each lane from that of `first_key` on. While memory is saturated, a miss
// takes microseconds.
CUTE_DEVICE void prefetch_pages(const ForwardArgs& args, const Atom& atom, int first_key, int32_t& unused_shared) {
  const int column = args.by_page.div(first_key) + 8 * lane_id(), last = args.by_page.div(max(atom.key_end - 1, 0));
  if (args.is_paged && first_key < atom.key_end && column < last + 8) {
    prefetch_to_l1(args.block_table[atom.request.first_page + min(column, last)], unused_shared);
  }
}

// The same for a shared atom's tokens, which its queries' addresses wait for.
CUTE_DEVICE void prefetch_sharers(const ForwardArgs& args, const Atom& atom, int32_t& unused_shared) {
  if (!atom.is_shared()) return;
  CUTE_NO_UNROLL
  for (int first = 0; first < atom.num_rows; first += 64)
    prefetch_to_l1(sharer_of(args, atom, first + 2 * lane_id()).token, unused_shared);
}

// A prefetch of pages covers 256. After an atom's first, this renews it every 64.
class PagePrefetcher {
 public:
  // The loads have moved on by `step` keys, to `key`.
  CUTE_DEVICE void advance(const ForwardArgs& args, const Atom& atom, int key, int step, int32_t& unused_shared) {
    if (!args.is_paged || (keys_since_ += step) < 64 * min(args.page_size, 1024)) return;
    prefetch_pages(args, atom, key + step, unused_shared);
    __syncwarp();
    keys_since_ = 0;
  }

 private:
  int keys_since_ = 0;
};

// K or V in global memory.
template <class Element>
struct Cache {
  const Element* data;
  int64_t page_stride, row_stride, head_stride;
  Columns columns;

  static CUTE_DEVICE Cache keys(const ForwardArgs& p) {
    return {static_cast<const Element*>(p.k_ptr),
            p.k_batch_stride,
            p.k_row_stride,
            p.k_head_stride,
            {p.d >> p.is_raw, p.is_raw}};
  }
  static CUTE_DEVICE Cache values(const ForwardArgs& p) {
    return {static_cast<const Element*>(p.v_ptr),
            p.v_batch_stride,
            p.v_row_stride,
            p.v_head_stride,
            {p.dv >> p.is_raw, p.is_raw}};
  }

  // Null for a key that must read as zeros: one before the atom, after the request, or on a page outside the cache.
  template <Features kFeatures = Features::all>
  CUTE_DEVICE const Element* row_of(const ForwardArgs& args, const Atom& atom, int key) const {
    const auto [page, row] = place_of_key<kFeatures>(args, atom.request, key);
    const bool exists =
        key >= atom.key_begin && key < atom.request.num_keys && unsigned(page) < unsigned(args.num_pages);
    return exists ? data + page * page_stride + row * row_stride + atom.kv_head * head_stride : nullptr;
  }
};

// A warp starts to bring 16 of a paged atom's keys and values into L2. L2 is coherent, so this is safe while the
// kernel before ours may still write them. L1 is not, but the real loads pass it by.
template <class Element>
CUTE_DEVICE void prefetch_keys(const ForwardArgs& args, const Atom& atom, int first_key, int32_t& unused_shared) {
  const int lane = lane_id(), key = first_key + lane % 16;
  const auto cache = lane < 16 ? Cache<Element>::keys(args) : Cache<Element>::values(args);
  const Element* row = cache.template row_of<Features::none>(args, atom, key < atom.key_end ? key : INT_MAX);
  // A load makes a better prefetch, but gets in the way of any further keys.
  const bool is_all = atom.next == kNoAtom && atom.key_end - atom.key_begin <= 128;
  if (row && is_all) prefetch_to_l1(*reinterpret_cast<const int32_t*>(row), unused_shared);
  CUTE_UNROLL
  for (int column = 0; column < 4 * kPanelColumns; column += kPanelColumns) {
    if (row && column < cache.columns.count) prefetch_to_l2(row + column);
  }
  __syncwarp();
}

// The keys whose slots in the cache are sure to hold numbers. TMA itself writes zeros past the end of a tensor.
CUTE_DEVICE Interval keys_with_data(const ForwardArgs& args, const Atom& atom) {
  const Request& request = atom.request;
  const bool ends_in_data = args.is_paged || request.first_key + request.num_keys < args.page_size;
  return {args.is_paged ? atom.key_begin : 0, ends_in_data ? request.num_keys : INT_MAX};
}

}  // namespace atomattn
