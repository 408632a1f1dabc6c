// A math warpgroup's loop over wide atoms.
//
// Each step starts two products: the scores of a tile, and the values of the tile before it. The warpgroups take
// turns to start theirs, so one's softmax runs beside another's products. The pairing goes on from one atom into the
// next, which keeps the tensor cores busy while results are stored.
#pragma once

#include "atomattn/core/output.cuh"
#include "atomattn/sm90/forward_config.cuh"
#include "atomattn/sm90/wgmma.cuh"

namespace atomattn::sm90 {

template <class Config>
struct Turns {
  int group;

  CUTE_DEVICE void begin() const {
    if (group == Config::kMathGroups - 1) pass();
  }
  CUTE_DEVICE void wait() const { sync_at(kFirstTurn + group, 256); }
  CUTE_DEVICE void pass() const { arrive_at(kFirstTurn + (group == Config::kMathGroups - 1 ? 0 : group + 1), 256); }
};

CUTE_DEVICE void trace_event(const ForwardArgs& args, int kind) {
#ifdef TRACE
  if (args.trace && threadIdx.x == 128) {
    int64_t now;
    asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now));
    __shared__ int count;
    if (kind == 0) count = 0;
    if (count < 256) args.trace[blockIdx.x * 256 + count++] = now * 8 + kind;
  }
#endif
}

template <class Config>
class WideGroup {
  using Element = typename Config::Element;
  using ScoreMma = SharedMma<Element, Config::kKeys>;
  using ValueMma = RegisterMma<Element, Config::kDv, Major::MN>;
  using Products = Accumulator<Config::kKeys>;
  using Rescale = Softmax<RowsAsM>::Rescale;

 public:
  CUTE_DEVICE WideGroup(const ForwardArgs& args, Rings<Config>& rings, int warp) : args_(args), rings_(rings), warp_(warp), turns_{warp / 4} {}

  // Runs the atom at the cursor, and the wide atoms that follow it.
  CUTE_DEVICE void run() {
    begin_atom(rings_.atoms.slot());
    first_step();
    while (true) {
      CUTE_NO_UNROLL
      while (remaining_tiles_ > 0) step<true>();

      // With one query tile, the next atom's queries are still on their way.
      if constexpr (Config::kQueryStages == 1) break;
      auto next = rings_.atoms;
      next.advance();
      if (uniform(next.wait_full().is_narrow())) break;  // so is the atom that says stop

      const auto finished = softmax_;
      begin_atom(next.slot());
      step<false>();
      finish_atom(finished);
      clear(out_);
    }
    start_values();
    finish_values();
    finish_atom(softmax_);
  }

 private:
  CUTE_DEVICE void first_step() {
    Products products;
    start_scores(products);
    turns_.pass();
    clear(out_);
    weigh_scores<0>(products);
    round_into(products, weights_);
  }

  template <bool kSameAtom>
  CUTE_DEVICE void step() {
    Products products;
    start_scores(products);
    start_values();
    turns_.pass();
    const Rescale rescale = weigh_scores<1>(products);
    // The branch also stops the compiler from waiting for the values before it has computed the weights.
    warpgroup_fence_operand(products);
    if (kSameAtom && rescale.needed) {
      wait_for_product<0>(out_);
      rescale.apply(out_);
    }
    finish_values();
    round_into(products, weights_);
  }

  CUTE_DEVICE void begin_atom(const Atom& atom) {
    scores_ = scores_of<RowsAsM>(args_, atom, 16 * warp_);
    softmax_ = {};
    first_key_ = uniform(first_tile_key(args_, atom));
    remaining_tiles_ = num_key_tiles<Config::kKeys>(args_, atom);
    rings_.queries.wait_full();
  }

  CUTE_DEVICE void finish_atom(const Softmax<RowsAsM>& softmax) {
    finish_wide_rows<Element, Config::kDv>(args_, rings_.atoms.slot(), warp_, out_, softmax);
    rings_.atoms.release();
    trace_event(args_, 2);
  }

  // S = Q K^T
  CUTE_DEVICE void start_scores(Products& products) {
    const auto queries = local_tile(k_major(rings_.queries.slot()), Shape<Int<64>, Int<Config::kD>>{}, cute::make_coord(opaque(turns_.group), 0));
    const auto keys = k_major(rings_.keys.wait_full());
    turns_.wait();
    multiply_async<ScoreMma>(queries, keys, products, false);
  }

  // P = softmax(S)
  template <int kPending>
  CUTE_DEVICE Rescale weigh_scores(Products& products) {
    wait_for_product<kPending>(products);
    rings_.keys.release();
    if (--remaining_tiles_ == 0) rings_.queries.release();
    scores_.apply(args_, products, first_key_);
    first_key_ += Config::kKeys;
    return softmax_.weigh(products, scores_.remaining_scale(args_));
  }

  // O += P V
  CUTE_DEVICE void start_values() { multiply_async<ValueMma>(weights_, transposed(rings_.values.wait_full()), out_, true); }

  CUTE_DEVICE void finish_values() {
    wait_for_product<0>(out_);
    rings_.values.release();
  }

  const ForwardArgs& args_;
  Rings<Config>& rings_;
  const int warp_;
  const Turns<Config> turns_;

  RegisterOperand<Element, Config::kKeys> weights_;
  Accumulator<Config::kDv> out_;
  Scores<RowsAsM> scores_;
  Softmax<RowsAsM> softmax_;
  int first_key_, remaining_tiles_;
};

}  // namespace atomattn::sm90
