// Merges the partial results of a row whose keys were split. A warp works on whole rows.
#pragma once

#include "atomattn/core/rows.cuh"
#include "atomattn/core/softmax.cuh"

namespace atomattn {

// A row's weighted sum of values, not yet normalized. A lane holds two columns out of every 64.
template <int kDv>
struct PartialRow {
  static constexpr int kPairs = kDv / 64;

  RowStats stats;
  float2 pairs[kPairs];

  static CUTE_DEVICE PartialRow empty() { return {RowStats::empty()}; }

  static CUTE_DEVICE int column(int pair) { return 64 * pair + 2 * lane_id(); }

  template <int kCount>
  CUTE_DEVICE void absorb(const PartialRow (&parts)[kCount]) {
    float base = stats.base;
    CUTE_UNROLL
    for (const PartialRow& part : parts) base = fmaxf(base, part.stats.base);
    PartialRow merged{{base, 0}};
    merged.add(*this);
    CUTE_UNROLL
    for (const PartialRow& part : parts) merged.add(part);
    *this = merged;
  }

  // Past L1, which may hold these rows from before another SM wrote them.
  static CUTE_DEVICE PartialRow load_partial(const ForwardParams& params, int partial, int first_column) {
    const float2 stats = __ldcg(reinterpret_cast<const float2*>(params.partial_stats) + partial);
    PartialRow row{{stats.x, stats.y}};
    CUTE_UNROLL
    for (int i = 0; i < kPairs; ++i) row.pairs[i] = __ldcg(pair_at(params, partial, first_column) + 32 * i);
    return row;
  }

  CUTE_DEVICE void store_partial(const ForwardParams& params, int partial) const {
    if (lane_id() == 0) stats_at(params, partial) = stats;
    CUTE_UNROLL
    for (int i = 0; i < kPairs; ++i) *pair_at(params, partial, column(i)) = pairs[i];
  }

  template <class Element>
  CUTE_DEVICE void store_output(const ForwardArgs& params, const RowPlace& place) const {
    if (!place.exists) return;
    const auto [factor, lse] = finish_row(params, stats, place.head);
    if (lane_id() == 0) place.store_lse(params, lse);
    CUTE_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      const uint32_t pair = pack<Element>(pairs[i].x * factor, pairs[i].y * factor);
      if (column(i) < params.dv) *reinterpret_cast<uint32_t*>(place.out<Element>(params) + column(i)) = pair;
    }
  }

  static CUTE_DEVICE float2* pair_at(const ForwardParams& params, int partial, int column) {
    return reinterpret_cast<float2*>(params.oaccum_ptr + partial * kDv + column);
  }

  static CUTE_DEVICE RowStats& stats_at(const ForwardParams& params, int partial) {
    return reinterpret_cast<RowStats*>(params.partial_stats)[partial];
  }

 private:
  CUTE_DEVICE void add(const PartialRow& part) {
    const float weight = fast_exp2(part.stats.base - stats.base);
    stats.sum = fmaf(weight, part.stats.sum, stats.sum);
    CUTE_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      pairs[i] = {fmaf(weight, part.pairs[i].x, pairs[i].x), fmaf(weight, part.pairs[i].y, pairs[i].y)};
    }
  }
};

CUTE_DEVICE int partial_of(const Atom& atom, int part, int row) {
  return atom.first_partial + part * atom.num_rows + row;
}

// Publishes what this warp has stored, and tells whether every other part has arrived too. A __syncwarp goes before and
// after. The counter wraps to 0 with the last arrival, ready for the next launch.
CUTE_DEVICE bool arrive(uint32_t* counter, uint32_t num_parts) {
  uint32_t before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(num_parts - 1)
               : "memory");
  return before == num_parts - 1;
}

// The same warp of each of an atom's parts has the same rows, so it counts for all of them.
CUTE_DEVICE bool arrive_last(const ForwardParams& params, const Atom& atom, int warp) {
  __syncwarp();
  const bool is_last = lane_id() == 0 && arrive(params.arrivals + atom.first_partial + warp, atom.num_parts);
  __syncwarp();
  return uniform(is_last);
}

// The scratch rows of one row's parts.
struct RowParts {
  int first, stride, count;
};

// Loads go out kParts parts at a time, to share their latency. The order is fixed, so the bits do not depend on which
// part came last. With kOneByOne they do not depend on kParts either.
template <int kParts, bool kOneByOne, int kDv, int kRows>
CUTE_DEVICE void merge_parts(const ForwardParams& params, const RowParts (&rows)[kRows],
                             PartialRow<kDv> (&merged)[kRows]) {
  using Row = PartialRow<kDv>;
  int most_parts = rows[0].count;
  CUTE_UNROLL
  for (int r = 0; r < kRows; ++r) merged[r] = Row::empty(), most_parts = max(most_parts, rows[r].count);
  const int column = Row::column(0);
  CUTE_NO_UNROLL
  for (int first_part = 0; first_part < most_parts; first_part += kParts) {
    // Past the last part, that one is read again and given no weight. A branch would hold up the loads.
    Row parts[kRows][kParts];
    CUTE_UNROLL
    for (int i = 0; i < kRows * kParts; ++i) {
      const RowParts& row = rows[i / kParts];
      const int part = min(first_part + i % kParts, row.count - 1);
      parts[i / kParts][i % kParts] = Row::load_partial(params, row.first + part * row.stride, column);
    }
    CUTE_UNROLL
    for (int i = 0; i < kRows * kParts; ++i) {
      Row& part = parts[i / kParts][i % kParts];
      if (first_part + i % kParts >= rows[i / kParts].count) part.stats.base = -INFINITY;
      if constexpr (kOneByOne) merged[i / kParts].absorb({part});
    }
    if constexpr (!kOneByOne) {
      CUTE_UNROLL
      for (int r = 0; r < kRows; ++r) merged[r].absorb(parts[r]);
    }
  }
}

// Merges an atom's parts for kRows rows from `first_row` on. Rows past its end stand in for its last.
template <int kParts, int kDv, int kRows>
CUTE_DEVICE void merge_atom_rows(const ForwardParams& params, const Atom& atom, int first_row,
                                 PartialRow<kDv> (&merged)[kRows]) {
  const int first_partial = atom.first_partial, num_rows = atom.num_rows, num_parts = atom.num_parts;
  RowParts rows[kRows];
  CUTE_UNROLL
  for (int r = 0; r < kRows; ++r)
    rows[r] = RowParts{first_partial + min(first_row + r, num_rows - 1), num_rows, num_parts};
  merge_parts<kParts, false>(params, rows, merged);
}

// A row of an atom with sharers, one for each lane. Its parts come from atoms of both kinds, which hold different rows
// beside it, so it has a counter of its own.
struct SharedRow {
  RowPlace place;
  int first_partial, num_parts;

  CUTE_DEVICE SharedRow(const ForwardArgs& args, const Atom& atom, int row, const Sharer& sharer)
      : place(place_of(args, atom, row, sharer.token)),
        first_partial(sharer.first_partial + place.head),
        num_parts(sharer.num_parts) {}

  // Returns the lanes whose rows are now complete.
  CUTE_DEVICE uint32_t arrive_if(const ForwardParams& params, bool has_stored) const {
    __syncwarp();
    const bool is_last = has_stored && arrive(params.arrivals + first_partial, num_parts);
    __syncwarp();
    return __ballot_sync(kAllLanes, is_last);
  }

  // Merges the rows of those lanes into the output, kRows at a time.
  template <class Element, int kDv, int kRows, int kParts>
  CUTE_DEVICE void merge(const ForwardArgs& args, uint32_t lanes) const {
    CUTE_NO_UNROLL
    while (lanes) {
      int owners[kRows];
      RowParts rows[kRows];
      CUTE_UNROLL
      for (int r = 0; r < kRows; ++r, lanes &= lanes - 1) {
        owners[r] = r == 0 || lanes ? __ffs(lanes) - 1 : owners[0];
        rows[r] = {from_lane(first_partial, owners[r]), args.h, from_lane(num_parts, owners[r])};
      }
      PartialRow<kDv> merged[kRows];
      merge_parts<kParts, true>(args, rows, merged);
      CUTE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const int token = from_lane(place.token, owners[r]), head = from_lane(place.head, owners[r]);
        merged[r].template store_output<Element>(args, {0, token, head, token < args.total_q});
      }
    }
  }
};

}  // namespace atomattn
