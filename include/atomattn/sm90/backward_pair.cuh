// The pass over keys for heads so large that dK and dV do not fit a thread's registers together.
//
// Both warpgroups own the same 64 keys, and each has one gradient and two of the four products:
//
//   for values    S = K Q^T      P = exp(S - LSE)     dV += P dO
//   for keys      dP = V dO^T    dS = P * (dP - D)    dK += dS Q
//
// The first passes P to the second, in float32 and from each thread to its counterpart.
#pragma once

#include <tuple>

#include "atomattn/sm90/backward_config.cuh"
#include "atomattn/sm90/turns.cuh"
#include "atomattn/sm90/wgmma.cuh"

namespace atomattn::sm90 {

template <class Config, bool kForValues>
class PairedGroup {
  using Element = typename Config::Element;
  using Shared = BackwardShared<Config>;
  using Products = Accumulator<Config::kStreamed>;
  static constexpr Features kFeatures = Config::kFeatures;
  static_assert(Config::kD == Config::kDv);

 public:
  // `warp` counts within the warpgroup.
  CUTE_DEVICE PairedGroup(const BackwardArgs& args, Shared& shared, int warp)
      : args_(args),
        shared_(shared),
        first_row_(16 * warp),
        atoms_(shared.atoms.start()),
        owned_(shared.own_ring()),
        queries_(shared.score_ring()),
        grad_o_(shared.gradient_ring()),
        weights_(shared.weights, shared.passing_barriers) {}

  CUTE_DEVICE void run() {
    turns_.begin();
    while (has_work(atoms_)) {
      stream_ = Stream<Config>(args_, atom());
      if constexpr (kForValues) own_.template begin<kFeatures>(args_, atom(), first_row_);
      owned_.wait_full();
      has_sums_ = false;
      step<true>();
      CUTE_NO_UNROLL
      while (stream_.remaining > 0) step<false>();
      atoms_.release();
      last_step();
    }
  }

 private:
  CUTE_DEVICE const Atom& atom() const { return atoms_.slot(); }

  // The operands of a tile's first product, and the streamed operand of its second.
  CUTE_DEVICE auto& own_tile() const { return kForValues ? owned_.slot().for_scores : owned_.slot().for_gradients; }
  CUTE_DEVICE auto& early() { return std::get<kForValues>(std::tie(grad_o_, queries_)); }
  CUTE_DEVICE auto& late() { return std::get<kForValues>(std::tie(queries_, grad_o_)); }

  // Adds up the gradient of one tile, and finds P or dS of the next.
  template <bool kIsFirst>
  CUTE_DEVICE void step() {
    Products products;
    turns_.wait();
    if constexpr (!kIsFirst) start_gradient();
    multiply_async<SharedMma<Element, Config::kStreamed>, Config::kD>(rows_of_group(own_tile(), 0),
                                                                      k_major(early().wait_full()), products);
    const ListedKey tile = own_.template look_up<kFeatures, Config::kStreamed>(args_, atom(), first_row_, stream_);
    if constexpr (!kIsFirst) finish_gradient<1>();
    turns_.pass();
    late().wait_full();
    wait_for_product<0>(products);
    kForValues ? find_probabilities(tile, products) : find_score_gradients(tile, products);
    early().release();
    round_into(products, operand_);
    stream_.advance();
  }

  // The gradient takes the place of the operand that only this warpgroup has read.
  CUTE_DEVICE void last_step() {
    turns_.wait();
    start_gradient();
    turns_.pass();
    finish_gradient<0>();
    const float factor = kForValues ? args_.rule.dropout.scale : args_.scale_softmax;
    stage_rows(own_tile(), first_row_, gradient_, {factor, factor});
    owned_.release();
    __syncwarp();
  }

  // What is passed on is dS for a dP - D of 1, which takes in the cap's slope.
  CUTE_DEVICE void find_probabilities(const ListedKey& tile, Products& scores) {
    Products weights;
    clear(weights);
    own_.template weigh<kFeatures>(args_, atom(), first_row_, tile, stream_.head, scores, weights,
                                   std::pair(stats().first, ByRow{{-1.f, -1.f}}), [] {});
    auto& passed = weights_.wait_empty();
    CUTE_UNROLL
    for (int i = 0; i < size(weights); i += 4)
      passed[i / 4][thread()] = {weights(i), weights(i + 1), weights(i + 2), weights(i + 3)};
    weights_.full().arrive_as_warp();
    weights_.advance();
  }

  CUTE_DEVICE void find_score_gradients(const ListedKey& tile, Products& gradients) {
    if (kFeatures == Features::all && __builtin_expect(args_.rule.dropout.is_on, false)) {
      through_dropout(gradients, args_.rule.dropout,
                      own_.template find_kept<Products>(args_, atom(), first_row_, tile.place(), stream_.head));
    }
    Products weights;
    const auto& passed = weights_.wait_full();
    CUTE_UNROLL
    for (int i = 0; i < size(weights); i += 4) {
      const float4 four = passed[i / 4][thread()];
      weights(i) = four.x, weights(i + 1) = four.y, weights(i + 2) = four.z, weights(i + 3) = four.w;
    }
    to_score_gradients(gradients, weights, stats().second);
    weights_.release();
  }

  CUTE_DEVICE void start_gradient() {
    add_product_async(operand_, late().slot(), gradient_, has_sums_);
    has_sums_ = true;
  }

  template <int kPending>
  CUTE_DEVICE void finish_gradient() {
    wait_for_product<kPending>(gradient_);
    late().release();
  }

  CUTE_DEVICE auto stats() const { return own_.query_stats(shared_.stats, grad_o_.stage()); }
  CUTE_DEVICE int thread() const { return 2 * first_row_ + lane_id(); }

  const BackwardArgs& args_;
  Shared& shared_;
  const int first_row_;
  const Turns<2> turns_{kForValues ? 0 : 1};
  AtomRing::Position atoms_;
  Cursor<typename Config::Owned, 1> owned_;
  Cursor<typename Config::ScoreTile, Config::kScoreStages> queries_;
  Cursor<typename Config::GradientTile, Config::kGradientStages> grad_o_;
  Cursor<PassedWeights<Config>, 2> weights_;

  OwnRows<Config> own_;  // for the scores alone
  Stream<Config> stream_;
  RegisterOperand<Element, Config::kStreamed> operand_;  // P or dS
  Accumulator<Config::kD> gradient_;
  bool has_sums_;  // whether it holds any of this atom's tiles yet
};

}  // namespace atomattn::sm90
