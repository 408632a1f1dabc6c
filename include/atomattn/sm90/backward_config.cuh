// The backward kernel's shape. A CTA owns 128 rows, 64 for each math warpgroup.
#pragma once

#include "atomattn/core/own_rows.cuh"
#include "atomattn/sm90/scheduler.cuh"
#include "atomattn/sm90/sequence.cuh"

namespace atomattn::sm90 {

template <class Element, int kD, int kDv, Pass kPass, Features kFeatures_, int kMostColumns,
          bool kFindsDeltas_ = kPass == Pass::queries>
struct BackwardConfig : BackwardPass<Element, kD, kDv, kPass, kMostColumns> {
  using Base = BackwardPass<Element, kD, kDv, kPass, kMostColumns>;
  using Base::kOwnsKeys, Base::kIsFused;
  static constexpr Features kFeatures = kFeatures_;
  static constexpr bool kFindsDeltas = kFindsDeltas_;

  // Each of the two warpgroups owns 64 rows. As a pair they own the same ones: see backward_pair.cuh.
  static constexpr Tile kTile = backward_tile(90, kD, kDv);
  static constexpr int kRows = kOwnsKeys ? kTile.owned_keys : kTile.rows;
  static constexpr bool kIsPaired = kRows == 64;

  // Large heads leave shared memory for only 48 streamed rows, and two large gradients leave no more registers.
  static constexpr int kStreamed = kD == 256 || (kD == 192 && kOwnsKeys && !kIsPaired) ? 48 : kTile.keys;

  static constexpr int kMathWarps = 8, kLoadingWarps = 3, kThreads = 128 + 32 * kMathWarps;
  static constexpr int kMathRegisters = kOwnsKeys ? 240 : 232, kProducerRegisters = 504 - 2 * kMathRegisters;

  // With several stages of owned rows, the products go on from one atom into the next.
  static constexpr int kOwnStages = kD > 128 || kIsFused ? 1 : kD == 128 ? 2 : 3;
  static constexpr int kScoreStages = kD == 256 && !kIsPaired ? 2 : 3;
  static constexpr int kGradientStages = (kD == 64 && kIsFused) || kDv > 128 ? 2 : 3;

  // Unless the pass is fused, these tiles hold the results in the end, for TMA to store.
  struct Owned {
    SharedTile<Element, kRows, kD> for_scores;
    SharedTile<Element, kRows, kDv> for_gradients;
  };
  using ScoreTile = SharedTile<Element, kStreamed, kD>;
  using GradientTile = SharedTile<Element, kStreamed, kDv>;
};

// For a Sequence.
struct BackwardMaps {
  CUtensorMap own_for_scores, own_for_gradients, for_scores, for_gradients;
  CUtensorMap first_result, second_result;
};

// Where the gradients of some owned rows go.
struct ResultPlace {
  Sequence sequence;
  int row, head;
};

// What an owner of keys needs to add up grad_q. dS goes through shared memory, since each warpgroup's part of grad_q
// needs all the keys.
template <class Config, bool = Config::kIsFused>
struct QueryGradientBuffers {};

template <class Config>
struct QueryGradientBuffers<Config, true> {
  SharedTile<typename Config::Element, Config::kRows, Config::kStreamed> score_gradients[2];
  float4 sums[Config::kMathWarps][16][16];
};

// A tile's weights on their way between a pair's warpgroups, as each thread holds them.
template <class Config>
using PassedWeights = std::conditional_t<Config::kIsPaired, float4[Config::kStreamed / 8][128], cute::tuple<>>;

template <class Config>
struct BackwardShared {
  typename Config::Owned owned[Config::kOwnStages];
  typename Config::ScoreTile for_scores[Config::kScoreStages];
  typename Config::GradientTile for_gradients[Config::kGradientStages];
  QueryGradientBuffers<Config> query_gradients;
  PassedWeights<Config> weights[2];
  alignas(16)
      QueryStats<Config::kStreamed> stats[Config::kOwnsKeys ? Config::kGradientStages : 1];  // they come with dO

  ResultPlace results[Config::kOwnStages];
  AtomRing atoms;
  RingBarriers<Config::kOwnStages> own_barriers;
  RingBarriers<Config::kScoreStages> score_barriers;
  RingBarriers<Config::kGradientStages> gradient_barriers;
  RingBarriers<2> passing_barriers;  // of a fused pass's dS, or a pair's weights

  CUTE_DEVICE void init_barriers() {
    atoms.init(Config::kMathWarps + Config::kLoadingWarps);
    own_barriers.init(Config::kMathWarps);
    score_barriers.init(Config::kMathWarps);
    gradient_barriers.init(Config::kMathWarps);
    passing_barriers.init(Config::kRows / 16, Config::kRows / 16);
    cutlass::arch::fence_barrier_init();
  }

  CUTE_DEVICE auto own_ring() { return Cursor(owned, own_barriers); }
  CUTE_DEVICE auto score_ring() { return Cursor(for_scores, score_barriers); }
  CUTE_DEVICE auto gradient_ring() { return Cursor(for_gradients, gradient_barriers); }
};

}  // namespace atomattn::sm90
