// How the warps of a backward CTA share its work and its shared memory.
//
// A warp owns one or two blocks of 16 rows. Where their gradients would fill its registers, a team of warps owns them
// together. Each member finds P and dS for its share of the streamed rows, and passes them on through shared memory.
// Then each adds up its share of the gradients' columns.
#pragma once

#include "atomattn/core/own_rows.cuh"
#include "atomattn/sm80/cta.cuh"

namespace atomattn::sm80 {

template <class Element, int kD, int kDv, int kGradients, int kArch, Features kFeatures_ = Features::all>
struct BackwardConfig : BackwardPass<Element, kD, kDv, kGradients> {
  using Pass = BackwardPass<Element, kD, kDv, kGradients>;
  static constexpr Features kFeatures = kFeatures_;
  static constexpr Tile kTile = backward_tile(kArch, kD, kDv);
  static constexpr int kRows = kTile.rows, kStreamed = kTile.keys, kWarps = kTile.warps;

  // Two blocks halve the loads for each product, if the team that they take can share out the work.
  static constexpr int kTeamOfTwoBlocks = kWarps * 32 / kRows;
  static constexpr int kBlocks = kStreamed % (16 * kTeamOfTwoBlocks) == 0 && kD % (32 * kTeamOfTwoBlocks) == 0 ? 2 : 1;
  static constexpr int kTeam = kWarps * 16 * kBlocks / kRows;
  // A warp's share of a streamed tile, and how much of it the registers hold at once.
  static constexpr int kShare = kStreamed / kTeam, kSlice = lesser(kShare, 32);

  struct Member : BackwardPass<Element, kD / kTeam, kDv / kTeam, kGradients> {
    static constexpr int kStreamed = kTile.keys;
  };

  template <int kCount>
  struct Operands {
    SharedTile<Element, kCount, kD> for_scores;
    SharedTile<Element, kCount, kDv> for_gradients;
  };

  static constexpr bool kPassesProbabilities = kTeam > 1 && Pass::kHasValueGradients;
  static constexpr bool kPassesScoreGradients = kTeam > 1 || Pass::kAddsQueryGradients;
  static constexpr int kPassedColumns = round_up((kPassesScoreGradients + kPassesProbabilities) * kStreamed, 64);

  template <int kCount>
  struct Stages {
    Operands<kRows> owned;
    Operands<kStreamed> streamed[kCount];
    // dS, and then P.
    std::conditional_t<kPassesScoreGradients, SharedTile<Element, kRows, kPassedColumns>, float4> passed;
    QueryStats<kStreamed> stats[kCount];
    // What each pair of owned rows sees. The registers have no room for it during the products.
    Scores<RowsAsM, Pass::kOwnsKeys> scores[kRows / 2];
  };

  static constexpr int kMostBytes = kWarps == 4 ? kMostPairedBytes : most_shared_bytes(kArch);
  static constexpr int kStages = Cta<Stages<2>>::kBytes <= kMostBytes ? 2 : 1;
  using Tiles = Stages<kStages>;
  static_assert(Cta<Tiles>::kBytes <= most_shared_bytes(kArch));
};

}  // namespace atomattn::sm80
