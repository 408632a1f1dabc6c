// Writes the results of wide atoms, and of tokens that no atom covers.
#pragma once

#include "atomattn/core/merge.cuh"
#include "atomattn/core/store_row.cuh"
#include "atomattn/core/uncovered.cuh"

namespace atomattn {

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
