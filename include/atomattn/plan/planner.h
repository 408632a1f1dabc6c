// The planner: per-element functions between scans. A team runs them, on the GPU or on the host.
//
//   team.for_each(n, f)       calls f(0) ... f(n - 1) in any order
//   team.scan(n, f, before)   sets before[i] to the sum of f(0) ... f(i - 1), for every i up to and including n
//   team.increment(counter)   returns the counter's old value
//   team.ranks                kRanks + 1 counters
#pragma once

#include "atomattn/plan/narrow.h"
#include "atomattn/plan/requests.h"
#include "atomattn/plan/wide.h"

namespace atomattn::plan {

ATOMATTN_HD void fill_ones(uint8_t* begin, uint8_t* end) {
  while (begin < end) {
    const bool is_word = reinterpret_cast<uintptr_t>(begin) % 8 == 0 && begin + 8 <= end;
    if (is_word) {
      *reinterpret_cast<uint64_t*>(begin) = 0x0101010101010101;
    } else {
      *begin = 1;
    }
    begin += is_word ? 8 : 1;
  }
}

ATOMATTN_HD void write_atom(const PlanParams& params, const Workspace& workspace, int place, const Atom& atom) {
  workspace.atoms[place] = atom;
  if (atom.part > 0) return;
  if (atom.num_parts > 1 && params.fixed_parts == 0) {
    for (int warp = 0; warp < kMaxMathWarps; ++warp) workspace.arrivals[atom.first_partial + warp] = 0;
  }
  if (atom.kv_head == 0) {
    const int last = (atom.first_row + atom.num_rows - 1) / params.h_h_k_ratio;
    fill_ones(workspace.covered + atom.request.first_token + atom.first_row / params.h_h_k_ratio,
              workspace.covered + atom.request.first_token + last + 1);
  }
}

#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Team>
ATOMATTN_HD void make_plan(Team& team, const PlanParams& params, const Workspace& workspace, const Batch& batch) {
  const int num_requests = batch.num_requests;
  const auto emit = [&](int place, const Atom& atom) { write_atom(params, workspace, place, atom); };

  team.for_each(divide_up(params.max_tokens, 8), [&](int i) { reinterpret_cast<uint64_t*>(workspace.covered)[i] = 0; });
  const auto measure = [&](int index) {
    const Request request = workspace.requests[index] = describe(params, batch, index);
    const int rows = request.num_tokens * params.h_h_k_ratio;
    return rows == 0                                        ? Work{}
           : rows <= kNarrowRows && params.fixed_parts == 0 ? narrow_work(params, request)
                                                            : wide_work(params, request);
  };
  team.scan(num_requests, measure, workspace.work_before);
  const Work work = workspace.work_before[num_requests];
  const Strategy strategy = choose_strategy(params, workspace, work);

  const int narrow_ctas = strategy.round_segments * params.head_lanes;

  int num_wide = 0;
  if (work.wide_units > 0) {
    // Split less until the partial results fit. Unsplit atoms always do.
    for (int limit = strategy.wide_limit;; limit += 1 + limit / 8) {
      team.scan(num_requests, [&](int i) { return count_wide(params, workspace, i, limit); }, workspace.wide_before);
      if (int64_t(workspace.wide_before[num_requests].partial_pieces) * params.h_k <= workspace.max_wide_partials)
        break;
    }
    const int num_pieces = workspace.wide_before[num_requests].pieces;
    num_wide = num_pieces * params.h_k;

    // A counting sort by rank.
    const WideAtoms wide{params, workspace, num_requests, greater(1, params.num_sm - narrow_ctas)};
    team.for_each(kRanks, [&](int rank) { team.ranks[rank] = 0; });
    // One copy of the code, so that both passes round a rank alike.
    ATOMATTN_NO_UNROLL
    for (int writes = 0; writes < 2; ++writes) {
      if (writes) team.scan(kRanks, [&](int rank) { return team.ranks[rank]; }, team.ranks);
      team.for_each(num_pieces, [&](int piece) {
        wide.for_each_head(piece, [&](const Atom& atom, int rank) {
          const int place = team.increment(team.ranks[rank]);
          if (writes) emit(narrow_ctas + place, atom);
        });
      });
    }
  }

  const NarrowLine line{params, workspace, strategy, num_requests, num_wide};
  const int num_segments = line.num_segments();
  if (num_segments > 0) {
    team.for_each(num_segments + 1, [&](int segment) { workspace.cuts[segment] = line.cut(segment); });
    team.for_each(num_segments + line.num_units(), [&](int index) { line.emit_atoms(index, emit); });
  }

  team.for_each(1, [&](int) {
    const int wide_end = narrow_ctas + num_wide, num_ctas = lesser(wide_end, params.num_sm);
    *workspace.schedule = {
        num_ctas, narrow_ctas, {wide_end, num_wide + num_segments * params.head_lanes, 0}, {num_ctas, wide_end, 0}};
  });
}

}  // namespace atomattn::plan
