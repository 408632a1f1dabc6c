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

#include "atomattn/core/gradients.cuh"
#include "atomattn/tiles.h"

namespace atomattn {

// What one launch computes. With kGradK and kGradQ together, the owner of the keys adds grad_q to a sum in memory.
enum Gradients { kGradQ = 1, kGradK = 2, kGradV = 4 };

template <class Element_, int kD_, int kDv_, int kGradients, int kMostColumns = kD_>
struct BackwardPass {
  using Element = Element_;
  static constexpr int kD = kD_, kDv = kDv_;
  static constexpr int kUsed = lesser(kD, kMostColumns), kUsedV = lesser(kDv, kMostColumns);  // by the products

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

// The tiles that stream past an atom. They go from the last to the first: CTAs that share a head then start at the same
// place whatever the mask, and find each other's tiles in L2. An owner of keys takes each tile for its whole group.
template <class Config>
struct Stream {
  int remaining, listed_row, head;
  int first_head, end_head;

  Stream() = default;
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

}  // namespace atomattn
