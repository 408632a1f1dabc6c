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
  using ValueMma = RegisterMma<Element, Config::kDv, Major::MN>;
  using Products = Accumulator<Config::kKeys>;
  using RowSoftmax = Softmax<RowsAsM, Element>;

 public:
  CUTE_DEVICE WideGroup(const ForwardArgs& args, const ForwardMaps& maps, ForwardShared<Config>& shared,
                        Rings<Config>& rings, int warp)
      : args_(args), maps_(maps), shared_(shared), rings_(rings), warp_(warp), turns_{warp / 4} {}

  // Runs the atom at the cursor, and the wide atoms that follow it.
  CUTE_DEVICE void run() {
    first_step();
    while (true) {
      CUTE_NO_UNROLL
      while (remaining_tiles_ > 0) step();

      // With one query tile, the next atom's queries are still on their way.
      if constexpr (Config::kQueryStages == 1) break;
      if (is_split()) break;  // a merge needs all the registers
      auto next = rings_.atoms;
      next.advance();
      if (uniform(next.wait_full().is_narrow())) break;  // so is the atom that says stop
      step_into(next.slot());
    }
    start_values();
    finish_values();
    is_split() ? finish_part() : finish_atom(softmax_);
  }

 private:
  CUTE_DEVICE void first_step() {
    Products scores;
    rings_.queries.wait_full();
    start_scores(scores);
    turns_.pass();
    begin_atom(rings_.atoms.slot());
    clear(out_);
    finish_scores<0>(rings_.atoms.slot(), scores);
    softmax_.start(scores, scale());
    weigh(scores);
  }

  CUTE_DEVICE void step() {
    Products scores;
    start_scores(scores);
    start_values();
    turns_.pass();
    finish_scores<1>(rings_.atoms.slot(), scores);
    finish_values();
    weigh(scores);
  }

  // The last values of one atom, with the first scores of the next.
  CUTE_DEVICE void step_into(const Atom& next) {
    Products scores;
    rings_.queries.wait_full();
    start_scores(scores);
    start_values();
    turns_.pass();
    const RowSoftmax finished = softmax_;
    begin_atom(next);
    finish_scores<1>(next, scores);
    softmax_.start(scores, scale());
    finish_values();
    finish_atom(finished);
    clear(out_);
    weigh(scores);
  }

  CUTE_DEVICE void begin_atom(const Atom& atom) {
    scores_ = scores_of<RowsAsM>(args_, atom, 16 * warp_);
    softmax_ = {};
    first_key_ = uniform(first_tile_key(args_, atom));
    remaining_tiles_ = num_key_tiles<Config::kKeys>(args_, atom);
  }

  CUTE_DEVICE bool is_split() const { return uniform(rings_.atoms.slot().num_parts) > 1; }

  CUTE_DEVICE void finish_atom(const RowSoftmax& softmax) {
    const Atom& atom = rings_.atoms.slot();
    const RowStats stats[2] = {softmax.total(0), softmax.total(1)};
    const float2 factors = finish_rows(args_, atom, 16 * warp_, stats);
    if (!store_by_tma(atom, factors)) store_rows<Element>(args_, atom, 16 * warp_, RowsAsM::view(out_), factors);
    rings_.atoms.release();
  }

  CUTE_DEVICE void finish_part() {
    const RowStats stats[2] = {softmax_.total(0), softmax_.total(1)};
    store_part_and_merge<Element, Config::kDv>(args_, rings_.atoms.slot(), 16 * warp_, RowsAsM::view(out_), stats,
                                               [&] { return is_last(rings_.atoms); });
    rings_.atoms.release();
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
    multiply_async<ScoreMma>(queries, keys, scores, false);
  }

  template <int kPending>
  CUTE_DEVICE void finish_scores(const Atom& atom, Products& scores) {
    const ListedKey tile = look_up<Config::kFeatures>(args_.rule, atom.request, first_key_);
    wait_for_product<kPending>(scores);
    rings_.keys.release();
    if (--remaining_tiles_ == 0) rings_.queries.release();
    apply_rule<Config::kFeatures>(args_, atom, 16 * warp_, scores_, scores, tile);
  }

  // P = softmax(S)
  CUTE_DEVICE void weigh(Products& scores) {
    softmax_.weigh(scores, scale(), weights_, out_);
    apply_dropout<RowsAsM, Config::kFeatures>(args_, rings_.atoms.slot(), 16 * warp_, weights_, first_key_);
    first_key_ += Config::kKeys;
  }

  // O += P V
  CUTE_DEVICE void start_values() {
    multiply_async<ValueMma>(weights_, transposed(rings_.values.wait_full()), out_, true);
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
  Accumulator<Config::kDv> out_;
  Scores<RowsAsM> scores_;
  RowSoftmax softmax_;
  int first_key_, remaining_tiles_;
};

}  // namespace atomattn::sm90
