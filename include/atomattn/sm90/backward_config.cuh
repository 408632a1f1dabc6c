// The backward kernel's shape.
//
// A CTA owns 128 keys or 128 queries, 64 for each math warpgroup, and keeps their gradients in registers while the
// other kind streams past. Either way it has two operands on each side:
//
//                     for the scores S    for their gradients dP
//   keys              K                   V
//   queries           Q                   dO
#pragma once

#include "atomattn/core/gradients.cuh"
#include "atomattn/core/rows.cuh"
#include "atomattn/sm90/scheduler.cuh"
#include "atomattn/sm90/tma.cuh"
#include "atomattn/tiles.h"

namespace atomattn::sm90 {

// What one launch computes. With kGradK and kGradQ together, the owner of the keys adds grad_q to a sum in memory.
enum Gradients { kGradQ = 1, kGradK = 2, kGradV = 4 };

template <class Element_, int kD_, int kDv_, int kGradients>
struct BackwardConfig {
  using Element = Element_;
  static constexpr int kD = kD_, kDv = kDv_;

  static constexpr bool kOwnsKeys = kGradients != kGradQ;
  static constexpr bool kHasScoreGradients = kGradients != kGradV;
  static constexpr bool kHasValueGradients = kGradients & kGradV;
  static constexpr bool kAddsQueryGradients = kOwnsKeys && (kGradients & kGradQ);

  // Large heads leave registers for 48 streamed rows with two gradients, and shared memory for 48 with two operands.
  static constexpr bool kIsTight =
      kD == 256 ? kHasScoreGradients : kD == 192 && kHasScoreGradients && kHasValueGradients;
  static constexpr int kRows = backward_tile(kD, kDv).rows, kStreamed = kIsTight ? 48 : backward_tile(kD, kDv).keys;

  static constexpr int kMathWarps = kRows / 16, kLoadingWarps = 3, kThreads = 128 + 32 * kMathWarps;
  static constexpr int kProducerRegisters = 24, kMathRegisters = 240;

  // A second stage of owned rows hides their load, which matters on short sequences.
  static constexpr int kOwnStages = kD <= 128 && !kAddsQueryGradients ? 2 : 1;
  static constexpr int kScoreStages = kD == 256 ? 2 : 3;
  static constexpr int kGradientStages = (kD == 64 && kAddsQueryGradients) || (kDv > 128 && kHasScoreGradients) ? 2 : 3;

  struct OneOperand {
    SharedTile<Element, kRows, kD> for_scores;
  };
  struct TwoOperands : OneOperand {
    SharedTile<Element, kRows, kDv> for_gradients;
  };
  using Owned = std::conditional_t<kHasScoreGradients, TwoOperands, OneOperand>;
  using ScoreTile = SharedTile<Element, kStreamed, kD>;
  using GradientTile = SharedTile<Element, kStreamed, kDv>;

  struct QueryStats {
    float lse_log2[kStreamed], deltas[kStreamed];
  };
};

// For Sequence::load.
struct BackwardMaps {
  CUtensorMap own_for_scores, own_for_gradients, for_scores, for_gradients;
};

struct BackwardArgs : BackwardParams {
  Walk walk;
  ScoreRule rule;
  int group;  // query heads for each KV head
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
  alignas(16) typename Config::QueryStats stats[Config::kOwnsKeys ? Config::kGradientStages : 1];  // they come with dO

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
    score_gradient_barriers.init(Config::kMathWarps, Config::kMathWarps);
    cutlass::arch::fence_barrier_init();
  }

  CUTE_DEVICE auto own_ring() { return Cursor(owned, own_barriers); }
  CUTE_DEVICE auto score_ring() { return Cursor(for_scores, score_barriers); }
  CUTE_DEVICE auto gradient_ring() { return Cursor(for_gradients, gradient_barriers); }
};

// The tiles that stream past an atom. They go from the last to the first: CTAs that share a head then start at the same
// place whatever the mask, and find each other's tiles in L2. An owner of keys takes each tile for its whole group.
template <class Config>
struct Stream {
  int remaining, first_row, head;
  int first_head, end_head;

  CUTE_DEVICE Stream(const BackwardArgs& args, const Atom& atom) {
    const int tiles = uniform(max(1, divide_up(atom.key_end - atom.key_begin, Config::kStreamed)));
    const int heads = Config::kOwnsKeys ? args.group : 1, own_head = uniform(atom.kv_head);
    remaining = tiles * heads;
    first_row = uniform(atom.key_begin) + (tiles - 1) * Config::kStreamed;
    head = first_head = Config::kOwnsKeys ? own_head * heads : own_head / args.group;
    end_head = first_head + heads;
  }

  CUTE_DEVICE void advance() {
    --remaining;
    if (!Config::kOwnsKeys || ++head == end_head) head = first_head, first_row -= Config::kStreamed;
  }
};

}  // namespace atomattn::sm90
