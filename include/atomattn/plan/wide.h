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
  const int64_t units = units_after - workspace.work_before[index].wide_units;
  if (units == 0 || units_after > workspace.max_wide_units) return {};
  if (params.fixed_parts > 0) return {units * params.fixed_parts, 0};
  const int parts = divide_up(wide_work(params, workspace.requests[index]).longest_wide, limit);
  return {units * parts, parts > 1 ? units * parts : 0};
}

struct WideAtoms {
  const PlanParams& params;
  const Workspace& workspace;
  int num_requests;
  int num_ctas;

  struct Ranked {
    Atom atom;
    int rank;  // atoms start in the order of their ranks
  };

  // Indices run over requests, KV heads, parts and row tiles, so that neighbours read the same keys from L2.
  ATOMATTN_HD Ranked at(int index) const {
    const WideCount* before = workspace.wide_before;
    const int r = last_where(num_requests, [&](int i) { return before[i].atoms <= index; });
    const RowTiles tiles(params, workspace.requests[r]);
    const int num_atoms = int(before[r + 1].atoms - before[r].atoms), local = index - int(before[r].atoms);
    const int num_tiles = tiles.count(), parts = num_atoms / (num_tiles * params.h_k);
    const int tile = num_tiles - 1 - local % num_tiles;
    const int part = local / num_tiles % parts, kv_head = local / num_tiles / parts;

    Atom atom = tiles.atom(tile, kv_head, part, parts);
    if (parts > 1 && params.fixed_parts == 0) {
      const int first_slot = int(before[r].partial_atoms) + (kv_head * num_tiles + tile) * parts;
      atom.first_partial = workspace.first_wide_partial + first_slot * params.tile_rows;
    }

    const float begin = workspace.work_before[r].wide_cost, end = workspace.work_before[r + 1].wide_cost;
    return {atom, rank(begin + (end - begin) * local / num_atoms, tiles.key_tiles({atom.key_begin, atom.key_end}),
 divide_up(tiles.key_tiles(tiles.keys(tiles.band.right < 0 ? 0 : num_tiles - 1)), parts))};
  }

  // Atoms keep their order until the last waves, where the longest go first so that the SMs finish together.
  ATOMATTN_HD int rank(float work_before, int key_tiles, int longest_of_request) const {
    const Work& work = workspace.work_before[num_requests];
    const auto latest_start = [&](int tiles) { return work.wide_cost - 2.f * num_ctas * tiles; };
    const float start = work_before < latest_start(longest_of_request) ? work_before : latest_start(key_tiles);
    const float earliest = fminf(0.f, latest_start(work.longest_wide));
    return clamp(int((start - earliest) / (work.wide_cost - earliest) * kRanks), 0, kRanks - 1);
  }
};

}  // namespace atomattn::plan
