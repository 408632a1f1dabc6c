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
  using QueryBlock = Accumulator<64>;
  static constexpr bool kIsFused = Config::kAddsQueryGradients, kGoesOn = Config::kOwnStages > 1;

 public:
  CUTE_DEVICE BackwardGroup(const BackwardArgs& args, Shared& shared, int warp)
      : args_(args),
        shared_(shared),
        warp_(warp),
        turns_{warp / 4},
        query_adder_(shared, warp),
        atoms_(shared.atoms.start()),
        owned_(shared.own_ring()),
        for_scores_(shared.score_ring()),
        for_gradients_(shared.gradient_ring()) {}

  CUTE_DEVICE void run() {
    turns_.begin();
    while (has_work(atoms_)) {
      first_step();
      CUTE_NO_UNROLL
      while (stream_.remaining > 0 || go_on_to_next_atom()) step();
      last_step();
    }
    wait_for_stores_to_read();
  }

 private:
  CUTE_DEVICE const Atom& atom() const { return atoms_.slot(); }

  CUTE_DEVICE void first_step() {
    Products scores, gradients;
    begin_atom();
    find_own_stats();
    has_sums_ = false;
    turns_.wait();
    const auto tile = start_scores(for_scores_.wait_full(), scores);
    start_score_gradients(gradients);
    turns_.pass();
    find_weights(tile, scores, gradients);
  }

  // Adds up the gradients of one tile, and finds P and dS of the next, which may begin another atom. Each product
  // starts before the wait for the one before it, in an order that keeps at most two tile-sized accumulators alive.
  CUTE_DEVICE void step() {
    const bool begins_atom = kGoesOn && stream_.remaining == 0;
    Products scores, gradients;
    QueryBlock block;
    auto next_for_scores = for_scores_;
    if (Config::kHasScoreGradients) next_for_scores.advance();
    if (begins_atom) begin_atom();
    turns_.wait();
    start_gradients();
    if constexpr (kIsFused) {
      query_adder_.start(owned_.slot().for_scores, block);
      finish_gradients<1>();
    }
    const auto tile = start_scores(next_for_scores.wait_full(), scores);
    if constexpr (kIsFused) {
      query_adder_.template write<1>(args_, atom().request, block);
    } else {
      finish_gradients<1>();
    }
    start_score_gradients(gradients);
    pass_turn();
    if (begins_atom) find_own_stats();
    find_weights(tile, scores, gradients);
    if (begins_atom) stage_results();
  }

  CUTE_DEVICE void last_step() {
    turns_.wait();
    start_gradients();
    if constexpr (kIsFused) {
      finish_fused_atom();
    } else {
      turns_.pass();
      finish_gradients<0>();
      stage_results();
    }
  }

  // Two tiles' grad_q are still due. The next K and V then load while the results leave from the registers.
  CUTE_DEVICE void finish_fused_atom() {
    QueryBlock block, last_block;
    query_adder_.start(owned_.slot().for_scores, block);
    finish_gradients<1>();
    query_adder_.template write<0>(args_, atom().request, block);
    pass_turn();

    turns_.wait();
    query_adder_.start(owned_.slot().for_scores, last_block);
    query_adder_.template write<0>(args_, atom().request, last_block);
    owned_.behind().release();
    pass_turn();
    own_.store(args_, atom(), 16 * warp_);
    atoms_.release();
  }

  CUTE_DEVICE bool go_on_to_next_atom() {
    owned_.advance();
    if (!kIsFused) atoms_.release();
    return kGoesOn && has_work(atoms_);
  }

  CUTE_DEVICE void begin_atom() {
    stream_ = Stream<Config>(args_, atom());
    own_.template begin<Config::kFeatures>(args_, atom(), 16 * warp_);
    owned_.wait_full();
    if (!Config::kFindsDeltas) own_.load_own_stats(args_, atom(), 16 * warp_);
  }

  CUTE_DEVICE void find_own_stats() {
    if constexpr (Config::kFindsDeltas) own_.find_own_stats(args_, atom(), 16 * warp_, owned_.slot().for_gradients);
  }

  // S
  CUTE_DEVICE ListedKey start_scores(const typename Config::ScoreTile& streamed, Products& scores) {
    multiply_async<TileMma, Config::kUsed>(own_rows(owned_.slot().for_scores), k_major(streamed), scores);
    return own_.template look_up<Config::kFeatures, Config::kStreamed>(args_, atom(), 16 * warp_, stream_);
  }

  // dP
  CUTE_DEVICE void start_score_gradients(Products& gradients) {
    const auto& streamed = for_gradients_.wait_full();
    if constexpr (Config::kHasScoreGradients)
      multiply_async<TileMma, Config::kUsedV>(own_rows(owned_.slot().for_gradients), k_major(streamed), gradients);
  }

  // One fence serves a fused pass's staged dS and its block of grad_q.
  CUTE_DEVICE void pass_turn() {
    if constexpr (kIsFused) fence_own_writes();
    turns_.pass();
    if constexpr (kIsFused) query_adder_.send();
  }

  // From S and dP, which are still on their way, to P and dS.
  CUTE_DEVICE void find_weights(const ListedKey& tile, Products& scores, Products& gradients) {
    wait_for_product<Config::kHasScoreGradients>(scores);
    if constexpr (!Config::kHasScoreGradients) for_scores_.release();
    const int first_row = own_.template weigh<Config::kFeatures>(
        args_, atom(), 16 * warp_, tile, stream_.head, scores, gradients,
        own_.query_stats(shared_.stats, for_gradients_.stage()), [&] { wait_for_product<0>(gradients); });
    if constexpr (Config::kHasScoreGradients) {
      round_into(gradients, score_gradients_);
      if constexpr (!Config::kHasValueGradients) for_gradients_.release();
    }
    if constexpr (Config::kHasValueGradients) round_into(scores, probabilities_);
    if constexpr (kIsFused) query_adder_.stage(score_gradients_, first_row, stream_.head);
    stream_.advance();
  }

  // dV, and dK or dQ
  CUTE_DEVICE void start_gradients() {
    if constexpr (Config::kHasValueGradients)
      add_product_async(probabilities_, for_gradients_.slot(), own_.grad_values, has_sums_);
    if constexpr (Config::kHasScoreGradients)
      add_product_async(score_gradients_, for_scores_.slot(), own_.grad_own, has_sums_);
    has_sums_ = true;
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

  // Of the atom before the owned cursor.
  CUTE_DEVICE void stage_results() {
    auto finished = owned_.behind();
    auto& tiles = finished.slot();
    const float scale = args_.scale_softmax, keep = Config::kFeatures == Features::all ? args_.rule.dropout.scale : 1.f;
    if constexpr (Config::kHasScoreGradients) stage_rows(tiles.for_scores, 16 * warp_, own_.grad_own, {scale, scale});
    if constexpr (Config::kHasValueGradients) stage_rows(tiles.last(), 16 * warp_, own_.grad_values, {keep, keep});
    finished.release();
    __syncwarp();  // or the loop would end in the branch around one lane's arrival, and seem divergent
    has_sums_ = false;
  }

  template <class Tile>
  CUTE_DEVICE auto own_rows(const Tile& tile) const {
    return rows_of_group(tile, warp_ / 4);
  }

  const BackwardArgs& args_;
  Shared& shared_;
  const int warp_;
  const Turns<2> turns_;
  std::conditional_t<kIsFused, QueryGradientAdder<Config>, Absent> query_adder_;
  AtomRing::Position atoms_;
  Cursor<typename Config::Owned, Config::kOwnStages> owned_;
  Cursor<typename Config::ScoreTile, Config::kScoreStages> for_scores_;
  Cursor<typename Config::GradientTile, Config::kGradientStages> for_gradients_;

  OwnRows<Config> own_;
  Stream<Config> stream_;
  bool has_sums_;  // whether the gradients hold any of this atom's tiles yet
  Operand probabilities_, score_gradients_;
};

}  // namespace atomattn::sm90
