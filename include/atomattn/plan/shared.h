// Shared work. A node of the prefix tree becomes wide atoms whose rows come from all its requests.
//
// Each token of such a request has a slot for every part of every node above it, and a last one for its own keys. All
// write their partial results there, and the last to arrive at a row merges it.
#pragma once

#include "atomattn/plan/costs.h"
#include "atomattn/plan/workspace.h"

namespace atomattn::plan {

inline constexpr int kReadersFromMemory = 4;  // if nothing is shared; any further ones may find a prefix in L2
inline constexpr float kShortLaunchUs = 25;

struct NodeTiles {
  const PlanParams& params;
  const Node& node;
  int rows, row_tiles, key_tiles;

  ATOMATTN_HD NodeTiles(const PlanParams& params, const Node& node)
      : params(params),
        node(node),
        rows(node.num_tokens * params.h_h_k_ratio),
        row_tiles(divide_up(rows, params.tile_rows)),
        key_tiles(divide_up(node.keys.size(), params.tile_keys)) {}

  // These two are one SM's time for one KV head.
  ATOMATTN_HD float cost_us() const {
    const float products_us = row_tiles * key_tiles * wide_tile_us(params);
    return fmaxf(products_us, crowded_reading_us(params, node.keys.size()));
  }
  ATOMATTN_HD float gain_us() const {
    const float keys = node.keys.size();
    const int from_memory = lesser(node.num_requests, kReadersFromMemory), from_l2 = node.num_requests - from_memory;
    const float apart_us = from_memory * crowded_reading_us(params, keys) + from_l2 * reading_us(params, keys);
    const float merge_bytes = node.parent == kNone ? kNarrowSplitBytes : kNarrowMergeBytes;
    return apart_us - cost_us() - row_tiles * (kWideAtomCost + kWidePartCost) * wide_tile_us(params) -
           node.num_requests * merge_bytes / params.rates.sm_bytes_per_us;
  }
};

struct SharedAtoms {
  const Context& c;
  int num_nodes;
  float part_tiles = INFINITY;     // a node is cut into as many parts of this length as it holds
  float halving_tiles = INFINITY;  // and in two at least, if it is longer than this

  ATOMATTN_HD const SharedWork& total() const { return c.shared_before[num_nodes]; }

  // A shared atom's own latency adds to the launch's.
  ATOMATTN_HD bool pays() const { return 1e-3f * total().gain_ns / c.params.num_sm > kSharedAtomUs; }

  // Cuts the nodes, fills shared_before, and tells whether the work fits the workspace.
  template <class Team>
  ATOMATTN_HD bool count(Team& team) const {
    team.scan(num_nodes, [&](int index) { return cut(c.nodes[index]); }, c.shared_before);
    return total().atoms <= c.workspace.max_shared_atoms && total().slots <= c.workspace.max_slots(c.params);
  }

  // Shared atoms should end well before the launch does, so that narrow ones arrive last and each merges a few rows. A
  // short launch gains more from having few parts. Where shared atoms are most of the work, they should make one wave.
  template <class Team>
  ATOMATTN_HD void choose_parts(Team& team) {
    const PlanParams& params = c.params;
    const float steps = total().steps, shared_us = 1e-3f * total().cost_ns;
    const float other_us = crowded_reading_us(params, float(c.all_work().narrow_length) * params.head_lanes) +
                           c.all_work().wide_cost * wide_tile_us(params);
    const float shortest = fmaxf(kWidePartCost, sqrtf(total().longest * kOwnedMergeCost));
    const float launch_us = (shared_us + other_us) / params.num_sm;
    const float atom_us = clamp(0.4f * launch_us + kShortLaunchUs, shared_us / params.num_sm, launch_us);
    part_tiles = fmaxf(shortest, atom_us * steps / shared_us);
    halving_tiles = other_us > 0.5f * shared_us ? 1.4f * part_tiles : 2.f * part_tiles;
    while (!count(team)) part_tiles *= 1.25f, halving_tiles *= 1.25f;
  }

  // How many of its keys a request shares.
  ATOMATTN_HD int keys_of(int request) const {
    const int node = c.searchers[request].node;
    return node == kNone ? 0 : c.nodes[node].keys.end;
  }

  // The sharers' slots take the last of the partial rows.
  ATOMATTN_HD int first_partial() const { return c.workspace.partial_rows - total().slots * heads(); }

  template <class Team>
  ATOMATTN_HD void emit(Team& team, int first_place) const {
    uint32_t* arrivals = c.workspace.arrivals + first_partial();
    team.start(total().atoms, [&](int index) { team.store(c.workspace.atoms[first_place + index], atom(index)); });
    team.start(c.batch.num_requests, [&](int index) { list_sharers(team, index); });
    team.start(total().slots * heads(), [&](int row) { arrivals[row] = 0; });
  }

 private:
  // Gives a request its slots, and lists its tokens for each node above it.
  template <class Team>
  ATOMATTN_HD void list_sharers(Team& team, int index) const {
    const int deepest = c.searchers[index].node;
    if (deepest == kNone) return;
    PlannedRequest& request = c.requests[index];
    const int tokens = request.num_tokens, num_parts = parts_through(deepest) + 1;
    const int first_slot = team.add(c.totals->used_slots, tokens * num_parts);
    for (int node = deepest; node != kNone; node = c.nodes[node].parent) {
      request.first_sharer = c.shared_before[node].sharers + team.add(c.nodes[node].listed_tokens, tokens);
      ATOMATTN_NO_UNROLL
      for (int i = 0; i < tokens; ++i) {
        c.workspace.sharers[request.first_sharer + i] = {request.first_token + i, request.first_position + i,
                                                         first_partial() + (first_slot + i * num_parts) * heads(),
                                                         num_parts};
      }
    }
  }

  // Neighbours share their keys, or else their pages.
  ATOMATTN_HD Atom atom(int index) const {
    const int n = last_where(num_nodes, [&](int i) { return c.shared_before[i].atoms <= index; });
    const Node& node = c.nodes[n];
    const NodeTiles tiles(c.params, node);
    const int local = index - c.shared_before[n].atoms, stream = local / tiles.row_tiles, part = stream / c.params.h_k;
    const int first_row = (local - stream * tiles.row_tiles) * c.params.tile_rows;
    const int parts = node.parts, parts_above = parts_through(node.parent);

    // All its keys are old ones to its tokens, whose own positions are in the list.
    Atom atom{
        {.first_page = c.requests[node.leader].first_page, .first_position = kMaxLength, .num_keys = node.keys.end}};
    atom.first_row = first_row;
    atom.num_rows = uint8_t(lesser(tiles.rows - first_row, c.params.tile_rows));
    atom.kv_head = int16_t(stream - part * c.params.h_k);
    const Interval keys = part_of(node.keys, node.keys.begin, c.params.tile_keys, tiles.key_tiles, part, parts);
    atom.key_begin = keys.begin, atom.key_end = keys.end;
    atom.part = int16_t(parts_above + part), atom.num_parts = int16_t(parts_above + parts + 1);
    atom.first_sharer = c.shared_before[n].sharers;
    return atom;
  }

  ATOMATTN_HD int heads() const { return c.params.h_k * c.params.h_h_k_ratio; }

  // The parts of a node and of all those above it.
  ATOMATTN_HD int parts_through(int node) const {
    int parts = 0;
    for (; node != kNone; node = c.nodes[node].parent) parts += c.nodes[node].parts;
    return parts;
  }

  ATOMATTN_HD SharedWork cut(Node& node) const {
    const NodeTiles tiles(c.params, node);
    const int parts = node.parts = greater(int(tiles.key_tiles / part_tiles), tiles.key_tiles > halving_tiles ? 2 : 1);
    const int units = tiles.row_tiles * c.params.h_k;
    const auto all_heads_ns = [&](float us) { return int64_t(1e3f * us * c.params.h_k); };
    return {.steps = int64_t(units) * tiles.key_tiles,
            .cost_ns = all_heads_ns(tiles.cost_us()),
            .gain_ns = all_heads_ns(tiles.gain_us()),
            .atoms = units * parts,
            .sharers = node.num_tokens,
            .slots = node.num_tokens * (parts + (node.parent == kNone)),
            .longest = tiles.key_tiles};
  }
};

}  // namespace atomattn::plan
