// Wide work. A request is cut into row tiles for each KV head, and long key ranges into parts.
#pragma once

#include "atomattn/plan/costs.h"
#include "atomattn/plan/workspace.h"

namespace atomattn::plan {

// The cost is an estimate, from the first, middle and last row tiles. Also notes the longest of those.
ATOMATTN_HD Work wide_work(const Context& c, int index) {
  const RowTiles tiles = c.row_tiles(index);
  const auto cost = [&](int tile) { return tiles.key_tiles(tiles.keys(tile)); };
  const int first = cost(0), middle = cost(tiles.count() / 2), last = cost(tiles.count() - 1);
  Work work{};
  work.wide_units = int64_t(tiles.count()) * c.params.h_k;
  work.wide_cost = (0.25f * (first + last) + 0.5f * middle + kWideAtomCost) * work.wide_units;
  work.longest_wide = c.requests[index].longest_wide = greater(greater(first, last), middle);
  return work;
}

struct WideAtoms {
  const Context& c;
  int num_ctas;
  const PlanParams& params = c.params;

  // Calls write(place, atom) for each atom, of which at most `max_partials` are parts. Returns their number.
  template <class Team, class Write>
  ATOMATTN_HD int emit(Team& team, int max_partials, Write write) const {
    team.start(kRanks, [&](int rank) { c.ranks[rank] = 0; });

    // Split less until the partial results fit. Unsplit atoms always do.
    const WideCount& total = c.wide_before[c.batch.num_requests];
    for (int limit = c.totals->strategy.wide_limit;; limit += 1 + limit / 8) {
      team.scan(c.batch.num_requests, [&](int index) { return count(index, limit); }, c.wide_before);
      if (int64_t(total.partial_pieces) * params.h_k <= max_partials) break;
    }

    // A counting sort by rank. One copy of the code, so that both passes round a rank alike.
    int head_bits = 0;  // a few pieces each share their heads among a power of two of threads
    while (2 << head_bits <= params.h_k && total.pieces << (head_bits + 1) <= Team::kThreads / 3) ++head_bits;
    ATOMATTN_NO_UNROLL
    for (int writes = 0; writes < 2; ++writes) {
      if (writes) team.scan(kRanks, [&](int rank) { return c.ranks[rank]; }, c.ranks);
      team.for_each(total.pieces << head_bits, [&](int i) {
        for_each_head(i >> head_bits, i & ((1 << head_bits) - 1), 1 << head_bits, [&](const Atom& atom, int rank) {
          const int place = team.add(c.ranks[rank], 1);
          if (writes) write(place, atom);
        });
      });
    }
    return total.pieces * params.h_k;
  }

  // A request past the capacity gets no atoms. Only offsets that overlap many times can cause that.
  ATOMATTN_HD WideCount count(int index, int limit) const {
    const int64_t units_after = c.work_before[index + 1].wide_units;
    if (units_after == c.work_before[index].wide_units || units_after > c.workspace.max_wide_units) return {};
    const int tiles = c.row_tiles(index).count();
    if (params.fixed_parts > 0) return {tiles * params.fixed_parts, 0};
    const int parts = divide_up(c.requests[index].longest_wide, limit);
    return {tiles * parts, parts > 1 ? tiles * parts : 0};
  }

  // Calls visit(atom, rank) for some KV heads of one piece, which is a part of a row tile. Atoms start in the order of
  // their ranks. That runs over requests, KV heads, parts and row tiles, so that neighbours find their keys in L2.
  template <class Visit>
  ATOMATTN_HD void for_each_head(int piece, int first_head, int step, Visit visit) const {
    const WideCount* before = c.wide_before;
    const int r = last_where(c.batch.num_requests, [&](int i) { return before[i].pieces <= piece; });
    const RowTiles tiles = c.row_tiles(r);
    const int pieces = before[r + 1].pieces - before[r].pieces, local = piece - before[r].pieces;
    const int num_tiles = tiles.count(), parts = pieces / num_tiles, part = local / num_tiles;
    const int tile = tiles.by_length(local - part * num_tiles);
    Atom atom = tiles.atom(tile, 0, part, parts);

    // Atoms keep that order until the last waves, where the longest go first so that the SMs finish together.
    const Work& all = c.all_work();
    const auto latest_start = [&](float key_tiles) { return all.wide_cost - 2.f * num_ctas * key_tiles; };
    const float last_waves = latest_start(float(tiles.key_tiles(tiles.keys(tiles.by_length(0)))) / parts);
    const float late_start = latest_start(tiles.key_tiles({atom.key_begin, atom.key_end}));
    const float earliest = fminf(0.f, latest_start(all.longest_wide)), to_rank = kRanks / (all.wide_cost - earliest);
    const float begin = c.work_before[r].wide_cost;
    const float head_cost = (c.work_before[r + 1].wide_cost - begin) / params.h_k;

    ATOMATTN_NO_UNROLL
    for (int head = first_head; head < params.h_k; head += step) {
      atom.kv_head = int16_t(head);
      if (before[r + 1].partial_pieces > before[r].partial_pieces) {
        const int slot = before[r].partial_pieces * params.h_k + head * pieces + tile * parts;
        atom.first_partial = c.workspace.first_wide_partial + slot * params.tile_rows;
      }
      const float start = begin + head_cost * (head + float(local) / pieces);
      visit(atom, clamp(int(((start < last_waves ? start : late_start) - earliest) * to_rank), 0, kRanks - 1));
    }
  }
};

}  // namespace atomattn::plan
