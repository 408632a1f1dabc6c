// Narrow work. A unit is one narrow request with some KV heads. All units are laid end to end on a line, which is cut
// into segments. A segment is a chain of atoms for one CTA, and a unit that a cut falls in is split.
//
// Memory delivers neighbouring heads best together, above all where their rows are short. So a unit stands for a few
// heads, each a lane, and a segment is a chain for each lane: their CTAs read the same pages at about the same time.
#pragma once

#include "atomattn/plan/costs.h"
#include "atomattn/plan/workspace.h"

namespace atomattn::plan {

// Also notes the request's keys.
ATOMATTN_HD Work narrow_work(const Context& c, int index, int shared_keys) {
  PlannedRequest& request = c.requests[index];
  const Interval seen = c.row_tiles(index).keys_of_tokens(0, request.num_tokens - 1);
  const Interval keys = request.narrow_keys = seen.clip(shared_keys, seen.end);
  Work work{};
  work.narrow_length = int64_t(keys.size() + narrow_atom_cost(c.params)) * (c.params.h_k / c.params.head_lanes);
  work.narrow_requests = 1;
  work.longest_narrow = keys.size();
  return work;
}

struct NarrowLine {
  const Context& c;
  const Strategy& strategy;
  int num_wide_atoms = 0;
  const PlanParams& params = c.params;

  template <class Team>
  ATOMATTN_HD void start_cutting(Team& team) const {
    const int segments = strategy.num_segments();
    team.start(segments > 0 ? segments + 1 : 0, [&](int segment) { c.cuts[segment] = cut(segment); });
  }

  // Calls write(place, atom) for each atom. Every atom starts at a cut or at the start of a unit.
  template <class Team, class Write>
  ATOMATTN_HD void emit(Team& team, Write write) const {
    const int segments = strategy.num_segments(), units = c.all_work().narrow_requests * units_per_request();
    team.start(segments + units, [&](int index) {
      const bool at_cut = index < segments;
      const Unit unit = at_cut ? unit_at(c.cuts[index]) : nth_unit(index - segments);
      const int segment = at_cut ? index : segment_at(unit.begin);
      if (at_cut || c.cuts[segment] != unit.begin)
        emit_lanes(unit, segment, at_cut ? segment_place(segment) : unit_place(unit), write);
    });
  }

  struct Unit {
    int request, index;
    int64_t begin, end;  // on the line
  };

  ATOMATTN_HD int units_per_request() const { return params.h_k / params.head_lanes; }

  // The atom array holds the heads of the first round's segments, the wide atoms, the heads of the other segments,
  // and then a place for each unit's first atom. These give lane 0's place, and the other lanes follow it.
  ATOMATTN_HD int segment_place(int segment) const {
    return segment * params.head_lanes + (segment < strategy.starting_segments() ? 0 : num_wide_atoms);
  }
  ATOMATTN_HD int unit_place(const Unit& unit) const {
    const int index = c.work_before[unit.request].narrow_requests * units_per_request() + unit.index;
    return num_wide_atoms + (strategy.num_segments() + index) * params.head_lanes;
  }

  ATOMATTN_HD int unit_length(int request) const {
    return c.requests[request].narrow_keys.size() + narrow_atom_cost(params);
  }

  ATOMATTN_HD Unit unit_of(int request, int index) const {
    const int64_t length = unit_length(request);
    const int64_t begin = c.work_before[request].narrow_length + index * length;
    return {request, index, begin, begin + length};
  }

  ATOMATTN_HD Unit unit_at(int64_t point) const {
    const Work* before = c.work_before;
    const int request = last_where(c.batch.num_requests, [&](int r) { return before[r].narrow_length <= point; });
    return unit_of(request, int((point - before[request].narrow_length) / unit_length(request)));
  }

  ATOMATTN_HD Unit nth_unit(int n) const {
    const int rank = n / units_per_request();
    const int request =
        last_where(c.batch.num_requests, [&](int r) { return c.work_before[r].narrow_requests <= rank; });
    return unit_of(request, n - rank * units_per_request());
  }

  ATOMATTN_HD int segment_at(int64_t point) const {
    return last_where(strategy.num_segments(), [&](int s) { return c.cuts[s] <= point; });
  }

  ATOMATTN_HD int64_t even_cut(int segment) const {
    const int64_t length = c.all_work().narrow_length;
    return segment == strategy.num_segments() ? length
                                              : int64_t(float(length) * strategy.share_before_segment(segment));
  }

  // Where a segment starts. A cut near the end of a unit moves there, which saves a merge.
  ATOMATTN_HD int64_t cut(int segment) const {
    const int64_t point = even_cut(segment);
    if (segment == 0 || segment == strategy.num_segments()) return point;
    // Under half of the segment on either side, so that no two cuts meet.
    const int64_t room = (lesser(even_cut(segment + 1) - point, point - even_cut(segment - 1)) - 1) / 2;
    const int64_t reach = lesser<int64_t>(room, kNarrowSplitBytes / bytes_per_key(params));
    const Unit unit = unit_at(point);
    const int64_t nearer = point - unit.begin <= unit.end - point ? unit.begin : unit.end;
    return greater(nearer - point, point - nearer) <= reach ? nearer : point;
  }

  // The key that a point of a unit stands for.
  ATOMATTN_HD int key_at(const Unit& unit, Interval keys, int64_t point) const {
    if (point <= unit.begin) return keys.begin;
    if (point >= unit.end) return keys.end;
    const int step = greater(params.box_rows, 16);  // a power of two
    const int key =
        keys.begin + int(float(int(point - unit.begin)) * (float(keys.size()) / float(int(unit.end - unit.begin))));
    return clamp((key + step / 2) & -step, keys.begin, keys.end);
  }

  // The atoms where a unit and a segment overlap.
  template <class Write>
  ATOMATTN_HD void emit_lanes(const Unit& unit, int segment, int place, Write write) const {
    const PlannedRequest& request = c.requests[unit.request];
    const Interval keys = request.narrow_keys;
    const int first_segment = segment_at(unit.begin), lanes = params.head_lanes;
    Atom atom{request};
    atom.num_rows = uint8_t(request.num_tokens * params.h_h_k_ratio);
    atom.narrow = true;
    atom.first_sharer = request.first_sharer;
    atom.key_begin = key_at(unit, keys, c.cuts[segment]);
    atom.key_end = key_at(unit, keys, c.cuts[segment + 1]);
    atom.part = int16_t(segment - first_segment);
    atom.num_parts = int16_t(segment_at(unit.end - 1) - first_segment + 1);
    const bool goes_on = unit.end < c.cuts[segment + 1];
    const int next = unit_place(unit) + lanes;
    ATOMATTN_NO_UNROLL
    for (int lane = 0; lane < lanes; ++lane) {
      atom.kv_head = int16_t(unit.index * lanes + lane);
      // Two split units share at most one segment, so doubling keeps their rows apart.
      atom.first_partial = (2 * first_segment * lanes + lane * atom.num_parts) * c.workspace.narrow_partial_stride;
      atom.next = goes_on ? next + lane : kNoAtom;
      write(place + lane, atom);
    }
  }
};

}  // namespace atomattn::plan
