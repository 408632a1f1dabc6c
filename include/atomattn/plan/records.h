// What the planner keeps while it works. No kernel reads any of it.
#pragma once

#include "atomattn/plan/row_tiles.h"

namespace atomattn::plan {

inline constexpr int kMaxRounds = 7;       // of narrow segments
inline constexpr int kRanks = 1535;        // buckets of the sort that orders wide atoms
inline constexpr int kMaxWideParts = 64;   // that the cost model considers
inline constexpr int kSlotsPerLeader = 4;  // in the hash table that groups requests

struct PlannedRequest : Request {
  Reach reach;
  Interval narrow_keys;  // those that it sees and does not share
  int32_t longest_wide;  // key tiles
  int32_t first_sharer = kNone;
};

// The work in a run of requests. Requests are summed with a scan, so each knows the work before it.
struct Work {
  int64_t narrow_length;  // narrow requests, laid end to end: keys, plus a fixed cost for each atom
  int64_t wide_units;     // row tiles times KV heads
  float wide_cost;        // in key tiles
  int32_t narrow_requests;
  int32_t longest_narrow;  // keys
  int32_t longest_wide;    // key tiles

  ATOMATTN_HD friend Work operator+(const Work& a, const Work& b) {
    return {a.narrow_length + b.narrow_length,
            a.wide_units + b.wide_units,
            a.wide_cost + b.wide_cost,
            a.narrow_requests + b.narrow_requests,
            greater(a.longest_narrow, b.longest_narrow),
            greater(a.longest_wide, b.longest_wide)};
  }
};

// The wide atoms of a run of requests for each KV head, and those among them that write partial results.
struct WideCount {
  int32_t pieces, partial_pieces;

  ATOMATTN_HD friend WideCount operator+(const WideCount& a, const WideCount& b) {
    return {a.pieces + b.pieces, a.partial_pieces + b.partial_pieces};
  }
};

// One way to split wide work, and the launch's time with it.
struct WideOption {
  int atoms;  // first all that it makes, and then those of them that can run at once
  int limit, ctas;
  float microseconds;
};

// How the SMs are shared between the two kinds of work, and how finely each kind is cut.
struct Strategy {
  int wide_limit;  // the most key tiles in a wide atom

  // Narrow work goes in rounds of equal segments, each of which has a CTA for every head lane. The first round starts
  // the launch, and the others wait in the queue.
  int rounds;
  int segments_before[kMaxRounds + 1];
  float share_before[kMaxRounds + 1];

  ATOMATTN_HD int starting_segments() const { return segments_before[1]; }
  ATOMATTN_HD int num_segments() const { return segments_before[rounds]; }

  ATOMATTN_HD float share_before_segment(int segment) const {
    int round = 0;
    while (segments_before[round + 1] <= segment) ++round;
    const float done = float(segment - segments_before[round]) / (segments_before[round + 1] - segments_before[round]);
    return share_before[round] + done * (share_before[round + 1] - share_before[round]);
  }

  ATOMATTN_HD void add_round(int segments, float share_after) {
    segments_before[rounds + 1] = num_segments() + segments;
    share_before[++rounds] = share_after;
  }
};

// A request in the search for shared prefixes. Lengths count columns of the block table.
struct Searcher {
  uint32_t page;   // at the column that is being probed
  int32_t group;   // the leader that it has followed so far
  int32_t agreed;  // how far that group's pages are the same
  int32_t limit;   // how far it may share; 0 once it has left the search
  int32_t node;    // the deepest that it belongs to
  int32_t leader;  // of those in its group that have the same page

  // A leader gathers these from its followers and itself,
  int32_t end, num_requests, num_tokens;
  // and tells them these.
  int32_t next_agreed, next_node;
};

// Keys that several requests share.
struct Node {
  int32_t parent, leader;
  Interval keys;
  int32_t num_requests, num_tokens;
  int32_t parts, listed_tokens;
};

// The work in a run of nodes. Their order varies from run to run, so only integers add up to the same plan each time.
struct SharedWork {
  int64_t steps;             // key tiles, in all atoms
  int64_t cost_ns, gain_ns;  // of one SM
  int32_t atoms, sharers;
  int32_t slots;    // for partial results, each with a row for every query head
  int32_t longest;  // key tiles

  ATOMATTN_HD friend SharedWork operator+(const SharedWork& a, const SharedWork& b) {
    return {a.steps + b.steps,     a.cost_ns + b.cost_ns, a.gain_ns + b.gain_ns,        a.atoms + b.atoms,
            a.sharers + b.sharers, a.slots + b.slots,     greater(a.longest, b.longest)};
  }
};

struct Totals {
  Strategy strategy;
  WideOption options[kMaxWideParts];
  int32_t num_nodes, used_slots;
};

// The planner's arrays, which may lie in shared memory.
struct Records {
  Totals* totals;
  PlannedRequest* requests;
  Work* work_before;
  WideCount* wide_before;
  int32_t* ranks;
  int64_t* cuts;

  int64_t* queries_before;

  Searcher* searchers;
  int32_t* leaders;  // a hash table
  Node* nodes;
  SharedWork* shared_before;

  // Returns their size.
  ATOMATTN_HD size_t place(char* start, int num_requests, int max_segments, bool has_token_keys, bool can_share) {
    size_t bytes = 0;
    const auto take = [&]<class T>(T*& array, size_t count) {
      array = reinterpret_cast<T*>(start + bytes);
      bytes += round_up(count * sizeof(T), 8);
    };
    const size_t sums = num_requests + 1, sharers = can_share * sums;
    take(totals, 1), take(ranks, kRanks + 1), take(cuts, max_segments + 1);
    take(requests, num_requests), take(work_before, sums), take(wide_before, sums);
    take(queries_before, has_token_keys * sums);
    take(searchers, sharers), take(leaders, kSlotsPerLeader * sharers), take(nodes, sharers),
        take(shared_before, sharers);
    return bytes;
  }
};

}  // namespace atomattn::plan
