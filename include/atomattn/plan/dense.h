// A dense call's requests are all alike, so its atoms follow from their index and need no planner.
#pragma once

#include "atomattn/params.h"
#include "atomattn/plan/row_tiles.h"

namespace atomattn::plan {

struct SectionPlace {
  int head, item;
};

// Orders `items` pieces of work for each of `heads` heads. Heads go in sections that fit in L2 together, and a section
// runs item 0 of all its heads, then item 1, and so on. A short section comes first, so that the last is a full one.
ATOMATTN_HD SectionPlace place_in_sections(int index, int heads, int items, int section_heads) {
  const int leading = heads % section_heads;
  if (index < leading * items) return {index % leading, index / leading};
  index -= leading * items;
  const int section = index / (section_heads * items), local = index % (section_heads * items);
  return {leading + section * section_heads + local % section_heads, local / section_heads};
}

// Later rows see more keys under a causal mask, so they go first.
ATOMATTN_HD Atom dense_atom(const ForwardParams& params, int index) {
  Request request{};
  request.first_position = params.causal_offset;
  request.num_keys = params.page_size;
  request.num_tokens = params.total_q;
  const RowTiles tiles(params, request);
  const int count = tiles.count(), parts = params.num_splits;
  const auto [head, item] = place_in_sections(index, params.b * params.h_k, count * parts, params.section_heads);
  const int part = item / count, tile = count - 1 - item % count;

  Atom atom = tiles.atom(tile, head % params.h_k, part, parts);
  atom.request.batch = head / params.h_k;
  if (parts > 1) atom.first_partial = (head * count + tile) * parts * params.partial_stride;
  return atom;
}

}  // namespace atomattn::plan
