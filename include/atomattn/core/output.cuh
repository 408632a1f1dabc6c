// Writes the results of wide atoms, and of tokens that no atom covers.
#pragma once

#include "atomattn/core/merge.cuh"

namespace atomattn {

// Swaps words among the four lanes that share a row: word j of lane i goes to word i of lane j.
CUTE_DEVICE void transpose_among_four(uint32_t (&words)[4]) {
  CUTE_UNROLL
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool is_high = lane_id() & bit;
    CUTE_UNROLL
    for (int low = 0; low < 4; ++low) {
      if (low & bit) continue;
      const uint32_t received = __shfl_xor_sync(kAllLanes, is_high ? words[low] : words[low + bit], bit);
      words[low] = is_high ? received : words[low];
      words[low + bit] = is_high ? words[low + bit] : received;
    }
  }
}

// Stores one row of a RowsAsM accumulator times `factor`, 16 bytes a lane. A null `target` stores nothing.
template <class Element, class Row>
CUTE_DEVICE void store_row(const Row& row, float factor, Element* target, int num_columns) {
  CUTE_UNROLL
  for (int first = 0; first < size(row); first += 8) {
    uint32_t words[4];
    CUTE_UNROLL
    for (int j = 0; j < 4; ++j) words[j] = pack<Element>(row(first + 2 * j) * factor, row(first + 2 * j + 1) * factor);
    transpose_among_four(words);
    const int column = 4 * first + lane_id() % 4 * 8;
    if (target && column < num_columns) {
      *reinterpret_cast<uint4*>(target + column) = {words[0], words[1], words[2], words[3]};
    }
  }
}

// The functions below finish a warp's 16 rows of a wide atom, from `first_row` on.

// Stores the LSE, and returns what each row's weighted sum is multiplied by.
CUTE_DEVICE float2 finish_rows(const ForwardArgs& args, const Atom& atom, int first_row, const RowStats (&stats)[2]) {
  if (!args.softmax_lse_ptr && !args.varies_by_head)
    return {args.out_scale * stats[0].normalizer(), args.out_scale * stats[1].normalizer()};

  // Of the four lanes that share two rows, the even ones finish the first and the odd ones the second.
  const int lane = lane_id();
  const RowPlace place = place_of(args, atom, first_row + RowsAsM::row(lane % 2));
  const auto [factor, lse] = finish_row(args, lane % 2 ? stats[1] : stats[0], atom, place.head);
  if (lane % 4 < 2 && place.exists) place.store_lse(args, lse);
  return {__shfl_sync(kAllLanes, factor, lane & ~1), __shfl_sync(kAllLanes, factor, lane | 1)};
}

template <class Element, class Out>
CUTE_DEVICE void store_rows(const ForwardArgs& args, const Atom& atom, int first_row, const Out& out, float2 factors) {
  CUTE_UNROLL
  for (int r = 0; r < 2; ++r) {
    const RowPlace place = place_of(args, atom, first_row + RowsAsM::row(r));
    store_row(out(r, _), r ? factors.y : factors.x, place.exists ? place.out<Element>(args) : nullptr, args.dv);
  }
}

// `is_idle()` tells whether the CTA has no further atom.
template <class Element, int kDv, class Out, class IsIdle>
CUTE_DEVICE void store_part_and_merge(const ForwardArgs& args, const Atom& atom, int first_row, const Out& out,
                                      const RowStats (&stats)[2], IsIdle is_idle) {
  const int lanes_row = first_row + lane_id() % 16;
  RowPlace place = place_of(args, atom, lanes_row);
  RowParts parts(atom.first_partial, atom.num_parts, lanes_row);
  if (uniform(atom.is_shared())) {
    const Sharer sharer = sharer_of(args, atom, lanes_row);
    place = place_of(args, atom, lanes_row, sharer.token);
    parts = {sharer.first_partial, sharer.num_parts, place.head};
  }
  CUTE_UNROLL
  for (int r = 0; r < 2; ++r) {
    const int partial = from_lane(parts.first, RowsAsM::row(r)) + atom.part;
    if (first_row + RowsAsM::row(r) >= atom.num_rows) continue;
    if (RowsAsM::first_column() == 0) PartialRow<kDv>::stats_at(args, partial) = stats[r];
    auto* target = reinterpret_cast<float2*>(PartialRow<kDv>::values_at(args, partial) + RowsAsM::first_column());
    CUTE_UNROLL
    for (int i = 0; i < size<1>(out); i += 2) target[2 * i] = {out(r, i), out(r, i + 1)};
  }

  const bool waits = is_idle() && parts.is_owned_by(args, place, atom.part);
  const RowOutputs<Element> outputs(args, place);
  const bool merges = parts.arrive(args, lane_id() < 16 && lanes_row < atom.num_rows, waits);
  parts.merge<kDv>(args, merges, [&](int lane, const auto& row) { outputs.store(args, atom, lane, row); });
}

// One warp of each CTA calls `visit(token, head)` for its share of the tokens that a plan does not cover.
template <class Visit>
CUTE_DEVICE void for_each_uncovered(const Walk& walk, int heads, Visit visit) {
  if (!walk.atoms) return;
  for (int64_t first = blockIdx.x; first < walk.total_q; first += 32 * walk.num_sm) {
    const int64_t own = first + lane_id() * walk.num_sm;
    for (uint32_t lanes = __ballot_sync(kAllLanes, own < walk.total_q && !walk.covered[own]); lanes;
         lanes &= lanes - 1) {
      CUTE_NO_UNROLL
      for (int head = 0; head < heads; ++head) visit(int(first + (__ffs(lanes) - 1) * walk.num_sm), head);
    }
  }
}

template <class Element>
CUTE_DEVICE void clear_row(Element* row, int num_columns) {
  if (8 * lane_id() < num_columns) reinterpret_cast<uint4*>(row)[lane_id()] = {};
}

template <class Element>
CUTE_DEVICE void clear_uncovered_output(const ForwardParams& params) {
  for_each_uncovered(params, params.h, [&](int token, int head) {
    const RowPlace place{0, token, head, true};
    clear_row(place.out<Element>(params), params.dv);
    if (lane_id() == 0)
      place.store_lse(params, params.variants.sinks_ptr ? params.variants.sinks_ptr[head] : -INFINITY);
  });
}

}  // namespace atomattn
