// A math warpgroup's loop in backward. core/backward_pass.cuh has its maths.
#pragma once

#include "atomattn/sm90/backward_queries.cuh"
#include "atomattn/sm90/turns.cuh"

namespace atomattn::sm90 {

// Stands in for a member that a pass does not have.
struct Absent {
  template <class... Arguments>
  explicit CUTE_DEVICE Absent(Arguments&...) {}
};

template <class Config>
class BackwardGroup {
  using Element = typename Config::Element;
  using Shared = BackwardShared<Config>;
  using TileMma = SharedMma<Element, Config::kStreamed>;
  using Products = Accumulator<Config::kStreamed>;
  using Operand = RegisterOperand<Element, Config::kStreamed>;

 public:
  CUTE_DEVICE BackwardGroup(const BackwardArgs& args, Shared& shared, int warp)
      : args_(args),
        shared_(shared),
        warp_(warp),
        turns_{warp / 4},
        query_adder_(shared, warp),
        owned_(shared.own_ring()),
        for_scores_(shared.score_ring()),
        for_gradients_(shared.gradient_ring()) {}

  CUTE_DEVICE void run() {
    turns_.begin();
    for (auto atoms = shared_.atoms.start(); has_work(atoms); atoms.release()) {
      const Atom& atom = atoms.slot();
      Stream<Config> stream(args_, atom);
      first_token_ = uniform(atom.request.first_key);
      own_.begin(args_, atom, 16 * warp_);
      owned_.wait_full();
      own_.load_own_stats(args_, atom, 16 * warp_);
      step<false>(atom, stream);
      CUTE_NO_UNROLL
      while (stream.remaining > 0) step<true>(atom, stream);
      last_step(atom);
      own_.store(args_, atom, 16 * warp_);
    }
    wait_for_stores_to_read();
  }

 private:
  // Adds up the gradients of one tile, and finds P and dS of the next. Each product starts before the wait for the one
  // before it, in an order that keeps at most two tile-sized accumulators alive.
  template <bool kAdds>
  CUTE_DEVICE void step(const Atom& atom, Stream<Config>& stream) {
    Products scores, gradients;
    auto next_for_scores = for_scores_;
    if (kAdds && Config::kHasScoreGradients) next_for_scores.advance();
    const auto& for_scores = next_for_scores.wait_full();
    if constexpr (kAdds && Config::kAddsQueryGradients) query_adder_.prepare();
    turns_.wait();
    if constexpr (kAdds) start_gradients();
    multiply_async<TileMma>(own_rows(owned_.slot().for_scores), k_major(for_scores), scores, false);
    if constexpr (kAdds) finish_gradients<1>();
    const auto& for_gradients = for_gradients_.wait_full();
    if constexpr (Config::kHasScoreGradients) {
      multiply_async<TileMma>(own_rows(owned_.slot().for_gradients), k_major(for_gradients), gradients, false);
    }
    turns_.pass();
    if constexpr (kAdds && Config::kAddsQueryGradients) query_adder_.send(args_, atom.request);
    const int first_row = find_weights(atom, stream, scores, gradients);
    if constexpr (Config::kAddsQueryGradients) query_adder_.stage(score_gradients_, first_row, stream.head);
    stream.advance();
  }

  CUTE_DEVICE void last_step(const Atom& atom) {
    if constexpr (Config::kAddsQueryGradients) query_adder_.prepare();
    if constexpr (!Config::kAddsQueryGradients) owned_.release();
    turns_.wait();
    start_gradients();
    turns_.pass();
    if constexpr (Config::kAddsQueryGradients) {
      query_adder_.send(args_, atom.request);
      query_adder_.prepare();
      Accumulator<64> block;
      query_adder_.start(owned_.slot().for_scores, block);
      wait_for_product<0>(block);
      owned_.release();
      query_adder_.write(block, first_token_);
      query_adder_.send(args_, atom.request);
    }
    finish_gradients<0>();
  }

  // From S and dP, which are still on their way, to P and dS. Returns the tile's first row.
  CUTE_DEVICE int find_weights(const Atom& atom, const Stream<Config>& stream, Products& scores, Products& gradients) {
    const ListedKey tile = look_up<Config::kFeatures>(args_.rule, atom.request, stream.listed_row);
    wait_for_product<Config::kHasScoreGradients>(scores);
    if constexpr (!Config::kHasScoreGradients) for_scores_.release();
    const int first_row = own_.template weigh<Config::kFeatures>(
        args_, atom, 16 * warp_, tile, stream.head, scores, gradients,
        own_.query_stats(shared_.stats, for_gradients_.stage()), [&] { wait_for_product<0>(gradients); });
    if constexpr (Config::kHasScoreGradients) {
      round_into(gradients, score_gradients_);
      if constexpr (!Config::kHasValueGradients) for_gradients_.release();
    }
    if constexpr (Config::kHasValueGradients) round_into(scores, probabilities_);
    return first_row;
  }

  CUTE_DEVICE void start_gradients() {
    Accumulator<64> query_block;
    if constexpr (Config::kAddsQueryGradients) query_adder_.start(owned_.slot().for_scores, query_block);
    if constexpr (Config::kHasValueGradients) {
      multiply_async<RegisterMma<Element, Config::kDv, Major::MN>>(probabilities_, transposed(for_gradients_.slot()),
                                                                   own_.grad_values, true);
    }
    if constexpr (Config::kHasScoreGradients) {
      multiply_async<RegisterMma<Element, Config::kD, Major::MN>>(score_gradients_, transposed(for_scores_.slot()),
                                                                  own_.grad_own, true);
    }
    if constexpr (Config::kAddsQueryGradients) {
      wait_for_product<2>(query_block);
      query_adder_.write(query_block, first_token_);
      wait_for_product<1>(own_.grad_values);  // without this, ptxas finds no registers for the next scores
    }
  }

  template <int kPending>
  CUTE_DEVICE void finish_gradients() {
    cute::warpgroup_wait<kPending>();
    if constexpr (Config::kHasValueGradients) {
      warpgroup_fence_operand(own_.grad_values);
      for_gradients_.release();
    }
    if constexpr (Config::kHasScoreGradients) {
      warpgroup_fence_operand(own_.grad_own);
      for_scores_.release();
    }
  }

  template <class Tile>
  CUTE_DEVICE auto own_rows(const Tile& tile) const {
    return rows_of_group(tile, warp_ / 4);
  }

  const BackwardArgs& args_;
  Shared& shared_;
  const int warp_;
  const Turns<2> turns_;
  std::conditional_t<Config::kAddsQueryGradients, QueryGradientAdder<Config>, Absent> query_adder_;
  Cursor<typename Config::Owned, Config::kOwnStages> owned_;
  Cursor<typename Config::ScoreTile, Config::kScoreStages> for_scores_;
  Cursor<typename Config::GradientTile, Config::kGradientStages> for_gradients_;

  OwnRows<Config> own_;
  Operand probabilities_, score_gradients_;

  int first_token_;  // of the streamed rows
};

}  // namespace atomattn::sm90
