// The planner: per-element functions between scans. A team runs them, on the GPU or on the host.
//
//   team.for_each(n, f)       calls f(0) ... f(n - 1) in any order
//   team.start(n, f)          does the same beside the next of the other steps, or team.wait()
//   team.any(n, f)            is for_each, and tells whether any call returned true
//   team.scan(n, f, before)   sets before[i] to the sum of f(0) ... f(i - 1), for every i up to and including n
//
// Inside those functions, ints that several of them change take these atomic steps:
//
//   team.add(x, n)            returns the old value
//   team.lower(x, n)          and team.raise(x, n)
//   team.claim(x, n)          sets x to n if it is kNone, and returns x
//   team.peek(x)
//
// team.store(place, atom) is an assignment that suits the team's memory.
#pragma once

#include "atomattn/plan/narrow.h"
#include "atomattn/plan/prefixes.h"
#include "atomattn/plan/strategy.h"
#include "atomattn/plan/token_keys.h"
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

// For an atom of one request.
template <class Team>
ATOMATTN_HD void write_atom(Team& team, const PlanParams& params, const Workspace& workspace, int place,
                            const Atom& atom) {
  team.store(workspace.atoms[place], atom);
  if (atom.part > 0) return;
  if (atom.num_parts > 1 && params.fixed_parts == 0) {
    auto* counters = reinterpret_cast<FourCounters*>(workspace.arrivals + atom.first_partial);
    ATOMATTN_NO_UNROLL
    for (int row = 0; row < atom.num_rows; row += 4) *counters++ = {};
  }
  if (atom.kv_head == 0) {
    const int last = (atom.first_row + atom.num_rows - 1) / params.h_h_k_ratio;
    fill_ones(workspace.covered + atom.request.first_token + atom.first_row / params.h_h_k_ratio,
              workspace.covered + atom.request.first_token + last + 1);
  }
}

// Describes the batch's requests, and tells whether they differ from those of the last batch.
template <class Team>
ATOMATTN_HD bool describe_all(Team& team, const Context& c) {
  const bool compares = c.batch.may_repeat;
  const bool differs = team.any(c.batch.num_requests, [&](int index) {
    const Request request = describe(c.params, c.batch, index);
    const bool is_same = compares && request == c.workspace.last_requests[index];
    c.requests[index] = {c.workspace.last_requests[index] = request};
    return !is_same;
  });
  return differs || !compares || c.workspace.last_batch->num_requests != c.batch.num_requests;
}

template <class Team>
ATOMATTN_HD void make_plan(Team& team, const Context& c) {
  const PlanParams& params = c.params;
  const Workspace& workspace = c.workspace;
  const auto emit = [&](int place, const Atom& atom) { write_atom(team, params, workspace, place, atom); };

  const bool differs = describe_all(team, c);
  if (params.has_token_keys()) TokenKeys<Team>(team, c).prepare();
  SharedAtoms shared{c, find_prefixes(team, c)};
  const bool shares = shared.num_nodes > 0, is_plain = !shares && !params.has_token_keys();
  if (!differs && is_plain && workspace.last_batch->is_plain) return;

  team.start(divide_up(params.max_tokens, 8), [&](int i) { reinterpret_cast<uint64_t*>(workspace.covered)[i] = 0; });
  team.start(kMaxWideParts, [&](int i) { c.totals->options[i].atoms = 0; });
  const auto measure = [&](int index) {
    if (c.requests[index].num_tokens == 0) return Work{};
    return c.is_narrow(c.requests[index]) ? narrow_work(c, index, shares ? shared.keys_of(index) : 0)
                                          : wide_work(c, index);
  };
  team.scan(c.batch.num_requests, measure, c.work_before);

  if (shares) shared.choose_parts(team);
  const int shared_atoms = shares ? shared.total().atoms : 0;
  const int free_rows = (shares ? shared.first_partial() : workspace.partial_rows) - workspace.first_wide_partial;
  const int max_partials = lesser(workspace.max_wide_partials, free_rows / params.tile_rows);
  choose_strategy(team, c, shares ? shared.total() : SharedWork{}, max_partials);
  const Strategy& strategy = c.totals->strategy;

  // The atoms that start the launch come first: narrow ones, then shared ones, and then the other wide ones.
  const int narrow_ctas = strategy.starting_segments() * params.head_lanes;
  NarrowLine line{c, strategy};
  line.start_cutting(team);
  if (shares) shared.emit(team, narrow_ctas);
  int wide_end = narrow_ctas + shared_atoms;
  if (c.all_work().wide_units > 0) {
    const WideAtoms wide{c, greater(1, params.num_sm - narrow_ctas)};
    wide_end += wide.emit(team, max_partials, [&](int place, const Atom& atom) { emit(wide_end + place, atom); });
  }
  line.num_wide_atoms = wide_end - narrow_ctas;
  team.wait();
  line.emit(team, emit);

  team.start(1, [&](int) {
    const int num_ctas = lesser(wide_end, params.num_sm), queue_end = line.segment_place(strategy.num_segments());
    *workspace.schedule = {num_ctas, narrow_ctas, {wide_end, queue_end, 0}, {num_ctas, wide_end, 0}};
    *workspace.last_batch = {c.batch.num_requests, is_plain};
  });
}

}  // namespace atomattn::plan
