// The maths of a narrow atom, with mma.sync. Keys are the product's M and 8 query rows its N, so little is padding.
// Each warp takes its own 16-key slices with its own softmax, and the warps meet once, at the atom's end.
//
// An FP8 cache widens in registers. That brings a head's columns in another order, which Q and the result follow.
#pragma once

#include "atomattn/core/gather.cuh"
#include "atomattn/core/merge.cuh"

namespace atomattn {

inline constexpr int kSliceKeys = 16;

// Warps form 1, 2 or 4 groups of 8 rows. The warps of a group take its slices in turn.
template <int kWarps>
struct NarrowTeams {
  int row_groups, warps_per_group;

  explicit CUTE_DEVICE NarrowTeams(int num_rows)
      : row_groups(num_rows <= 8    ? 1
                   : num_rows <= 16 ? 2
                                    : 4),
        warps_per_group(kWarps >> row_groups / 2) {}

  CUTE_DEVICE int first_row(int warp) const { return (warp & (row_groups - 1)) * 8; }
  CUTE_DEVICE int first_slice(int warp) const { return warp >> row_groups / 2; }
  CUTE_DEVICE int warp_of(int row, int member) const { return row / 8 + member * row_groups; }
};

// Where the warps meet. The values may overlay a tile that is no longer needed.
template <int kDv, int kWarps>
struct NarrowExchange {
  using Values = float[kWarps][8][kDv];
  using Stats = RowStats[kWarps][8];

  Values& values;
  Stats& stats;

  // Rows that a warp writes together land in different banks.
  CUTE_DEVICE float& value(int warp, int row, int column) const { return values[warp][row][column ^ row / 2 * 8]; }

  CUTE_DEVICE PartialRow<kDv> load(int warp, int row) const {
    PartialRow<kDv> partial{stats[warp][row]};
    CUTE_UNROLL
    for (int i = 0; i < partial.kPairs; ++i)
      partial.pairs[i] = reinterpret_cast<float2&>(value(warp, row, partial.column(i)));
    return partial;
  }
};

template <class Element, int kD, int kDv, bool kIsRaw>
class NarrowWarp {
  using Mma = decltype(make_tiled_mma(WarpMmaOperation<Element>{}));

  template <class T, int... kSizes>
  using Registers = decltype(cute::make_tensor<T>(Shape<Int<kSizes>...>{}));
  using Operand = Registers<Element, 4 * 2, 1, 1>;

  Registers<Element, 4, 1, kD / 16> queries_;
  Registers<float, 4, kDv / 16, 1> out_;  // transposed, like the scores
  Scores<RowsAsN> scores_;
  Softmax<RowsAsN, Element> softmax_;
  const int first_row_;
  bool has_started_ = false;

 public:
  using Products = Registers<float, 4, 1, 1>;
  using Weights = Registers<Element, 4, 1>;

  template <class Tile>
  CUTE_DEVICE NarrowWarp(const ForwardArgs& args, const Atom& atom, const Tile& queries, int first_row)
      : scores_(scores_of<RowsAsN>(args, atom, first_row)), first_row_(first_row) {
    const auto copier = make_tiled_copy_B(cute::Copy_Atom<cute::SM75_U32x2_LDSM_N, Element>{}, Mma{});
    const auto own = copier.get_slice(lane_id());
    const auto rows = queries.template rows<8>(first_row);
    if constexpr (kIsRaw) {
      const int lane = lane_id();
      CUTE_UNROLL
      for (int k = 0; k < kD / 16; ++k)
        reinterpret_cast<uint2&>(queries_(0, 0, k)) =
            reinterpret_cast<const uint2&>(rows(lane / 4, 16 * k + lane % 4 * 4));
    } else {
      copy(copier, own.partition_S(rows), own.retile_D(queries_));
    }
    clear(out_);
  }

  // S^T = K Q^T, for the slice at `row` of the tile.
  template <class Tile>
  CUTE_DEVICE Products multiply(const ForwardArgs& args, const Tile& keys, int row) const {
    const auto copier = make_tiled_copy_A(cute::Copy_Atom<cute::SM75_U32x4_LDSM_N, Element>{}, Mma{});
    const auto own = copier.get_slice(lane_id());
    const auto source = own.partition_S(keys.template rows<kSliceKeys>(row));
    Products products[2];  // two chains, since each mma waits for the one before it
    clear(products[0]), clear(products[1]);
    const auto load = [&](int block) {
      Operand operand;
      copy(copier, source(_, _, block), own.retile_D(operand)(_, _, 0));
      return operand;
    };
    const auto add = [&](const Operand& operand, int k) {
      gemm(Mma{}, operand(_, _, 0), queries_(_, _, k), products[k % 2]);
    };
    if constexpr (kIsRaw) {
      CUTE_UNROLL
      for (int n = 0; n < kD / 32; ++n) {
        const Operand raw = load(Widening::raw_block(n));
        add(widen_keys(args.widening, raw, 0), 2 * n), add(widen_keys(args.widening, raw, 1), 2 * n + 1);
      }
    } else {
      CUTE_UNROLL
      for (int k = 0; k < kD / 16; ++k) add(load(k), k);
    }
    CUTE_UNROLL
    for (int i = 0; i < size(products[0]); ++i) products[0](i) += products[1](i);
    return products[0];
  }

  // P^T = softmax(S^T), for the slice that starts at `first_key`.
  template <Features kFeatures = Features::all>
  CUTE_DEVICE Weights weigh(const ForwardArgs& args, const Atom& atom, Products scores, int first_key) {
    apply_rule<kFeatures>(args, atom, first_row_, scores_, scores, first_key);
    if (!has_started_) softmax_.start(scores, args.rule.softmax_scale);
    has_started_ = true;
    Weights weights;
    softmax_.weigh(scores, args.rule.softmax_scale, weights, out_);
    apply_dropout<RowsAsN, kFeatures>(args, atom, first_row_, weights, first_key);

    // An accumulator and a B operand hold their 8x8 blocks transposed.
    auto blocks = cute::recast<uint32_t>(weights);
    CUTE_UNROLL
    for (int i = 0; i < size(blocks); ++i) blocks(i) = transpose_block(blocks(i));
    return weights;
  }

  // O^T += V^T P.
  template <class Tile>
  CUTE_DEVICE void accumulate(const ForwardArgs& args, const Weights& weights, const Tile& values, int row) {
    const auto copier = make_tiled_copy_A(cute::Copy_Atom<cute::SM75_U16x8_LDSM_T, Element>{}, Mma{});
    const auto own = copier.get_slice(lane_id());
    const auto slice = values.template rows<kSliceKeys>(row);
    const auto source = own.partition_S(
        composition(slice, Layout<Shape<Int<kDv>, Int<kSliceKeys>>, Stride<Int<kSliceKeys>, Int<1>>>{}));
    const auto load = [&](int block) {
      Operand operand;
      copy(copier, source(_, block, 0), own.retile_D(operand)(_, 0, 0));
      return operand;
    };
    const auto add = [&](const Operand& operand, int m) {
      gemm(Mma{}, operand(_, 0, 0), weights(_, 0), out_(_, m, 0));
    };
    if constexpr (kIsRaw) {
      CUTE_UNROLL
      for (int n = 0; n < kDv / 32; ++n) {
        const Operand raw = load(Widening::raw_block(n));
        add(widen_values(args.widening, raw, 0), 2 * n), add(widen_values(args.widening, raw, 1), 2 * n + 1);
      }
    } else {
      CUTE_UNROLL
      for (int m = 0; m < kDv / 16; ++m) add(load(m), m);
    }
  }

  template <int kWarps>
  CUTE_DEVICE void publish(const NarrowExchange<kDv, kWarps>& exchange, int warp) {
    const auto out = RowsAsN::view(out_);
    const int own = RowsAsN::first_column();
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      const RowStats stats = softmax_.total(r);
      if (RowsAsN::first_column() == 0) exchange.stats[warp][RowsAsN::row(r)] = stats;
      CUTE_UNROLL
      for (int i = 0; i < size<1>(out); ++i)
        exchange.value(warp, RowsAsN::row(r), kIsRaw ? i / 2 * 16 + 2 * own + i % 2 : 8 * i + own) = out(r, i);
    }
  }

 private:
  // These two give one half of a raw operand's 32 columns. A word holds four columns of a key, or two of two values.

  static CUTE_DEVICE Operand widen_keys(const Widening& widening, const Operand& raw, int half) {
    Operand wide;
    CUTE_UNROLL
    for (int i = 0; i < 2; ++i) {
      const uint32_t word = cute::recast<const uint32_t>(raw)(2 * half + i);
      cute::recast<uint32_t>(wide)(i) = widening.pair<Element, 0, 1>(word);
      cute::recast<uint32_t>(wide)(i + 2) = widening.pair<Element, 2, 3>(word);
    }
    return wide;
  }

  static CUTE_DEVICE Operand widen_values(const Widening& widening, const Operand& raw, int half) {
    Operand wide;
    CUTE_UNROLL
    for (int i = 0; i < 4; i += 2) {
      const uint32_t word = cute::recast<const uint32_t>(raw)(half + i);
      cute::recast<uint32_t>(wide)(i) = widening.pair<Element, 0, 2>(word);
      cute::recast<uint32_t>(wide)(i + 1) = widening.pair<Element, 1, 3>(word);
    }
    return wide;
  }
};

// The end of a narrow atom, once all warps have published. Warp w takes rows w, w + kWarps, and so on. A row's result
// is the output, unless its request shares keys: then it is the row's last part.
template <class Element, int kDv, int kWarps>
class NarrowEnd {
 public:
  // Made when the atom starts, which hides the load.
  CUTE_DEVICE NarrowEnd(const ForwardArgs& args, const Atom& atom, int warp)
      : args_(args),
        atom_(atom),
        warp_(warp),
        sharer_(atom.has_sharers() ? sharer_of(args, atom, lane_id()) : Sharer{}) {}

  CUTE_DEVICE void combine_warps(const NarrowExchange<kDv, kWarps>& exchange) const {
    const NarrowTeams<kWarps> teams(atom_.num_rows);
    CUTE_NO_UNROLL
    for (int row = warp_; row < atom_.num_rows; row += kWarps) {
      PartialRow<kDv> merged = PartialRow<kDv>::empty(), members[kWarps];
      CUTE_UNROLL
      for (int member = 0; member < kWarps; ++member) {
        members[member] = member < teams.warps_per_group ? exchange.load(teams.warp_of(row, member), row % 8) : merged;
      }
      merged.absorb(members);
      if (atom_.num_parts == 1) {
        store_result(merged, row);
      } else {
        merged.store_partial(args_, partial_of(atom_, atom_.part, row));
      }
    }
  }

  CUTE_DEVICE void merge_if_last() const {
    constexpr int kMostParts = kDv <= 128 ? 16 : 8, kFewParts = 4;
    if (warp_ >= atom_.num_rows) return;
    if (atom_.num_parts > 1) {
      if (!arrive_last(args_, atom_, warp_)) return;
      CUTE_NO_UNROLL
      for (int row = warp_; row < atom_.num_rows; row += kWarps) {
        PartialRow<kDv> merged[1];
        merge_atom_rows<kMostParts>(args_, atom_, row, merged);
        store_result(merged[0], row);
      }
    }
    if (!atom_.has_sharers()) return;
    const SharedRow shared(args_, atom_, lane_id(), sharer_);
    const uint32_t complete = shared.arrive_if(args_, lane_id() % kWarps == warp_ && lane_id() < atom_.num_rows);
    uniform(shared.num_parts) <= kFewParts ? shared.merge<Element, kDv, 1, kFewParts>(args_, complete)
                                           : shared.merge<Element, kDv, 1, kMostParts>(args_, complete);
  }

 private:
  CUTE_DEVICE void store_result(const PartialRow<kDv>& result, int row) const {
    const RowPlace place = place_of(args_, atom_, row);
    if (!atom_.has_sharers()) return result.template store_output<Element>(args_, place);
    result.store_partial(args_, from_lane(sharer_.first_partial + (sharer_.num_parts - 1) * args_.h, row) + place.head);
  }

  const ForwardArgs& args_;
  const Atom& atom_;
  const int warp_;
  const Sharer sharer_;  // of the row with this lane's number
};

}  // namespace atomattn
