// A wide atom. Small heads have two stages of K and V. Otherwise each has one tile, and loads while the other is
// multiplied.
#pragma once

#include "atomattn/core/output.cuh"
#include "atomattn/sm80/forward_loads.cuh"
#include "atomattn/sm80/mma.cuh"

namespace atomattn::sm80 {

template <class Config>
struct WideTiles {
  using Element = typename Config::Element;

  SharedTile<Element, Config::kRows, Config::kD> queries;
  SharedTile<Element, Config::kKeys, Config::kD> keys[Config::kStages];
  SharedTile<Element, Config::kKeys, Config::kDv> values[Config::kStages];

  // What each warp would keep in registers, if the products left it any.
  struct Notes {
    const Element *first_key, *first_value;
    Scores<RowsAsM> scores[Config::kRows / kWarps / 2];  // for each pair of rows
  } notes[kWarps];
};

template <class Config>
class WideWarp {
  using Element = typename Config::Element;
  using Tiles = WideTiles<Config>;
  static constexpr Features kFeatures = Config::kFeatures;
  static constexpr int kD = Config::kD, kDv = Config::kDv, kKeys = Config::kKeys, kStages = Config::kStages;
  static constexpr int kBlocks = Config::kRows / kWarps / 16, kShortTile = Config::kShortTile;

 public:
  CUTE_DEVICE WideWarp(const ForwardArgs& args, const Atom& atom, Tiles& tiles, int warp, AtomFinder& finder)
      : args_(args), atom_(atom), tiles_(tiles), finder_(finder), warp_(warp), first_row_(16 * kBlocks * warp) {}

  CUTE_DEVICE void run() {
    int key = uniform(first_tile_key(args_, atom_)), stage = 0;
    begin(key);
    // Only a kernel without features has a register to spare for the end.
    const int kept_end = uniform(atom_.key_end);
    const auto end = [&] { return kFeatures == Features::none ? kept_end : uniform(atom_.key_end); };
    CUTE_NO_UNROLL
    for (; key + kShortTile < end(); key += kKeys, stage ^= kStages - 1) step<kKeys>(key, end(), stage);
    if constexpr (kShortTile > 0) {
      if (key < end()) step<kShortTile>(key, end(), stage);
    }
    finish();
  }

 private:
  CUTE_DEVICE void begin(int first_key) {
    load_scattered<kWarps>(tiles_.queries, warp_, args_.d,
                           [&](int row) { return query_row<Element>(args_, atom_, row); });
    if (lane_id() == 0) {
      notes().first_key = first_row_of(Cache<Element>::keys(args_), atom_);
      notes().first_value = first_row_of(Cache<Element>::values(args_), atom_);
    }
    __syncwarp();
    load_stage(0, first_key);
    if (warp_ == 0) finder_.look_ahead(args_);
    CUTE_UNROLL
    for (int m = 0; m < kBlocks; ++m) {
      const auto own = scores_of<RowsAsM>(args_, atom_, first_row_ + 16 * m);
      if (lane_id() % 4 == 0) scores(m) = own;
      clear(out_[m]);
    }
    wait_for_tiles<0>();
  }

  // For the first kCount keys of the tile at `key`.
  template <int kCount>
  CUTE_DEVICE void step(int key, int end, int stage) {
    Accumulator<kCount> products[kBlocks];
    RegisterOperand<Element, kCount> weights[kBlocks];
    const auto load_next_stage = [&]() ATOMATTN_INLINE {
      if (kCount < kKeys || key + kKeys >= end) return;
      load_stage(stage ^ (kStages - 1), key + kKeys);
      if (Config::kTakesPages && warp_ == 0) prefetcher_.advance(args_, atom_, key + kKeys, kKeys, finder_.unused);
    };
    kStages == 2 ? widen(tiles_.keys[stage], tiles_.values[stage]) : widen(tiles_.keys[0]);
    kStages == 2 ? load_next_stage() : load_values(0, key);
    multiply<kD>(left_operand<SumOver::kColumns>(tiles_.queries, first_row_),
                 right_operand<SumOver::kColumns>(tiles_.keys[stage]), products);
    if constexpr (kStages == 1) {
      wait_for_tiles<0>();
      load_next_stage();
    }
    weigh<kCount>(key, products, weights);
    if constexpr (kStages == 1) widen(tiles_.values[0]);
    accumulate<kBlocks, kCount>(InRegisters(weights), right_operand<SumOver::kRows>(tiles_.values[stage]),
                                [&](int m) -> auto& { return out_[m]; });
    wait_for_tiles<0>();
  }

  // FP8 tiles become 16-bit ones in place, at a time when no scores fill the registers.
  template <class... Arrived>
  CUTE_DEVICE void widen(Arrived&... tiles) const {
    if (kFeatures == Features::none || __builtin_expect(!args_.is_raw, true)) return;
    (reread(args_).widening.widen_rows(tiles, {warp_ * kKeys / kWarps, (warp_ + 1) * kKeys / kWarps}), ...);
    __syncthreads();
  }

  // The blocks share each test for rare work, since a branch around it costs as much as several products.
  template <int kCount, class Products, class Weights>
  CUTE_DEVICE void weigh(int key, Products& products, Weights& weights) {
    const bool is_first = key <= atom_.key_begin;
    bool is_rare = is_first;
    CUTE_UNROLL
    for (int m = 0; m < kBlocks; ++m) is_rare |= scores(m).template changes<kFeatures>(args_.rule, key, kCount);
    if (__builtin_expect(__any_sync(kAllLanes, is_rare), false)) {
      CUTE_UNROLL
      for (int m = 0; m < kBlocks; ++m) {
        apply_rule<kFeatures>(args_, atom_, first_row_ + 16 * m, scores(m), products[m], key);
        if (is_first) softmax_[m].start(products[m], args_.rule.softmax_scale);
      }
    }
    CUTE_UNROLL
    for (int m = 0; m < kBlocks; ++m) softmax_[m].weigh(products[m], args_.rule.softmax_scale, weights[m], out_[m]);
    CUTE_UNROLL
    for (int m = 0; m < kBlocks; ++m)
      apply_dropout<RowsAsM, kFeatures>(args_, atom_, first_row_ + 16 * m, weights[m], key);
  }

  CUTE_DEVICE void finish() {
    const auto for_each_block = [&](auto store) ATOMATTN_INLINE {
      CUTE_UNROLL
      for (int m = 0; m < kBlocks; ++m) {
        const RowStats stats[2] = {softmax_[m].total(0), softmax_[m].total(1)};
        store(first_row_ + 16 * m, RowsAsM::view(out_[m]), stats);
      }
    };
    if (uniform(atom_.num_parts) == 1) {
      for_each_block([&](int row, const auto& out, const auto& stats) ATOMATTN_INLINE {
        store_rows<Element>(args_, atom_, row, out, finish_rows(args_, atom_, row, stats));
      });
    } else {
      for_each_block([&](int row, const auto& out, const auto& stats) ATOMATTN_INLINE {
        store_part_and_merge<Element, kDv>(args_, atom_, row, out, stats, [&] { return finder_.is_last(args_); });
      });
    }
  }

  CUTE_DEVICE void load_stage(int stage, int key) {
    load_keys<Config>(args_, atom_, Cache<Element>::keys(args_), notes().first_key, tiles_.keys[stage], warp_, key);
    if constexpr (kStages == 2) load_values(stage, key);
  }

  CUTE_DEVICE void load_values(int stage, int key) {
    load_keys<Config>(args_, atom_, Cache<Element>::values(args_), notes().first_value, tiles_.values[stage], warp_,
                      key);
  }

  CUTE_DEVICE auto& notes() const { return tiles_.notes[warp_]; }
  CUTE_DEVICE auto& scores(int m) const { return notes().scores[8 * m + RowsAsM::row(0)]; }

  const ForwardArgs& args_;
  const Atom& atom_;
  Tiles& tiles_;
  AtomFinder& finder_;
  const int warp_, first_row_;
  PagePrefetcher prefetcher_;

  Softmax<RowsAsM, Element> softmax_[kBlocks];
  Accumulator<kDv> out_[kBlocks];
};

}  // namespace atomattn::sm80
