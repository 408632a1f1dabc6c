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
    stats.sum += weight * part.stats.sum;
    CUTE_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      pairs[i].x += weight * part.pairs[i].x;
      pairs[i].y += weight * part.pairs[i].y;
    }
  }
};

CUTE_DEVICE int partial_of(const Atom& atom, int part, int row) {
  return atom.first_partial + part * atom.num_rows + row;
}

// Publishes what this warp has stored, and tells whether the same warp of every other part has done so too.
// The counter wraps to 0 with the last arrival, ready for the next launch.
CUTE_DEVICE bool arrive_last(const ForwardParams& params, const Atom& atom, int warp) {
  const uint32_t last = atom.num_parts - 1;
  uint32_t before = 0;
  __syncwarp();
  if (lane_id() == 0) {
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(params.arrivals + atom.first_partial + warp), "r"(last)
                 : "memory");
  }
  __syncwarp();
  return uniform(before) == last;
}

// Merges kRows rows from `first_row` on into the output. Loads go out kParts parts at a time, to share their latency.
// The order is fixed, so the bits do not depend on which part came last.
template <class Element, int kDv, int kRows, int kParts>
CUTE_DEVICE void merge_parts(const ForwardArgs& args, const Atom& atom, int first_row) {
  using Row = PartialRow<kDv>;
  Row merged[kRows];
  CUTE_UNROLL
  for (Row& row : merged) row = Row::empty();
  const int first_partial = atom.first_partial, num_rows = atom.num_rows, num_parts = atom.num_parts,
            column = Row::column(0);
  CUTE_NO_UNROLL
  for (int first_part = 0; first_part < num_parts; first_part += kParts) {
    // Past the last row or part, that one is read again and given no weight. A branch would hold up the loads.
    Row parts[kRows][kParts];
    CUTE_UNROLL
    for (int i = 0; i < kRows * kParts; ++i) {
      const int row = min(first_row + i / kParts, num_rows - 1), part = first_part + i % kParts;
      parts[i / kParts][i % kParts] =
          Row::load_partial(args, first_partial + min(part, num_parts - 1) * num_rows + row, column);
    }
    CUTE_UNROLL
    for (int i = 0; i < kRows * kParts; ++i) {
      if (first_part + i % kParts >= num_parts) parts[i / kParts][i % kParts].stats.base = -INFINITY;
    }
    CUTE_UNROLL
    for (int r = 0; r < kRows; ++r) merged[r].absorb(parts[r]);
  }
  CUTE_UNROLL
  for (int r = 0; r < kRows; ++r) merged[r].template store_output<Element>(args, place_of(args, atom, first_row + r));
}

}  // namespace atomattn
