// The rows that a warp owns in a pass of backward, and their gradients.
#pragma once

#include "atomattn/core/backward_pass.cuh"
#include "atomattn/core/deltas.cuh"
#include "atomattn/core/store_row.cuh"
#include "atomattn/core/uncovered.cuh"

namespace atomattn {

// A warp's 16 owned rows of an atom, from `first_row` on.
template <class Config>
struct OwnRows {
  Accumulator<Config::kUsed> grad_own;  // dK or dQ
  Accumulator<Config::kUsedV> grad_values;
  Scores<RowsAsM, Config::kOwnsKeys> scores;
  ByRow lse, deltas;

  template <Features kFeatures = Features::all>
  CUTE_DEVICE void begin(const BackwardArgs& args, const Atom& atom, int first_row) {
    const bool has_spans = kFeatures == Features::all && !Config::kOwnsKeys && args.walk.token_keys;
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int token = row(atom, first_row, r);
      scores.keys[r] = has_spans ? own_keys(args.walk, atom, token) : Band::of(args.walk).visible(atom, token);
    }
  }

  CUTE_DEVICE void clear_gradients() {
    clear(grad_own);
    clear(grad_values);
  }

  // An owner of queries computes their D, and stores it for the other passes.
  template <class Tile>
  CUTE_DEVICE void find_own_stats(const BackwardArgs& args, const Atom& atom, int first_row, const Tile& grad_o) {
    using Row = QueryRow<typename Config::Element, Config::kDv, 4>;
    const auto load = [&](int r) {
      return Row(args, atom.request.batch, atom.request.first_token + row(atom, first_row, r), atom.kv_head);
    };
    const Row rows[2] = {load(0), load(1)};
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int in_tile = row(atom, first_row, r) - atom.first_row;
      const float2 found = rows[r].finish(args, [&](int column) {
        return reinterpret_cast<const typename Row::Eight&>(grad_o.template rows<Tile::kRows>(0)(in_tile, column));
      });
      lse.values[r] = found.x, deltas.values[r] = found.y;
    }
  }

  CUTE_DEVICE void load_own_stats(const BackwardArgs& args, const Atom& atom, int first_row) {
    if constexpr (!Config::kOwnsKeys) {
      CUTE_UNROLL
      for (int r = 0; r < 2; ++r) {
        const int64_t index =
            query_index(args, atom.request.batch, atom.request.first_token + row(atom, first_row, r), atom.kv_head);
        lse.values[r] = __ldcg(args.softmax_lse_log2_ptr + index);
        deltas.values[r] = __ldcg(args.dsoftmax_sum + index);
      }
    }
  }

  // The LSE and D of a tile's queries, be they owned or streamed.
  CUTE_DEVICE auto query_stats(const QueryStats<Config::kStreamed>* streamed, int stage, int first_query = 0) const {
    if constexpr (Config::kOwnsKeys) {
      const int first = first_query + RowsAsM::first_column();
      return std::pair(ByColumn{streamed[stage].lse_log2 + first}, ByColumn{streamed[stage].deltas + first});
    } else {
      return std::pair(lse, deltas);
    }
  }

  template <Features kFeatures, int kStreamed>
  static CUTE_DEVICE ListedKey look_up(const BackwardArgs& args, const Atom& atom, int first_row,
                                       const Stream<Config>& stream) {
    return look_up_with_bits<kFeatures, kStreamed>(args.rule, atom.request, stream.listed_row, [&](int r) {
      return identity(reread(atom), first_row, stream.head, r);
    });
  }

  // Turns S into P and dP into dS, in place, for the streamed rows from `listed_row` on. dP is not touched before
  // `await_gradients` returns, and `stats` is as query_stats gives it. Returns the first streamed row.
  template <Features kFeatures = Features::all, class Products, class Stats, class Await>
  CUTE_DEVICE int weigh(const BackwardArgs& args, const Atom& atom, int first_row, const ListedKey& listed_row,
                        int streamed_head, Products& products, Products& gradients, const Stats& stats,
                        Await await_gradients) const {
    const auto identify = [&](int r) { return identity(reread(atom), first_row, streamed_head, r); };
    Kept kept;
    // The cap's slope is known only now, so it goes into dP at once.
    const auto after_cap = [&](int first_streamed) ATOMATTN_INLINE {
      const ScoreRule& rule = reread(args.rule);
      if (rule.dropout.is_on)
        kept = find_kept<Products>(reread(args), reread(atom), first_row, first_streamed, streamed_head);
      if (!Config::kHasScoreGradients || !(rule.dropout.is_on || rule.is_capped)) return;
      await_gradients();
      if (rule.dropout.is_on) through_dropout(gradients, rule.dropout, kept);
      if (rule.is_capped) through_cap(gradients, products, stats.second);
    };
    const int first_streamed =
        scores.template apply<kFeatures>(args.rule, atom, products, listed_row, identify, after_cap);
    to_probabilities(products, args.rule.softmax_scale, stats.first);
    if constexpr (Config::kHasScoreGradients) {
      await_gradients();
      to_score_gradients(gradients, products, stats.second);
    }
    if (kFeatures == Features::all && Config::kHasValueGradients && __builtin_expect(args.rule.dropout.is_on, false))
      Dropout::drop(products, kept);
    return first_streamed;
  }

  // Warps that share rows each hold one `share` of their columns.
  CUTE_DEVICE void store(const BackwardArgs& args, const Atom& atom, int first_row, int share = 0) {
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int row = first_row + RowsAsM::row(r);
      const auto target = [&](const HeadTensor& tensor, int column) {
        const int token = atom.request.first_token + atom.first_row + row;
        const int head = atom.kv_head * atom.num_parts + atom.part;
        return row < atom.num_rows ? row_of<typename Config::Element>(tensor, atom.request.batch, token, head) + column
                                   : nullptr;
      };
      if constexpr (Config::kHasScoreGradients) {
        store_row(RowsAsM::view(grad_own)(r, _), args.scale_softmax,
                  target(Config::kOwnsKeys ? args.grad_k : args.grad_q, share * Config::kD),
                  args.d - share * Config::kD);
      }
      if constexpr (Config::kHasValueGradients) {
        store_row(RowsAsM::view(grad_values)(r, _), args.rule.dropout.scale, target(args.grad_v, share * Config::kDv),
                  args.dv - share * Config::kDv);
      }
    }
  }

 private:
  static CUTE_DEVICE RowIdentity identity(const Atom& atom, int first_row, int streamed_head, int r) {
    const int token = row(atom, first_row, r);
    return {atom.request.batch, Config::kOwnsKeys ? streamed_head : atom.kv_head, token,
            atom.request.first_position + token};
  }

  template <class Products>
  static CUTE_DEVICE Kept find_kept(const BackwardArgs& args, const Atom& atom, int first_row, int first_streamed,
                                    int streamed_head) {
    constexpr int kCount = decltype(size(Products{}))::value;
    const Request& request = atom.request;
    const int own = atom.first_row + first_row + RowsAsM::row(0);
    if constexpr (Config::kOwnsKeys) {
      return args.rule.dropout.by_key<kCount>(
          own, query_index(args, request.batch, request.first_key + first_streamed, streamed_head));
    } else {
      const uint32_t index = query_index(args, request.batch, request.first_token + own, atom.kv_head);
      return args.rule.dropout.by_query<RowsAsM, kCount>({index, index + 8}, first_streamed);
    }
  }

  // Rows past the atom's end stand in for its last.
  static CUTE_DEVICE int row(const Atom& atom, int first_row, int r) {
    return atom.first_row + min(first_row + RowsAsM::row(r), atom.num_rows - 1);
  }
};

template <class Config>
CUTE_DEVICE void clear_uncovered_gradients(const BackwardArgs& args) {
  using Element = typename Config::Element;
  for_each_uncovered(args.walk, args.walk.h_k * args.walk.num_splits, [&](int token, int head) {
    if (Config::kHasScoreGradients)
      clear_row(row_of<Element>(Config::kOwnsKeys ? args.grad_k : args.grad_q, 0, token, head), args.d);
    if (Config::kHasValueGradients) clear_row(row_of<Element>(args.grad_v, 0, token, head), args.dv);
  });
}

}  // namespace atomattn
