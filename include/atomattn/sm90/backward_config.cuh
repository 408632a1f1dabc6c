// The backward kernel's shape. A CTA owns 128 rows, 64 for each math warpgroup.
#pragma once

#include "atomattn/core/own_rows.cuh"
#include "atomattn/sm90/scheduler.cuh"
#include "atomattn/sm90/sequence.cuh"

namespace atomattn::sm90 {

template <class Element, int kD, int kDv, int kGradients, Features kFeatures_, int kMostColumns,
          bool kFindsDeltas_ = kGradients == kGradQ>
struct BackwardConfig : BackwardPass<Element, kD, kDv, kGradients, kMostColumns> {
  using Pass = BackwardPass<Element, kD, kDv, kGradients, kMostColumns>;
  using Pass::kHasScoreGradients, Pass::kHasValueGradients, Pass::kAddsQueryGradients;
  static constexpr Features kFeatures = kFeatures_;
  static constexpr bool kFindsDeltas = kFindsDeltas_, kHasTwoResults = kHasScoreGradients && kHasValueGradients;

  // Large heads leave registers for 48 streamed rows with two gradients, and shared memory for 48 with two operands.
  static constexpr bool kIsTight = kD == 256 ? kHasScoreGradients : kD == 192 && kHasTwoResults;
  static constexpr int kRows = backward_tile(90, kD, kDv).rows,
                       kStreamed = kIsTight ? 48 : backward_tile(90, kD, kDv).keys;

  static constexpr int kMathWarps = kRows / 16, kLoadingWarps = 3, kThreads = 128 + 32 * kMathWarps;
  static constexpr int kMathRegisters = Pass::kOwnsKeys ? 240 : 232, kProducerRegisters = 504 - 2 * kMathRegisters;

  // With several stages of owned rows, the products go on from one atom into the next.
  static constexpr int kOwnStages = kD > 128 || kAddsQueryGradients ? 1 : kD == 128 ? 2 : 3;
  static constexpr int kScoreStages = kD == 256 ? 2 : 3;
  static constexpr int kGradientStages = (kD == 64 && kAddsQueryGradients) || (kDv > 128 && kHasScoreGradients) ? 2 : 3;

  // Unless the pass is fused, an operand's tile holds its gradient in the end, for TMA to store. dV alone takes K's.
  struct OneOperand {
    SharedTile<Element, kRows, kD> for_scores;
    CUTE_DEVICE auto& last() { return for_scores; }
  };
  struct TwoOperands : OneOperand {
    SharedTile<Element, kRows, kDv> for_gradients;
    CUTE_DEVICE auto& last() { return for_gradients; }
  };
  using Owned = std::conditional_t<kHasScoreGradients, TwoOperands, OneOperand>;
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
template <class Config, bool = Config::kAddsQueryGradients>
struct QueryGradientBuffers {};

template <class Config>
struct QueryGradientBuffers<Config, true> {
  SharedTile<typename Config::Element, Config::kRows, Config::kStreamed> score_gradients[2];
  float4 sums[Config::kMathWarps][16][16];
};

template <class Config>
struct BackwardShared {
  typename Config::Owned owned[Config::kOwnStages];
  typename Config::ScoreTile for_scores[Config::kScoreStages];
  typename Config::GradientTile for_gradients[Config::kGradientStages];
  QueryGradientBuffers<Config> query_gradients;
  alignas(16)
      QueryStats<Config::kStreamed> stats[Config::kOwnsKeys ? Config::kGradientStages : 1];  // they come with dO

  ResultPlace results[Config::kOwnStages];
  AtomRing atoms;
  RingBarriers<Config::kOwnStages> own_barriers;
  RingBarriers<Config::kScoreStages> score_barriers;
  RingBarriers<Config::kGradientStages> gradient_barriers;
  RingBarriers<2> score_gradient_barriers;

  CUTE_DEVICE void init_barriers() {
    atoms.init(Config::kMathWarps + Config::kLoadingWarps);
    own_barriers.init(Config::kMathWarps);
    score_barriers.init(Config::kMathWarps);
    gradient_barriers.init(Config::kMathWarps);
    score_gradient_barriers.init(Config::kMathWarps);
    cutlass::arch::fence_barrier_init();
  }

  CUTE_DEVICE auto own_ring() { return Cursor(owned, own_barriers); }
  CUTE_DEVICE auto score_ring() { return Cursor(for_scores, score_barriers); }
  CUTE_DEVICE auto gradient_ring() { return Cursor(for_gradients, gradient_barriers); }
};

}  // namespace atomattn::sm90
