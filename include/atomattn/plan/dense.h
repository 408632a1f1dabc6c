// A dense call's requests are all alike, so its atoms follow from their index and need no planner.
#pragma once

#include "atomattn/params.h"
#include "atomattn/plan/row_tiles.h"

namespace atomattn::plan {

struct HeadItem {
  int head, item;
};

// Orders `items` pieces of work for each of `heads` heads. Heads go one by one, which keeps them in L2. The last few go
// item by item instead, so that a launch whose items shrink ends with the smallest.
ATOMATTN_HD HeadItem order_work(int index, int heads, int items, int last_heads) {
  const int leading = heads - last_heads, late = index - leading * items;
  return late < 0 ? HeadItem{index / items, index % items} : HeadItem{leading + late % last_heads, late / last_heads};
}

ATOMATTN_HD Request dense_request(const Walk& params) {
  Request request{};
  request.first_position = params.causal_offset;
  request.num_keys = params.page_size;
  request.num_tokens = params.total_q;
  return request;
}

ATOMATTN_HD Atom dense_atom(const Walk& params, int index) {
  Request request = dense_request(params);
  const RowTiles tiles(params, request);
  const int count = tiles.count(), parts = params.num_splits;
  const int heads = params.b * params.h_k;
  const auto [nth_head, item] = order_work(index, heads, count * parts, params.last_heads);
  const int head = params.reverses_heads ? heads - 1 - nth_head : nth_head;
  const int part = item / count, rank = item % count, kv_head = head % params.h_k;
  request.batch = head / params.h_k;

  int tile = tiles.by_length(rank);
  Interval keys;
  if (params.is_listed) {
    const int plane = lesser(request.batch, params.listed_batches - 1) * params.listed_heads +
                      lesser(kv_head, params.listed_heads - 1);
    const ListedTile listed = params.listed_tiles[plane * count + rank];
    request.first_page = listed.list, tile = listed.tile;
    keys = {listed.begin * params.tile_keys, listed.end * params.tile_keys};
  } else {
    keys = tiles.keys(tile);
  }
  Atom atom = tiles.atom(tile, keys, kv_head, part, parts);
  atom.narrow = tiles.num_rows() <= kNarrowRows;
  if (parts > 1) atom.first_partial = (head * count + tile) * parts * params.partial_stride;
  return atom;
}

}  // namespace atomattn::plan
