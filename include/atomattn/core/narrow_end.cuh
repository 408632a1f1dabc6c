// The end of a narrow atom: its warps meet in shared memory, and then its rows meet their other parts, if any.
#pragma once

#include "atomattn/core/merge.cuh"
#include "atomattn/core/narrow.cuh"

namespace atomattn {

// Where the warps meet. The values may overlay a tile that is no longer needed.
template <int kDv, int kWarps>
struct NarrowExchange {
  using Values = float[kWarps][8][kDv];
  using Stats = RowStats[kWarps][8];

  Values& values;
  Stats& stats;

  // Rows that a warp writes together land in different banks. Pairs of rows and runs of 32 columns keep their distance.
  CUTE_DEVICE float* at(int warp, unsigned row, int column) const { return &values[warp][row][column ^ row / 2 * 8]; }

  // A row, from the kMembers warps that worked on it. Each group of warps counts for 8 rows.
  template <int kMembers>
  CUTE_DEVICE PartialRow<kDv> combine(unsigned row) const {
    using Share = RowShare<kDv, 32>;
    const auto warp_of = [&](int member) { return row / 8 + member * (kWarps / kMembers); };
    const unsigned column = Share::first_column();
    PartialRow<kDv> total;
    CUTE_UNROLL
    for (int member = 0; member < kMembers; ++member)
      total.stats.base = fmaxf(total.stats.base, stats[warp_of(member)][row % 8].base);
    CUTE_UNROLL
    for (int member = 0; member < kMembers; ++member) {
      const RowStats own = stats[warp_of(member)][row % 8];
      const float weight = fast_exp2(own.base - total.stats.base);
      const auto* source = reinterpret_cast<typename Share::Run*>(at(warp_of(member), row % 8, column));
      Share share;
      CUTE_UNROLL
      for (int run = 0; run < Share::kRuns; ++run) share.runs[run] = source[32 * run];
      total.stats.sum = fmaf(weight, own.sum, total.stats.sum);
      total.values.add(weight, share);
    }
    return total;
  }
};

// The atom's warps take its rows in turn, and lane r knows where row r goes. A row may meet twice: first with
// the other parts of its request's own keys, and then, as their last part, with those of the keys that it shares.
template <class Element, int kDv, int kWarps>
class NarrowEnd {
 public:
  // Made when the atom starts, which hides the load.
  CUTE_DEVICE NarrowEnd(const ForwardArgs& args, const Atom& atom, const NarrowTeams<kWarps>& teams, int warp)
      : args_(args),
        atom_(atom),
        teams_(teams),
        warp_(warp),
        sharer_(atom.has_sharers() ? sharer_of(args, atom, lane_id()) : Sharer{}),
        outputs_(args, place_of(args, atom, lane_id())) {}

  // Once all warps have published.
  CUTE_DEVICE void combine_warps(const NarrowExchange<kDv, kWarps>& exchange) const {
    const int num_rows = uniform(atom_.num_rows), row_groups = teams_.row_groups;
    const bool is_final = !is_split() && !has_sharers();
    const int partial = is_split() ? split_parts().first + atom_.part : shared_partial();
    CUTE_NO_UNROLL
    for (int row = teams_.rank(warp_); row < num_rows; row += teams_.size()) {
      store(row, is_final, partial,
            row_groups == 1   ? exchange.template combine<kWarps>(row)
            : row_groups == 2 ? exchange.template combine<kWarps / 2>(row + 8 * (warp_ & teams_.is_solo))
                              : exchange.template combine<kWarps / 4>(row));
    }
  }

  // `is_idle()` tells whether the CTA has no further atom.
  template <class IsIdle>
  CUTE_DEVICE void meet_other_parts(IsIdle is_idle) const {
    if (teams_.rank(warp_) >= uniform(atom_.num_rows) || !(is_split() || has_sharers())) return;
    bool has_stored = (lane_id() & (teams_.size() - 1)) == teams_.rank(warp_) && lane_id() < atom_.num_rows;
    CUTE_NO_UNROLL
    for (bool is_own = is_split();; is_own = false) {
      const RowParts parts = is_own ? split_parts() : shared_parts();
      // One SM merges up to 8 rows as soon as several would.
      const bool waits =
          is_own && uniform(atom_.num_rows) > 8 && is_idle() && parts.is_owned_by(args_, outputs_.place, atom_.part);
      has_stored = parts.arrive(args_, has_stored, waits);
      const bool is_final = !is_own || !has_sharers();
      parts.merge<kDv>(args_, has_stored,
                       [&](int row, const auto& result) { store(row, is_final, shared_partial(), result); });
      if (is_final) break;
    }
  }

 private:
  CUTE_DEVICE bool is_split() const { return uniform(atom_.num_parts) > 1; }
  CUTE_DEVICE bool has_sharers() const { return uniform(atom_.has_sharers()); }
  CUTE_DEVICE RowParts split_parts() const { return {atom_.first_partial, atom_.num_parts, lane_id()}; }
  CUTE_DEVICE RowParts shared_parts() const { return {sharer_.first_partial, sharer_.num_parts, outputs_.place.head}; }
  CUTE_DEVICE int shared_partial() const { return shared_parts().first + sharer_.num_parts - 1; }

  // Into the output, or else into the row's `partial`.
  template <class Result>
  CUTE_DEVICE void store(int row, bool is_final, int partial, const Result& result) const {
    is_final ? outputs_.store(args_, atom_, row, result) : result.store(args_, from_lane(partial, row));
  }

  const ForwardArgs& args_;
  const Atom& atom_;
  const NarrowTeams<kWarps> teams_;
  const int warp_;
  const Sharer sharer_;
  const RowOutputs<Element> outputs_;
};

}  // namespace atomattn
