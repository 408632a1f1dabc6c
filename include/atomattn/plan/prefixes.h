// Finds the tree of prefixes that narrow requests share in the block table, one level at a time.
//
// All requests start as one group. A level probes each table row a little past the columns that its group agrees on.
// Those that hold the same page there form a new group, and compare their rows with its leader's to see how far they
// agree. Which of them leads is left to chance, but the tree does not depend on it.
#pragma once

#include "atomattn/plan/requests.h"
#include "atomattn/plan/shared.h"

namespace atomattn::plan {

inline constexpr int kMaxLevels = 4;
inline constexpr int kMaxSearchers = 1 << 16;
inline constexpr int kBlockLanes = 16, kBlockColumns = 256;  // lanes that compare a block of a row together

template <class Team>
class PrefixSearch {
 public:
  // Looks among the first `count` requests.
  ATOMATTN_HD PrefixSearch(Team& team, const Context& c, int count)
      : team_(team), c_(c), count_(count), least_columns_(divide_up(kLeastSharedKeys, c.params.page_size)) {}

  // Returns the number of nodes.
  ATOMATTN_HD int run() {
    int block_bits = 0;  // a row has a power of two of blocks compared at once
    while (kBlockLanes * count_ << (block_bits + 1) <= Team::kThreads) ++block_bits;

    ATOMATTN_NO_UNROLL
    for (int level = 0;; ++level) {
      team_.for_each(c_.batch.num_requests, [&](int i) { probe(i, level); });
      if (!team_.any(count_, [&](int i) { return join_group(i); })) return c_.totals->num_nodes;
      team_.for_each(kBlockLanes * count_ << block_bits, [&](unsigned i) {
        const int block = i / kBlockLanes, blocks = 1 << block_bits;
        compare(block >> block_bits, (block & (blocks - 1)) * kBlockColumns + i % kBlockLanes, blocks * kBlockColumns);
      });
      team_.for_each(count_, [&](int i) { conclude(i); });
    }
  }

 private:
  // Only whole pages of old keys that every token sees. So shared atoms need no band.
  ATOMATTN_HD int sharable_columns(const Request& request) const {
    const int last = request.num_tokens - 1;
    if (last < 0 || !c_.is_narrow(request) || Band::of(c_.params).visible(request, last, last).begin > 0) return 0;
    return greater(request.first_position, 0) / c_.params.page_size;
  }

  ATOMATTN_HD void probe(int index, int level) const {
    Searcher& own = c_.searchers[index];
    if (level == 0) {
      own = {.limit = index < count_ ? sharable_columns(c_.requests[index]) : 0, .node = kNone};
      if (index == 0) c_.totals->num_nodes = c_.totals->used_slots = 0;
    } else if (own.limit > 0) {
      own.group = own.leader;
      own.agreed = c_.searchers[own.leader].next_agreed;
      own.node = c_.searchers[own.leader].next_node;
    }
    for (int i = 0; i < kSlotsPerLeader; ++i) c_.leaders[i * c_.batch.num_requests + index] = kNone;

    const int column = own.agreed + least_columns_ - 1;
    if (level == kMaxLevels || column >= own.limit) own.limit = 0;
    if (own.limit == 0) return;
    own.page = page_at(c_.batch, index, column);
    own.end = own.limit, own.num_requests = 1, own.num_tokens = c_.requests[index].num_tokens;
  }

  // Tells whether the request has found another to follow.
  ATOMATTN_HD bool join_group(int index) const {
    Searcher& own = c_.searchers[index];
    if (own.limit == 0) return false;
    const uint32_t hash = (own.page + own.group * 0x01000193u) * 0x9E3779B1u;
    const uint32_t slots = kSlotsPerLeader * count_;
    for (uint32_t slot = uint64_t(hash) * slots >> 32;; slot = slot + 1 < slots ? slot + 1 : 0) {
      own.leader = team_.claim(c_.leaders[slot], index);
      if (own.leader == index) return false;
      Searcher& leader = c_.searchers[own.leader];
      if (leader.page != own.page || leader.group != own.group) continue;
      team_.lower(leader.end, own.limit);
      team_.add(leader.num_requests, 1);
      team_.add(leader.num_tokens, c_.requests[index].num_tokens);
      return true;
    }
  }

  // Ends the group at the first of a lane's columns where a follower differs from its leader.
  ATOMATTN_HD void compare(int index, int first, int step) const {
    const Searcher& own = c_.searchers[index];
    if (own.limit == 0 || own.leader == index) return;
    const IntVector& table = c_.batch.block_table;
    const int64_t own_row = index * c_.batch.block_table_row_stride;
    const int64_t leaders_row = own.leader * c_.batch.block_table_row_stride;
    int& end = c_.searchers[own.leader].end;

    ATOMATTN_NO_UNROLL
    for (int column = own.agreed + first, count; (count = team_.peek(end) - column) > 0; column += step) {
      // The usual table needs no arithmetic between its loads, and leaves the registers for more of them.
      const auto plain = [&](int64_t row, int i) { return (static_cast<const int32_t*>(table.ptr) + row + column)[i]; };
      const auto any = [&](int64_t row, int i) { return table.at_offset(row + (column + i) * table.stride); };
      team_.lower(
          end, column + (table.stride == 1 && !table.is_int64 ? first_difference<16>(count, own_row, leaders_row, plain)
                                                              : first_difference<4>(count, own_row, leaders_row, any)));
    }
  }

  // Looks at a lane's columns of a block, kAtOnce at a time, so that their loads share their latency.
  template <int kAtOnce, class PageAt>
  ATOMATTN_HD static int first_difference(int count, int64_t row, int64_t other_row, PageAt page_at) {
    constexpr int kNowhere = kMaxLength - 1;
    int found = kNowhere;
    ATOMATTN_NO_UNROLL
    for (int first = 0; first < kBlockColumns && first < count && found == kNowhere; first += kAtOnce * kBlockLanes) {
      decltype(page_at(0, 0)) pages[kAtOnce], other_pages[kAtOnce];
      ATOMATTN_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const int column = first + i * kBlockLanes;
        pages[i] = column < count ? page_at(row, column) : 0;
        other_pages[i] = column < count ? page_at(other_row, column) : 0;
      }
      ATOMATTN_UNROLL
      for (int i = kAtOnce - 1; i >= 0; --i) found = pages[i] != other_pages[i] ? first + i * kBlockLanes : found;
    }
    return found;
  }

  // A leader makes its group a node if that pays. If not, a deeper node may take over its keys.
  ATOMATTN_HD void conclude(int index) const {
    Searcher& own = c_.searchers[index];
    if (own.limit == 0 || own.leader != index) return;
    const bool goes_on = own.num_requests > 1 && own.end >= own.agreed + least_columns_;
    own.next_agreed = goes_on ? own.end : kMaxLength;
    own.next_node = own.node;
    if (!goes_on) return;
    const Interval keys{own.node == kNone ? 0 : c_.nodes[own.node].keys.end, own.end * c_.params.page_size};
    const Node node{own.node, index, keys, own.num_requests, own.num_tokens};
    if (NodeTiles(c_.params, node).gain_us() <= 0) return;
    own.next_node = team_.add(c_.totals->num_nodes, 1);
    c_.nodes[own.next_node] = node;
  }

  Team& team_;
  const Context& c_;
  const int count_, least_columns_;
};

// Returns the number of nodes, and leaves their work, uncut, in shared_before. Where that would not fit the workspace,
// the last requests do not share.
template <class Team>
ATOMATTN_HD int find_prefixes(Team& team, const Context& c) {
  if (!c.workspace.can_share()) return 0;
  ATOMATTN_NO_UNROLL
  for (int count = lesser(c.batch.num_requests, kMaxSearchers); count > 1; count = 3 * count / 4) {
    const int num_nodes = PrefixSearch<Team>(team, c, count).run();
    if (num_nodes == 0) break;
    const SharedAtoms uncut{c, num_nodes};
    if (uncut.count(team)) return uncut.pays() ? num_nodes : 0;
  }
  return 0;
}

}  // namespace atomattn::plan
