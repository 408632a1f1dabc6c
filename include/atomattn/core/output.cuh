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

// Finishes a warp's 16 rows of a wide atom.
template <class Element, int kDv, class Accumulator>
CUTE_DEVICE void finish_wide_rows(const ForwardArgs& args, const Atom& atom, int warp, Accumulator& accumulator,
                                  const Softmax<RowsAsM>& softmax) {
  const auto out = RowsAsM::view(accumulator);
  const int first_row = 16 * warp;
  if (uniform(atom.num_parts) == 1) {
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      const RowStats stats = softmax.total(r);
      const RowPlace place = place_of(args, atom, first_row + RowsAsM::row(r));
      store_row(out(r, _), stats.normalizer(), place.exists ? place.out<Element>(args) : nullptr, args.dv);
      if (place.exists && RowsAsM::first_column() == 0) place.store_lse(args, stats.lse());
    }
    return;
  }

  CUTE_UNROLL
  for (int r = 0; r < 2; ++r) {
    const RowStats stats = softmax.total(r);
    const int row = first_row + RowsAsM::row(r), partial = partial_of(atom, atom.part, row);
    if (row >= atom.num_rows) continue;
    if (RowsAsM::first_column() == 0) PartialRow<kDv>::stats_at(args, partial) = stats;
    float2* target = PartialRow<kDv>::pair_at(args, partial, RowsAsM::first_column());
    CUTE_UNROLL
    for (int i = 0; i < size<1>(out); i += 2) target[2 * i] = {out(r, i), out(r, i + 1)};
  }
  if (!arrive_last(args, atom, warp)) return;
  constexpr int kRowsAtOnce = 4;
  CUTE_NO_UNROLL
  for (int row = first_row; row < first_row + 16; row += kRowsAtOnce) {
    merge_parts<Element, kDv, kRowsAtOnce, kDv <= 128 ? 3 : 2>(args, atom, row);
  }
}

// One warp of each CTA writes its share of the empty results.
template <class Element>
CUTE_DEVICE void clear_uncovered_tokens(const ForwardParams& params) {
  for (int64_t first = blockIdx.x; first < params.total_q; first += 32 * gridDim.x) {
    const int64_t own = first + lane_id() * gridDim.x;
    uint32_t lanes = __ballot_sync(kAllLanes, own < params.total_q && !params.covered[own]);
    for (; lanes; lanes &= lanes - 1) {
      const int token = int(first + (__ffs(lanes) - 1) * gridDim.x);
      CUTE_NO_UNROLL
      for (int head = 0; head < params.h; ++head) {
        const RowPlace place{0, token, head, true};
        if (8 * lane_id() < params.dv) reinterpret_cast<uint4*>(place.out<Element>(params))[lane_id()] = {};
        if (lane_id() == 0) place.store_lse(params, -INFINITY);
      }
    }
  }
}

}  // namespace atomattn
