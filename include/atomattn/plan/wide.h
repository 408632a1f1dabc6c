// Wide work. A request is cut into row tiles for each KV head, and long key ranges into parts.
#pragma once

#include "atomattn/plan/row_tiles.h"
#include "atomattn/plan/search.h"
#include "atomattn/plan/strategy.h"

namespace atomattn::plan {

// The cost is an estimate, from the first, middle and last row tiles.
ATOMATTN_HD Work wide_work(const PlanParams& params, const Request& request) {
  const RowTiles tiles(params, request);
  const auto cost = [&](int tile) { return tiles.key_tiles(tiles.keys(tile)); };
  const int first = cost(0), middle = cost(tiles.count() / 2), last = cost(tiles.count() - 1);
  Work work{};
  work.wide_units = int64_t(tiles.count()) * params.h_k;
  work.wide_cost = (0.25f * (first + last) + 0.5f * middle + kWideAtomCost) * work.wide_units;
  work.longest_wide = greater(greater(first, last), middle);
  work.wide_grain = lesser(lesser(first, last), middle);
  return work;
}

// A request past the capacity gets no atoms. Only offsets that overlap many times can cause that.
ATOMATTN_HD WideCount count_wide(const PlanParams& params, const Workspace& workspace, int index, int limit) {
  const int64_t units_after = workspace.work_before[index + 1].wide_units;
  if (units_after == workspace.work_before[index].wide_units || units_after > workspace.max_wide_units) return {};
  const Request& request = workspace.requests[index];
  const int tiles = RowTiles(params, request).count();
  if (params.fixed_parts > 0) return {tiles * params.fixed_parts, 0};
  const int parts = divide_up(wide_work(params, request).longest_wide, limit);
  return {tiles * parts, parts > 1 ? tiles * parts : 0};
}

struct WideAtoms {
  const PlanParams& params;
  const Workspace& workspace;
  int num_requests;
  int num_ctas;

  // Calls visit(atom, rank) for each KV head of one piece, which is a part of a row tile. Atoms start in the order of
  // their ranks. That runs over requests, KV heads, parts and row tiles, so that neighbours find their keys in L2.
  template <class Visit>
  ATOMATTN_HD void for_each_head(int piece, Visit visit) const {
    const WideCount* before = workspace.wide_before;
    const int r = last_where(num_requests, [&](int i) { return before[i].pieces <= piece; });
    const RowTiles tiles(params, workspace.requests[r]);
    const int pieces = before[r + 1].pieces - before[r].pieces, local = piece - before[r].pieces;
    const int num_tiles = tiles.count(), parts = pieces / num_tiles, part = local / num_tiles;
    const int tile = tiles.by_length(local - part * num_tiles);
    Atom atom = tiles.atom(tile, 0, part, parts);

    // Atoms keep that order until the last waves, where the longest go first so that the SMs finish together.
    const Work& all = workspace.work_before[num_requests];
    const auto latest_start = [&](float key_tiles) { return all.wide_cost - 2.f * num_ctas * key_tiles; };
    const float last_waves = latest_start(float(tiles.key_tiles(tiles.keys(tiles.by_length(0)))) / parts);
    const float late_start = latest_start(tiles.key_tiles({atom.key_begin, atom.key_end}));
    const float earliest = fminf(0.f, latest_start(all.longest_wide)), to_rank = kRanks / (all.wide_cost - earliest);
    const float begin = workspace.work_before[r].wide_cost;
    const float head_cost = (workspace.work_before[r + 1].wide_cost - begin) / params.h_k;

    for (int head = 0; head < params.h_k; ++head) {
      atom.kv_head = int16_t(head);
      if (before[r + 1].partial_pieces > before[r].partial_pieces) {
        const int slot = before[r].partial_pieces * params.h_k + head * pieces + tile * parts;
        atom.first_partial = workspace.first_wide_partial + slot * params.tile_rows;
      }
      const float start = begin + head_cost * (head + float(local) / pieces);
      visit(atom, clamp(int(((start < last_waves ? start : late_start) - earliest) * to_rank), 0, kRanks - 1));
    }
  }
};

}  // namespace atomattn::plan
