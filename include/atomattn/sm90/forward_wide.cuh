// A math warpgroup's loop over wide atoms.
//
// Each step starts two products: the scores of a tile, and the values of the tile before it. The warpgroups take
// turns to start theirs, so one's softmax runs beside another's products. The pairing goes on from one atom into the
// next, which keeps the tensor cores busy while results are stored.
#pragma once

#include "atomattn/core/output.cuh"
#include "atomattn/sm90/forward_config.cuh"
#include "atomattn/sm90/turns.cuh"
#include "atomattn/sm90/wgmma.cuh"

namespace atomattn::sm90 {

template <class Config>
class WideGroup {
  using Element = typename Config::Element;
  using ScoreMma = SharedMma<Element, Config::kKeys>;
  using Products = Accumulator<Config::kKeys>;
  using RowSoftmax = Softmax<RowsAsM, Element>;

 public:
  CUTE_DEVICE WideGroup(const ForwardArgs& args, const ForwardMaps& maps, ForwardShared<Config>& shared,
                        Rings<Config>& rings, int warp)
      : args_(args), maps_(maps), shared_(shared), rings_(rings), warp_(warp), turns_{warp / 4} {}

  // Runs the atom at the cursor, and the wide atoms that follow it.
  CUTE_DEVICE void run() {
    first_step();
    CUTE_NO_UNROLL
    while (remaining_tiles_ > 0 || go_on_to_next_atom()) step();
    start_values();
    finish_values();
    is_split() ? finish_part() : store_rows(atom(), finish_rows(atom()));
    rings_.atoms.release();
  }

 private:
  CUTE_DEVICE const Atom& atom() const { return rings_.atoms.slot(); }

  CUTE_DEVICE void first_step() {
    Products scores;
    rings_.queries.wait_full();
    start_scores(scores);
    turns_.pass();
    begin_atom();
    finish_scores<0>(look_up_tile(), scores);
    start_softmax(scores);
    weigh(scores);
  }

  // At an atom's start, the values are the last of the atom before it.
  CUTE_DEVICE void step() {
    const bool begins_atom = Config::kQueryStages > 1 && remaining_tiles_ == 0;
    Products scores;
    start_scores(scores);
    if (__builtin_expect(begins_atom, false)) begin_atom();
    const ListedKey tile = look_up_tile();
    start_values();
    turns_.pass();
    finish_scores<1>(tile, scores);
    if (__builtin_expect(begins_atom, false)) {
      auto finished = rings_.atoms.behind();
      const float2 factors = finish_rows(finished.slot());
      start_softmax(scores);
      wait_for_product<0>(out_);
      store_rows(finished.slot(), factors);
      finished.release();
      __syncwarp();
    }
    finish_values();
    weigh(scores);
  }

  CUTE_DEVICE bool go_on_to_next_atom() {
    // With one query tile, the next atom's queries are still on their way. A merge needs all the registers.
    if (Config::kQueryStages == 1 || is_split()) return false;
    auto next = rings_.atoms;
    next.advance();
    if (uniform(next.wait_full().is_narrow())) return false;  // so is the atom that says stop
    rings_.atoms = next;
    rings_.queries.wait_full();
    return true;
  }

  CUTE_DEVICE void begin_atom() {
    scores_ = scores_of<RowsAsM>(args_, atom(), 16 * warp_);
    first_key_ = uniform(first_tile_key(args_, atom()));
    remaining_tiles_ = num_key_tiles<Config::kKeys>(args_, atom());
  }

  CUTE_DEVICE void start_softmax(Products& scores) {
    softmax_ = {};
    softmax_.start(scores, scale());
    has_sums_ = false;
  }

  CUTE_DEVICE bool is_split() const { return uniform(atom().num_parts) > 1; }

  CUTE_DEVICE float2 finish_rows(const Atom& atom) const {
    return atomattn::finish_rows(args_, atom, 16 * warp_, {softmax_.total(0), softmax_.total(1)});
  }

  CUTE_DEVICE void store_rows(const Atom& atom, float2 factors) {
    if (!store_by_tma(atom, factors))
      atomattn::store_rows<Element>(args_, atom, 16 * warp_, RowsAsM::view(out_), factors);
  }

  CUTE_DEVICE void finish_part() {
    const RowStats stats[2] = {softmax_.total(0), softmax_.total(1)};
    store_part_and_merge<Element, Config::kDv>(args_, atom(), 16 * warp_, RowsAsM::view(out_), stats,
                                               [&] { return is_last(rings_.atoms); });
  }

  // Possible where the warp's rows form a box that ends inside the request, or that TMA clips at the tensor's end.
  CUTE_DEVICE bool store_by_tma(const Atom& atom, float2 factors) {
    if constexpr (Config::kHasOutputTile) {
      const int first_row = 16 * warp_;
      const bool is_clipped = atom.request.first_token + atom.request.num_tokens >= args_.total_q;
      if (!args_.rows_form_boxes || !uniform(first_row + 16 <= atom.num_rows || is_clipped)) return false;
      const RowPlace corner = place_of(args_, atom, first_row);
      wait_for_stores_to_read();
      stage_rows(shared_.output, first_row, out_, {factors.x, factors.y});
      store_box(shared_.output, first_row, maps_.out, corner.head, corner.token, corner.batch);
      return true;
    }
    return false;
  }

  // S = Q K^T
  CUTE_DEVICE void start_scores(Products& scores) {
    const auto queries = rows_of_group(rings_.queries.slot(), turns_.group);
    const auto keys = k_major(rings_.keys.wait_full());
    turns_.wait();
    multiply_async<ScoreMma, Config::kUsed>(queries, keys, scores);
  }

  CUTE_DEVICE ListedKey look_up_tile() const {
    return look_up_with_bits<Config::kFeatures, Config::kKeys>(args_.rule, atom().request, first_key_, [&](int r) {
      return identity_of<RowsAsM>(reread(args_), reread(atom()), 16 * warp_, r);
    });
  }

  template <int kPending>
  CUTE_DEVICE void finish_scores(const ListedKey& tile, Products& scores) {
    wait_for_product<kPending>(scores);
    rings_.keys.release();
    if (--remaining_tiles_ == 0) rings_.queries.release();
    apply_rule<Config::kFeatures>(args_, atom(), 16 * warp_, scores_, scores, tile);
  }

  // P = softmax(S)
  CUTE_DEVICE void weigh(Products& scores) {
    softmax_.weigh(scores, scale(), weights_, out_);
    apply_dropout<RowsAsM, Config::kFeatures>(args_, atom(), 16 * warp_, weights_, first_key_);
    first_key_ += Config::kKeys;
  }

  // O += P V
  CUTE_DEVICE void start_values() {
    add_product_async(weights_, rings_.values.wait_full(), out_, has_sums_);
    has_sums_ = true;
  }

  CUTE_DEVICE void finish_values() {
    wait_for_product<0>(out_);
    rings_.values.release();
  }

  CUTE_DEVICE float scale() const { return args_.rule.softmax_scale; }

  const ForwardArgs& args_;
  const ForwardMaps& maps_;
  ForwardShared<Config>& shared_;
  Rings<Config>& rings_;
  const int warp_;
  const Turns<Config::kMathGroups> turns_;

  RegisterOperand<Element, Config::kKeys> weights_;
  Accumulator<Config::kUsedV> out_;
  bool has_sums_;  // whether out_ holds any of this atom's tiles yet
  Scores<RowsAsM> scores_;
  RowSoftmax softmax_;
  int first_key_, remaining_tiles_;
};

}  // namespace atomattn::sm90
