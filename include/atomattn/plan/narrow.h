// Narrow work. A unit is one narrow request with some KV heads. All units are laid end to end on a line, which is cut
// into segments. A segment is a chain of atoms for one CTA, and a unit that a cut falls in is split.
//
// Memory delivers neighbouring heads best together, above all where their rows are short. So a unit stands for a few
// heads, each a lane, and a segment is a chain for each lane: their CTAs read the same pages at about the same time.
#pragma once

#include "atomattn/core/band.h"
#include "atomattn/plan/search.h"
#include "atomattn/plan/strategy.h"

namespace atomattn::plan {

ATOMATTN_HD Work narrow_work(const PlanParams& params, const Request& request) {
  const int keys = Band::of(params).visible(request, 0, request.num_tokens - 1).size();
  Work work{};
  work.narrow_length = int64_t(keys + narrow_atom_cost(params)) * (params.h_k / params.head_lanes);
  work.narrow_requests = 1;
  work.longest_narrow = keys;
  return work;
}

struct NarrowLine {
  const PlanParams& params;
  const Workspace& workspace;
  Strategy strategy;
  int num_requests;
  int num_wide_atoms;

  struct Unit {
    int request, index;
    int64_t begin, end;  // on the line
  };

  ATOMATTN_HD int num_segments() const { return strategy.round_segments * strategy.rounds; }
  ATOMATTN_HD int units_per_request() const { return params.h_k / params.head_lanes; }
  ATOMATTN_HD int num_units() const {
    return workspace.work_before[num_requests].narrow_requests * units_per_request();
  }

  // The atom array holds the heads of the first round's segments, the wide atoms, the heads of the other segments,
  // and then a place for each unit's first atom. These give lane 0's place, and the other lanes follow it.
  ATOMATTN_HD int segment_place(int segment) const {
    return segment * params.head_lanes + (segment < strategy.round_segments ? 0 : num_wide_atoms);
  }
  ATOMATTN_HD int unit_place(const Unit& unit) const {
    const int index = workspace.work_before[unit.request].narrow_requests * units_per_request() + unit.index;
    return num_wide_atoms + (num_segments() + index) * params.head_lanes;
  }

  ATOMATTN_HD int unit_length(int request) const {
    const Request& described = workspace.requests[request];
    return Band::of(params).visible(described, 0, described.num_tokens - 1).size() + narrow_atom_cost(params);
  }

  ATOMATTN_HD Unit unit_of(int request, int index) const {
    const int64_t length = unit_length(request);
    const int64_t begin = workspace.work_before[request].narrow_length + index * length;
    return {request, index, begin, begin + length};
  }

  ATOMATTN_HD Unit unit_at(int64_t point) const {
    const Work* before = workspace.work_before;
    const int request = last_where(num_requests, [&](int r) { return before[r].narrow_length <= point; });
    return unit_of(request, int((point - before[request].narrow_length) / unit_length(request)));
  }

  ATOMATTN_HD Unit nth_unit(int n) const {
    const int rank = n / units_per_request();
    const int request =
        last_where(num_requests, [&](int r) { return workspace.work_before[r].narrow_requests <= rank; });
    return unit_of(request, n - rank * units_per_request());
  }

  ATOMATTN_HD int segment_at(int64_t point) const {
    return last_where(num_segments(), [&](int s) { return workspace.cuts[s] <= point; });
  }

  ATOMATTN_HD int64_t even_cut(int segment) const {
    const int round = segment / strategy.round_segments;
    const int64_t length = workspace.work_before[num_requests].narrow_length;
    if (round == strategy.rounds) return length;
    const int64_t begin = int64_t(double(length) * before_round(round, strategy.rounds));
    const int64_t end = int64_t(double(length) * before_round(round + 1, strategy.rounds));
    return begin +
           int64_t(double(end - begin) * (float(segment - round * strategy.round_segments) / strategy.round_segments));
  }

  // Where a segment starts. A cut near the end of a unit moves there, which saves a merge.
  ATOMATTN_HD int64_t cut(int segment) const {
    const int64_t point = even_cut(segment);
    if (segment == 0 || segment == num_segments()) return point;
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
  template <class Emit>
  ATOMATTN_HD void emit_lanes(const Unit& unit, int segment, int place, Emit emit) const {
    const Request& request = workspace.requests[unit.request];
    const Interval keys = Band::of(params).visible(request, 0, request.num_tokens - 1);
    const int first_segment = segment_at(unit.begin), lanes = params.head_lanes;
    Atom atom{request};
    atom.num_rows = int16_t(request.num_tokens * params.h_h_k_ratio);
    atom.key_begin = key_at(unit, keys, workspace.cuts[segment]);
    atom.key_end = key_at(unit, keys, workspace.cuts[segment + 1]);
    atom.part = segment - first_segment;
    atom.num_parts = segment_at(unit.end - 1) - first_segment + 1;
    const bool goes_on = unit.end < workspace.cuts[segment + 1];
    const int next = unit_place(unit) + lanes;
    for (int lane = 0; lane < lanes; ++lane) {
      atom.kv_head = int16_t(unit.index * lanes + lane);
      // Two split units share at most one segment, so doubling keeps their rows apart.
      atom.first_partial = (2 * first_segment * lanes + lane * atom.num_parts) * workspace.narrow_partial_stride;
      atom.next = goes_on ? next + lane : kNoAtom;
      emit(place + lane, atom);
    }
  }

  // Every atom starts at a cut or at the start of a unit. The indices run over the cuts, and then over the units.
  template <class Emit>
  ATOMATTN_HD void emit_atoms(int index, Emit emit) const {
    const bool at_cut = index < num_segments();
    const Unit unit = at_cut ? unit_at(workspace.cuts[index]) : nth_unit(index - num_segments());
    const int segment = at_cut ? index : segment_at(unit.begin);
    if (at_cut || workspace.cuts[segment] != unit.begin)
      emit_lanes(unit, segment, at_cut ? segment_place(segment) : unit_place(unit), emit);
  }
};

}  // namespace atomattn::plan
