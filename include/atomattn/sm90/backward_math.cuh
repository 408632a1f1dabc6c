// A math warpgroup's loop in backward. Named here for an owner of keys, where every matrix is transposed:
//
//   S = K Q^T    P = exp(S - LSE)    dP = V dO^T    dS = P * (dP - D)
//   dV += P dO    dK += dS Q    dQ += dS^T K
//
// An owner of queries swaps the sides, and its second line is only dQ += dS K.
#pragma once

#include "atomattn/core/output.cuh"
#include "atomattn/sm90/backward_config.cuh"
#include "atomattn/sm90/wgmma.cuh"

namespace atomattn::sm90 {

template <class Config>
class BackwardGroup {
  using Element = typename Config::Element;
  using Shared = BackwardShared<Config>;
  using TileMma = SharedMma<Element, Config::kStreamed>;
  using Products = Accumulator<Config::kStreamed>;
  using Operand = RegisterOperand<Element, Config::kStreamed>;
  using QueryGradient = Accumulator<64>;

 public:
  CUTE_DEVICE BackwardGroup(const BackwardArgs& args, Shared& shared, int warp)
      : args_(args), shared_(shared), warp_(warp), owned_(shared.own_ring()), for_scores_(shared.score_ring()), for_gradients_(shared.gradient_ring()) {}

  CUTE_DEVICE void run() {
#ifdef BWD_TURNS
    if (!Config::kAddsQueryGradients && warp_ >= 4) arrive_at(1, 256);
#endif
    for (auto atoms = shared_.atoms.start(); has_work(atoms); atoms.release()) {
      const Atom& atom = atoms.slot();
      Stream<Config> stream(args_, atom);
      begin_atom(atom);
      step<false, true>(atom, stream);
      CUTE_NO_UNROLL
      while (stream.remaining > 0) step<true, true>(atom, stream);
      step<true, false>(atom, stream);
      store_gradients(atom);
    }
    wait_for_stores_to_read();
  }

 private:
  CUTE_DEVICE void begin_atom(const Atom& atom) {
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int row = atom.first_row + min(16 * warp_ + RowsAsM::row(r), atom.num_rows - 1);
      scores_.keys[r] = Band::of(args_.walk).visible(atom, row);
    }
    clear(grad_own_);
    clear(grad_values_);
    owned_.wait_full();
    if constexpr (!Config::kOwnsKeys) {
      CUTE_UNROLL
      for (int r = 0; r < 2; ++r) {
        const int row = atom.first_row + min(16 * warp_ + RowsAsM::row(r), atom.num_rows - 1);
        const int64_t index = query_index(args_, atom.request.batch, atom.request.first_token + row, atom.kv_head);
        own_lse_.values[r] = __ldcg(args_.softmax_lse_log2_ptr + index);
        own_deltas_.values[r] = __ldcg(args_.dsoftmax_sum + index);
      }
    }
  }

  // Adds up the gradients of one tile, and finds P and dS of the next. Each product starts before the wait for the one
  // before it, in an order that keeps at most two tile-sized accumulators alive.
  template <bool kAdds, bool kHasNext>
  CUTE_DEVICE void step(const Atom& atom, Stream<Config>& stream) {
    constexpr bool kAddsQueries = kAdds && Config::kAddsQueryGradients;
    QueryGradient grad_queries;
    Products scores;
#ifdef BWD_TURNS
    if (!Config::kAddsQueryGradients) sync_at(1 + warp_ / 4, 256);
#endif
    if constexpr (kAdds) start_own_gradients();
    if constexpr (kAddsQueries) {
      start_query_gradient(grad_queries);
      finish_own_gradients<1>();
    }
    if constexpr (kHasNext) {
      auto next = for_scores_;
      if (kAdds && !kAddsQueries && Config::kHasScoreGradients) next.advance();
      multiply_async<TileMma>(own_rows(owned_.slot().for_scores), k_major(next.wait_full()), scores, false);
    }
    if constexpr (kAddsQueries) wait_for_product<kHasNext>(grad_queries);
    if constexpr (kAdds && !kAddsQueries) finish_own_gradients<kHasNext>();
    if constexpr (!kHasNext) owned_.release();
    if constexpr (kAddsQueries) add_query_gradient(atom.request, grad_queries);
#ifdef BWD_TURNS
    if (!Config::kAddsQueryGradients) arrive_at(2 - warp_ / 4, 256);
#endif
    if constexpr (kHasNext) {
      find_weights(scores, stream.first_row);
      last_row_ = stream.first_row, last_head_ = stream.head;
      stream.advance();
    }
  }

  // From S, which is still on its way, to P and dS.
  CUTE_DEVICE void find_weights(Products& scores, int first_row) {
    const auto& for_gradients = for_gradients_.wait_full();
    Products gradients;
    if constexpr (Config::kHasScoreGradients) {
      multiply_async<TileMma>(own_rows(owned_.slot().for_gradients), k_major(for_gradients), gradients, false);
    }
    wait_for_product<Config::kHasScoreGradients>(scores);
    if constexpr (!Config::kHasScoreGradients) for_scores_.release();
    scores_.apply(args_.rule, scores, first_row);
    const auto [lse, deltas] = query_stats();
    to_probabilities(scores, args_.rule.softmax_scale, lse);

    if constexpr (Config::kHasScoreGradients) {
#ifndef NO_SPLIT
      // The loop in this wait stops the compiler from waiting for dP before it has computed P.
      warpgroup_fence_operand(scores);
      for_gradients_.wait_full();
#endif
      wait_for_product<0>(gradients);
      to_score_gradients(gradients, scores, deltas);
      round_into(gradients, score_gradients_);
      if constexpr (!Config::kHasValueGradients) for_gradients_.release();
    }
    if constexpr (Config::kHasValueGradients) round_into(scores, probabilities_);
    if constexpr (Config::kAddsQueryGradients) stage_operand(shared_.query_gradients.score_gradients[parity_], 16 * warp_, score_gradients_);
  }

  CUTE_DEVICE auto query_stats() const {
    if constexpr (Config::kOwnsKeys) {
      const auto& stats = shared_.stats[for_gradients_.stage()];
      const int first = RowsAsM::first_column();
      return std::pair(ByColumn{stats.lse_log2 + first}, ByColumn{stats.deltas + first});
    } else {
      return std::pair(own_lse_, own_deltas_);
    }
  }

  CUTE_DEVICE void start_own_gradients() {
    if constexpr (Config::kHasValueGradients) {
      multiply_async<RegisterMma<Element, Config::kDv, Major::MN>>(probabilities_, transposed(for_gradients_.slot()), grad_values_, true);
    }
    if constexpr (Config::kAddsQueryGradients) {
      cute::tma_store_fence();
      shared_.score_gradients_written.arrive_as_warp();
    }
    if constexpr (Config::kHasScoreGradients) {
      multiply_async<RegisterMma<Element, Config::kD, Major::MN>>(score_gradients_, transposed(for_scores_.slot()), grad_own_, true);
    }
  }

  template <int kPending>
  CUTE_DEVICE void finish_own_gradients() {
    cute::warpgroup_wait<kPending>();
    if constexpr (Config::kHasValueGradients) {
      warpgroup_fence_operand(grad_values_);
      for_gradients_.release();
    }
    if constexpr (Config::kHasScoreGradients) {
      warpgroup_fence_operand(grad_own_);
      for_scores_.release();
    }
  }

  // A tile's grad_q is two blocks of 64 x 64, one for each warpgroup: side by side, or one above the other.
  CUTE_DEVICE int query_block() const { return Config::kD == 64 ? warp_ / 4 : 0; }
  CUTE_DEVICE int query_panel() const { return Config::kD == 64 ? 0 : warp_ / 4; }

  CUTE_DEVICE void start_query_gradient(QueryGradient& grad_queries) {
    static_assert(Config::kStreamed * Config::kD == 2 * 64 * 64);
    const auto panel_of = [](const auto& tile, int panel) {
      return local_tile(transposed(tile), Shape<Int<64>, Int<Config::kRows>>{}, cute::make_coord(opaque(panel), 0));
    };
    shared_.score_gradients_written.await(parity_);
    multiply_async<SharedMma<Element, 64, Major::MN, Major::MN>>(panel_of(shared_.query_gradients.score_gradients[parity_], query_block()),
        panel_of(owned_.slot().for_scores, query_panel()), grad_queries, false);
    parity_ ^= 1;
  }

  CUTE_DEVICE void add_query_gradient(const Request& request, QueryGradient& grad_queries) {
    const int row = last_row_ + 64 * query_block() + 16 * (warp_ % 4), token = request.first_key + row;
    const auto rows = RowsAsM::view(grad_queries);
    auto& sums = shared_.query_gradients.sums[warp_];
    const int own_row = RowsAsM::row(0), lane = lane_id() % 4;
    wait_for_stores_to_read();
    CUTE_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int r = i % 2, sixteen = i / 2;
      sums[own_row + 8 * r][QueryGradientSum::slot(unsigned(token + own_row) % 2, sixteen, lane)] = {rows(r, 4 * sixteen), rows(r, 4 * sixteen + 1), rows(r, 4 * sixteen + 2), rows(r, 4 * sixteen + 3)};
    }
    add_floats_async(QueryGradientSum::row(args_, request.batch, token, last_head_, query_panel()), sums, uniform(clamp(request.num_keys - row, 0, 16)) * int(sizeof(sums[0])));
  }

  CUTE_DEVICE void store_gradients(const Atom& atom) {
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int row = 16 * warp_ + RowsAsM::row(r);
      const auto target = [&](const HeadTensor& tensor) {
        const int token = atom.request.first_token + atom.first_row + row, head = atom.kv_head * atom.num_parts + atom.part;
        return row < atom.num_rows ? row_of<Element>(tensor, atom.request.batch, token, head) : nullptr;
      };
      if constexpr (Config::kHasScoreGradients) {
        store_row(RowsAsM::view(grad_own_)(r, _), args_.scale_softmax, target(Config::kOwnsKeys ? args_.grad_k : args_.grad_q), args_.d);
      }
      if constexpr (Config::kHasValueGradients) store_row(RowsAsM::view(grad_values_)(r, _), 1.f, target(args_.grad_v), args_.dv);
    }
  }

  template <class Tile>
  CUTE_DEVICE auto own_rows(const Tile& tile) const {
    return rows_of_group(tile, warp_ / 4);
  }

  const BackwardArgs& args_;
  Shared& shared_;
  const int warp_;
  Cursor<typename Config::Owned, Config::kOwnStages> owned_;
  Cursor<typename Config::ScoreTile, Config::kScoreStages> for_scores_;
  Cursor<typename Config::GradientTile, Config::kGradientStages> for_gradients_;

  Accumulator<Config::kD> grad_own_;  // dK or dQ
  Accumulator<Config::kDv> grad_values_;
  Operand probabilities_, score_gradients_;
  int last_row_, last_head_;  // the tile that those belong to
  uint32_t parity_ = 0;       // of the tiles so far

  Scores<RowsAsM> scores_;
  ByRow own_lse_, own_deltas_;
};

}  // namespace atomattn::sm90
