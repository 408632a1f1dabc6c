// What a pass of backward is, whatever its schedule.
//
// A CTA owns some keys or some queries, and keeps their gradients in registers while the other kind streams past.
// Either way it has two operands on each side:
//
//                     for the scores S    for their gradients dP
//   keys              K                   V
//   queries           Q                   dO
//
// For an owner of keys every matrix is transposed:
//
//   S = K Q^T    P = exp(S - LSE)    dP = V dO^T    dS = P * (dP - D)
//   dV += P dO    dK += dS Q    dQ += dS^T K
//
// An owner of queries swaps the sides, and its second line is only dQ += dS K.
#pragma once

#include "atomattn/core/backward_rows.cuh"
#include "atomattn/core/output.cuh"
#include "atomattn/tiles.h"

namespace atomattn {

// What one launch computes. With kGradK and kGradQ together, the owner of the keys adds grad_q to a sum in memory.
enum Gradients { kGradQ = 1, kGradK = 2, kGradV = 4 };

template <class Element_, int kD_, int kDv_, int kGradients>
struct BackwardPass {
  using Element = Element_;
  static constexpr int kD = kD_, kDv = kDv_;

  static constexpr bool kOwnsKeys = kGradients != kGradQ;
  static constexpr bool kHasScoreGradients = kGradients != kGradV;
  static constexpr bool kHasValueGradients = kGradients & kGradV;
  static constexpr bool kAddsQueryGradients = kOwnsKeys && (kGradients & kGradQ);
};

struct BackwardArgs : BackwardParams {
  Walk walk;
  ScoreRule rule;
  int group;  // query heads for each KV head
};

// Under a mask, each pass has lists for its own tiles.
template <class Config>
static BackwardArgs with_lists(BackwardArgs args, const Destination& on) {
  args.walk.tile_keys = Config::kStreamed;
  args.rule.lists = list_tiles(args.walk, args.rule.mask, on);
  return args;
}

// Launches D first, and then one to three passes through `Passes::launch_pass<kGradients>`.
template <int kArch, class Element, int kD, int kDv, class Passes>
static void launch_backward(const BackwardParams& p, const Destination& on) {
  const auto args_of = [&](const Walk& walk, int pass) {
    BackwardArgs args{p, walk, ScoreRule(p, walk), p.h / p.h_k};
    if (walk.draws) args.walk.draws = p.counters + pass;
    return args;
  };
  using Sum = std::conditional_t<kArch == 90, QueryGradientSum, InterleavedQueryGradientSum>;
  launch<prepare_backward_kernel<Element, kDv, Sum>>(on, row_blocks(p), kRowThreads, 0, p);
  if constexpr (can_fuse_backward(kArch, kD, kDv)) {
    if (p.dq_accum_ptr) {
      Passes::template launch_pass<kGradQ | kGradK | kGradV>(args_of(p.over_keys, 0), on);
      return launch<finish_backward_kernel<Element, kD, Sum>>(on, row_blocks(p), kRowThreads, 0, p);
    }
  }
  Passes::template launch_pass<kGradQ>(args_of(p.over_queries, 0), on);
  if constexpr (can_fuse_backward(kArch, kD, kDv) || kDv <= 128) {
    Passes::template launch_pass<kGradK | kGradV>(args_of(p.over_keys, 1), on);
  } else {
    // Both gradients together would fill a thread's registers.
    Passes::template launch_pass<kGradK>(args_of(p.over_keys, 1), on);
    Passes::template launch_pass<kGradV>(args_of(p.over_keys, 2), on);
  }
}

// The tiles that stream past an atom. They go from the last to the first: CTAs that share a head then start at the same
// place whatever the mask, and find each other's tiles in L2. An owner of keys takes each tile for its whole group.
template <class Config>
struct Stream {
  int remaining, listed_row, head;
  int first_head, end_head;

  CUTE_DEVICE Stream(const BackwardArgs& args, const Atom& atom) {
    const int begin = atom.key_begin & -args.walk.key_alignment;
    const int tiles = uniform(max(1, divide_up(atom.key_end - begin, Config::kStreamed)));
    const int heads = Config::kOwnsKeys ? args.group : 1, own_head = uniform(atom.kv_head);
    remaining = tiles * heads;
    listed_row = uniform(begin) + (tiles - 1) * Config::kStreamed;
    head = first_head = Config::kOwnsKeys ? own_head * heads : own_head / args.group;
    end_head = first_head + heads;
  }

  CUTE_DEVICE void advance() {
    --remaining;
    if (!Config::kOwnsKeys || ++head == end_head) head = first_head, listed_row -= Config::kStreamed;
  }

  CUTE_DEVICE int first_row(const BackwardArgs& args, const Request& request) const {
    return args.rule.lists.key_of(request, listed_row);
  }
};

template <int kCount>
struct QueryStats {
  float lse_log2[kCount], deltas[kCount];
};

// Queries past the sequence's end get zeros, like their rows of Q and dO, and then add nothing to any gradient.
template <class Config>
CUTE_DEVICE void load_stats(const BackwardArgs& args, const Request& request, int first_row, int head,
                            QueryStats<Config::kStreamed>& stats) {
  using Copy = cute::SM80_CP_ASYNC_CACHEALWAYS_ZFILL<float>;
  const int64_t first = query_index(args, request.batch, request.first_key + first_row, head);
  CUTE_UNROLL
  for (int block = 0; block < Config::kStreamed; block += 32) {
    const int row = block + lane_id();
    if (block + 32 > Config::kStreamed && row >= Config::kStreamed) continue;
    const bool exists = first_row + row < request.num_keys;
    Copy::copy(args.softmax_lse_log2_ptr[first + row], stats.lse_log2[row], exists);
    Copy::copy(args.dsoftmax_sum[first + row], stats.deltas[row], exists);
  }
}

// A warp's 16 owned rows of an atom, from `first_row` on.
template <class Config>
struct OwnRows {
  Accumulator<Config::kD> grad_own;  // dK or dQ
  Accumulator<Config::kDv> grad_values;
  Scores<RowsAsM, Config::kOwnsKeys> scores;
  ByRow lse, deltas;

  CUTE_DEVICE void begin(const BackwardArgs& args, const Atom& atom, int first_row) {
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) scores.keys[r] = visible_keys(args.walk, atom, row(atom, first_row, r));
    clear(grad_own);
    clear(grad_values);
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

  // Turns S into P and dP into dS, in place, for the streamed rows from `listed_row` on. dP is not touched before
  // `await_gradients` returns, and `stats` is as query_stats gives it. Returns the first streamed row.
  template <Features kFeatures = Features::all, class Products, class Stats, class Await>
  CUTE_DEVICE int weigh(const BackwardArgs& args, const Atom& atom, int first_row, ListedKey listed_row,
                        int streamed_head, Products& products, Products& gradients, const Stats& stats,
                        Await await_gradients) const {
    const auto identify = [&](int r) {
      const Atom& own = reread(atom);
      const int token = row(own, first_row, r);
      return RowIdentity{own.request.batch, Config::kOwnsKeys ? streamed_head : own.kv_head, token,
                         own.request.first_position + token};
    };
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
