// The maths of a narrow atom, with mma.sync. Keys are the product's M and 8 query rows its N, so little is padding.
// Each warp takes its own 16-key slices with its own softmax, and the warps meet once, at the atom's end.
//
// An FP8 cache widens in registers. That brings a head's columns in another order, which Q and the result follow.
#pragma once

#include "atomattn/core/rows.cuh"
#include "atomattn/core/shared_tile.cuh"

namespace atomattn {

inline constexpr int kSliceKeys = 16;

// Warps form 1, 2 or 4 groups of 8 rows. The warps of a group take its slices in turn. An atom of up to 8 rows may
// instead run *solo*, on one of two groups.
template <int kWarps>
struct NarrowTeams {
  int is_solo, row_groups, warps_per_group;

  explicit CUTE_DEVICE NarrowTeams(int num_rows, bool is_solo = false)
      : is_solo(is_solo),
        row_groups(num_rows <= 8    ? 1 + is_solo
                   : num_rows <= 16 ? 2
                                    : 4),
        warps_per_group(kWarps >> row_groups / 2) {}

  CUTE_DEVICE int first_row(int warp) const { return is_solo ? 0 : (warp & (row_groups - 1)) * 8; }
  CUTE_DEVICE int first_slice(int warp) const { return warp >> row_groups / 2; }

  // The warps that work on the atom, and one's place among them.
  CUTE_DEVICE int size() const { return kWarps >> is_solo; }
  CUTE_DEVICE int rank(int warp) const { return warp >> is_solo; }
};

template <class Element, int kD, int kDv, bool kIsRaw>
class NarrowWarp {
  using Mma = decltype(make_tiled_mma(WarpMmaOperation<Element>{}));

  template <class T, int... kSizes>
  using Registers = decltype(cute::make_tensor<T>(Shape<Int<kSizes>...>{}));
  using Operand = Registers<Element, 4 * 2, 1, 1>;
  static constexpr int kValueBlocks = kDv / 16 >> kIsRaw;

  Registers<Element, 4, 1, kD / 16> queries_;
  Registers<float, 4, kDv / 16, 1> out_;  // transposed, like the scores
  Scores<RowsAsN> scores_;
  Softmax<RowsAsN, Element> softmax_;
  const int first_row_;
  bool has_started_ = false;

 public:
  using Products = Registers<float, 4, 1, 1>;
  using Weights = Registers<Element, 4, 1>;
  using Values = cute::array<Operand, kValueBlocks>;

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
    if constexpr (kFeatures == Features::none) {
      hide_unseen(scores, first_key);
    } else {
      apply_rule<kFeatures>(args, atom, first_row_, scores_, scores, first_key);
    }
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

  // V^T, for the slice at `row` of the tile. Its keys outside `data` may hold NaN, and become zeros.
  template <class Tile>
  static CUTE_DEVICE Values read_values(const Tile& values, int row, Interval data = {0, kSliceKeys}) {
    const auto copier = make_tiled_copy_A(cute::Copy_Atom<cute::SM75_U16x8_LDSM_T, Element>{}, Mma{});
    const auto own = copier.get_slice(lane_id());
    const auto slice = values.template rows<kSliceKeys>(row);
    const auto source = own.partition_S(
        composition(slice, Layout<Shape<Int<kDv>, Int<kSliceKeys>>, Stride<Int<kSliceKeys>, Int<1>>>{}));
    Values operands;
    CUTE_UNROLL
    for (int n = 0; n < kValueBlocks; ++n)
      copy(copier, source(_, kIsRaw ? Widening::raw_block(n) : n, 0), own.retile_D(operands[n])(_, 0, 0));
    if (__builtin_expect(data.begin > 0 || data.end < kSliceKeys, false)) keep_keys(operands, data);
    return operands;
  }

  // O^T += V^T P.
  CUTE_DEVICE void accumulate(const ForwardArgs& args, const Weights& weights, const Values& operands) {
    const auto add = [&](const Operand& operand, int m) {
      gemm(Mma{}, operand(_, 0, 0), weights(_, 0), out_(_, m, 0));
    };
    CUTE_UNROLL
    for (int n = 0; n < kValueBlocks; ++n) {
      if constexpr (kIsRaw) {
        add(widen_values(args.widening, operands[n], 0), 2 * n);
        add(widen_values(args.widening, operands[n], 1), 2 * n + 1);
      } else {
        add(operands[n], n);
      }
    }
  }

  template <class Exchange>
  CUTE_DEVICE void publish(const Exchange& exchange, int warp) {
    const auto out = RowsAsN::view(out_);
    const int own = RowsAsN::first_column(), first_row = RowsAsN::row(0);
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      const RowStats stats = softmax_.total(r);
      if (own == 0) exchange.stats[warp][first_row + r] = stats;
      CUTE_UNROLL
      for (int i = 0; i < size<1>(out); ++i) {
        const int offset = kIsRaw ? (i & 2) * 8 + 2 * own + i % 2 : i % 4 * 8 + own;
        exchange.at(warp, first_row, offset)[r * kDv + i / 4 * 32] = out(r, i);
      }
    }
  }

 private:
  // A lane has four scores, so testing each is quicker than finding out whether any needs it.
  CUTE_DEVICE void hide_unseen(Products& scores, int first_key) const {
    CUTE_UNROLL
    for (int i = 0; i < size(scores); ++i) {
      const int key = first_key + RowsAsN::first_column() + RowsAsN::offset_of_element(i);
      if (!scores_.keys[RowsAsN::row_of_element(i)].holds(key)) scores(i) = -INFINITY;
    }
  }

  // A word of V holds two adjacent keys, and an operand's last two words hold the slice's second half.
  static CUTE_DEVICE void keep_keys(Values& operands, Interval keys) {
    CUTE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int key = 8 * half + lane_id() % 4 * 2;
      const uint32_t kept = keys.holds(key) * 0xffffu | keys.holds(key + 1) * 0xffff0000u;
      CUTE_UNROLL
      for (int i = 0; i < 2 * kValueBlocks; ++i) cute::recast<uint32_t>(operands[i / 2])(2 * half + i % 2) &= kept;
    }
  }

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

}  // namespace atomattn
