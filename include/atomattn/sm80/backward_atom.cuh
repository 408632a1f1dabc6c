// One warp's work on an atom of any backward pass. core/backward_pass.cuh has its maths.
#pragma once

#include "atomattn/sm80/backward_queries.cuh"

namespace atomattn::sm80 {

template <class Config>
class BackwardWarp {
  using Element = typename Config::Element;
  using Tiles = typename Config::Tiles;
  using Rounded = RegisterOperand<Element, Config::kSlice>;
  static constexpr int kBlocks = Config::kBlocks, kTeam = Config::kTeam, kStages = Config::kStages;
  static constexpr bool kOwnsKeys = Config::kOwnsKeys;
  static constexpr int kPieces = QueryGradientAdder<Config>::kPieces;

 public:
  CUTE_DEVICE BackwardWarp(const BackwardArgs& args, const Atom& atom, Tiles& tiles, unsigned warp)
      : args_(args), atom_(atom), tiles_(tiles), warp_(warp), stream_(args, atom) {}

  CUTE_DEVICE void run(AtomFinder& finder) {
    load<kOwnsKeys>(tiles_.owned, atom_.request.first_token + atom_.first_row, atom_.kv_head, atom_.num_rows);
    load_streamed(0);
    if (warp_ == 0) finder.look_ahead(args_.walk);
    CUTE_UNROLL
    for (int m = 0; m < kBlocks; ++m) {
      own_[m].begin(args_, atom_, first_row() + 16 * m);
      own_[m].clear_gradients();
      own_[m].load_own_stats(args_, atom_, first_row() + 16 * m);
      if (member() == 0 && lane_id() % 4 == 0) kept_scores(m) = own_[m].scores;
    }
    wait_for_tiles<0>();
    CUTE_NO_UNROLL
    for (int stage = 0; stream_.remaining > 0; stage ^= kStages - 1) step(stage);
    CUTE_UNROLL
    for (int m = 0; m < kBlocks; ++m) own_[m].store(args_, atom_, first_row() + 16 * m, member());
  }

 private:
  CUTE_DEVICE int first_row() const { return warp_ / kTeam * 16 * kBlocks; }
  CUTE_DEVICE int member() const { return warp_ % kTeam; }
  CUTE_DEVICE auto& kept_scores(int m) const { return tiles_.scores[first_row() / 2 + 8 * m + RowsAsM::row(0)]; }

  CUTE_DEVICE void step(int stage) {
    // Read anew, or ptxas would keep every address that follows from it in a register of its own.
    warp_ = warp_id();
    const int listed_row = stream_.listed_row, head = stream_.head;
    stream_.advance();
    if (kStages == 2 && stream_.remaining > 0) load_streamed(stage ^ 1);

    CUTE_NO_UNROLL
    for (int slice = 0; slice < Config::kShare; slice += Config::kSlice)
      run_slice(stage, listed_row, head, member() * Config::kShare + slice);
    if constexpr (kTeam > 1) {
      __syncthreads();
      if constexpr (kPieces == 2) add_queries(0, listed_row, head);
      const auto passed = [&](int column) {
        return left_operand<SumOver::kColumns>(tiles_.passed, first_row(), column);
      };
      add_gradients<Config::kStreamed>(passed(Config::kStreamed), passed(0), stage, 0);
    }
    // With one stage, the next tile loads while grad_q is added up, or while the SM's other CTA works.
    if (kStages == 1 || (kTeam == 1 && Config::kAddsQueryGradients)) __syncthreads();
    if (kStages == 1 && stream_.remaining > 0) load_streamed(0);
    add_queries(kPieces - 1, listed_row, head);
    wait_for_tiles<0>();
  }

  CUTE_DEVICE void add_queries(int piece, int listed_row, int head) const {
    if constexpr (Config::kAddsQueryGradients) {
      QueryGradientAdder<Config>::add(args_, atom_.request, tiles_, warp_, piece, place_of(listed_row), head);
    }
  }

  // Finds P and dS for the slice at `first` in a streamed tile, and uses them or passes them on.
  CUTE_DEVICE void run_slice(int stage, int listed_row, int head, int first) {
    const auto& streamed = tiles_.streamed[stage];
    Accumulator<Config::kSlice> scores[kBlocks], gradients[kBlocks];
    Rounded probabilities[kBlocks], score_gradients[kBlocks];
    multiply<Config::kD>(left_operand<SumOver::kColumns>(tiles_.owned.for_scores, first_row()),
                         right_operand<SumOver::kColumns>(streamed.for_scores, first), scores);
    __syncwarp();  // or ptxas loads ahead for both products at once, and runs out of registers
    multiply<Config::kDv>(left_operand<SumOver::kColumns>(tiles_.owned.for_gradients, first_row()),
                          right_operand<SumOver::kColumns>(streamed.for_gradients, first), gradients);
    CUTE_UNROLL
    for (int m = 0; m < kBlocks; ++m) {
      own_[m].scores = kept_scores(m);
      own_[m].template weigh<Config::kFeatures>(args_, atom_, first_row() + 16 * m, listed_row + first, head, scores[m],
                                                gradients[m], own_[m].query_stats(tiles_.stats, stage, first), [] {});
      round_into(scores[m], probabilities[m]);
      round_into(gradients[m], score_gradients[m]);
    }
    if constexpr (Config::kPassesProbabilities)
      store_operand(tiles_.passed, first_row(), Config::kStreamed + first, probabilities);
    if constexpr (Config::kPassesScoreGradients) store_operand(tiles_.passed, first_row(), first, score_gradients);
    if constexpr (kTeam == 1)
      add_gradients<Config::kSlice>(InRegisters(probabilities), InRegisters(score_gradients), stage, first);
  }

  // For kCount streamed rows from `first` on.
  template <int kCount, class Operand>
  CUTE_DEVICE void add_gradients(const Operand& probabilities, const Operand& score_gradients, int stage, int first) {
    const auto own_columns = [&]<class Tile>(const Tile& tile) {
      return right_operand<SumOver::kRows>(tile, first, member() * (Tile::kColumns / kTeam));
    };
    if constexpr (Config::kHasValueGradients) {
      accumulate<kBlocks, kCount>(probabilities, own_columns(tiles_.streamed[stage].for_gradients),
                                  [&](int m) -> auto& { return own_[m].grad_values; });
    }
    accumulate<kBlocks, kCount>(score_gradients, own_columns(tiles_.streamed[stage].for_scores),
                                [&](int m) -> auto& { return own_[m].grad_own; });
  }

  // Rows from `count` on become zeros.
  template <bool kAreKeys, class Operands>
  CUTE_DEVICE void load(Operands& operands, int first_token, int head, int count) const {
    const auto rows_of = [&](const HeadTensor& tensor, int num_columns) {
      return StridedRows<Element>{row_of<Element>(tensor, atom_.request.batch, first_token, head), tensor.row_stride,
                                  count, num_columns};
    };
    load_strided<Config::kWarps>(operands.for_scores, warp_, rows_of(kAreKeys ? args_.k : args_.q, args_.d));
    load_strided<Config::kWarps>(operands.for_gradients, warp_, rows_of(kAreKeys ? args_.v : args_.grad_o, args_.dv));
  }

  CUTE_DEVICE void load_streamed(int stage) {
    const int first = place_of(stream_.listed_row);
    load<!kOwnsKeys>(tiles_.streamed[stage], atom_.request.first_key + first, stream_.head,
                     atom_.request.num_keys - first);
    if (kOwnsKeys && warp_ == Config::kWarps - 1)
      load_stats<Config>(args_, atom_.request, first, stream_.head, tiles_.stats[stage]);
    cute::cp_async_fence();
  }

  CUTE_DEVICE int place_of(int listed_row) const {
    return Config::kFeatures == Features::none ? listed_row : args_.rule.lists.key_of(atom_.request, listed_row);
  }

  const BackwardArgs& args_;
  const Atom& atom_;
  Tiles& tiles_;
  unsigned warp_;
  Stream<Config> stream_;
  OwnRows<typename Config::Member> own_[kBlocks];
};

}  // namespace atomattn::sm80
