// The backward kernel for Ampere and Ada, and its launch. Each warp owns 16 rows, and the stream has two stages.
#pragma once

#include "atomattn/core/backward_pass.cuh"
#include "atomattn/sm80/cta.cuh"
#include "atomattn/sm80/mma.cuh"

namespace atomattn::sm80 {

template <class Element, int kD, int kDv, int kGradients>
struct BackwardConfig : BackwardPass<Element, kD, kDv, kGradients> {
  static constexpr int kRows = backward_tile(80, kD, kDv).rows, kStreamed = backward_tile(80, kD, kDv).keys;
  static_assert(kRows == 16 * kWarps);

  template <int kCount>
  struct Operands {
    SharedTile<Element, kCount, kD> for_scores;
    SharedTile<Element, kCount, kDv> for_gradients;
  };

  struct Tiles {
    Operands<kRows> owned;
    Operands<kStreamed> streamed[2];
    QueryStats<kStreamed> stats[2];
  };
};

// Rows from `count` on become zeros.
template <bool kAreKeys, class Operands>
CUTE_DEVICE void load_operands(const BackwardArgs& args, Operands& operands, int warp, int batch, int head,
                               int first_token, int count) {
  using Element = typename decltype(operands.for_scores)::Element;
  const auto load = [&](auto& tile, const HeadTensor& tensor, int num_columns) {
    load_tile(tile, warp, num_columns, [&](int row) -> const Element* {
      return row < count ? row_of<Element>(tensor, batch, first_token + row, head) : nullptr;
    });
  };
  load(operands.for_scores, kAreKeys ? args.k : args.q, args.d);
  load(operands.for_gradients, kAreKeys ? args.v : args.grad_o, args.dv);
}

template <class Config>
CUTE_DEVICE void run_backward_atom(const BackwardArgs& args, const Atom& atom, typename Config::Tiles& tiles,
                                   int warp) {
  const Request& request = atom.request;
  Stream<Config> stream(args, atom);
  const auto load_streamed = [&](int stage) {
    const int first_row = stream.first_row(args, request);
    load_operands<!Config::kOwnsKeys>(args, tiles.streamed[stage], warp, request.batch, stream.head,
                                      request.first_key + first_row, request.num_keys - first_row);
    if (Config::kOwnsKeys && warp == kWarps - 1)
      load_stats<Config>(args, request, first_row, stream.head, tiles.stats[stage]);
    cute::cp_async_fence();
  };
  load_operands<Config::kOwnsKeys>(args, tiles.owned, warp, request.batch, atom.kv_head,
                                   request.first_token + atom.first_row, atom.num_rows);
  load_streamed(0);
  OwnRows<Config> own;
  own.begin(args, atom, 16 * warp);
  own.load_own_stats(args, atom, 16 * warp);

  CUTE_NO_UNROLL
  for (int stage = 0; stream.remaining > 0; stage ^= 1) {
    const int listed_row = stream.listed_row, head = stream.head;
    stream.advance();
    wait_for_tiles<0>();
    if (stream.remaining > 0) load_streamed(stage ^ 1);

    const auto& streamed = tiles.streamed[stage];
    Accumulator<Config::kStreamed> scores[1], gradients[1];
    RegisterOperand<typename Config::Element, Config::kStreamed> rounded;
    multiply(tiles.owned.for_scores, 16 * warp, streamed.for_scores, scores);
    if constexpr (Config::kHasScoreGradients)
      multiply(tiles.owned.for_gradients, 16 * warp, streamed.for_gradients, gradients);
    own.weigh(args, atom, 16 * warp, listed_row, head, scores[0], gradients[0], own.query_stats(tiles.stats, stage),
              [] {});
    if constexpr (Config::kHasValueGradients) {
      round_into(scores[0], rounded);
      accumulate<1>(&rounded, streamed.for_gradients, &own.grad_values);
    }
    if constexpr (Config::kHasScoreGradients) {
      round_into(gradients[0], rounded);
      accumulate<1>(&rounded, streamed.for_scores, &own.grad_own);
    }
  }
  own.store(args, atom, 16 * warp);
}

template <class Config>
__global__ void __launch_bounds__(kThreads, 2) backward_kernel(const __grid_constant__ BackwardArgs args) {
  const int warp = warp_id();
  Cta<typename Config::Tiles>::for_each_atom(args.walk, warp,
                                             [&](auto& tiles, const Atom& atom, int32_t&) ATOMATTN_INLINE {
                                               run_backward_atom<Config>(args, atom, tiles, warp);
                                             });
  if (warp == 0) clear_uncovered_gradients<Config>(args);
}

template <class Element, int kD, int kDv>
struct backward_launcher {
  static bool serves(const BackwardParams& p) { return has_heads<Element, kD, kDv>(p); }

  static void run(const BackwardParams& p, int device, uintptr_t stream) {
    launch_backward<80, Element, kD, kDv, backward_launcher>(p, Destination(device, stream));
  }

  template <int kGradients>
  static void launch_pass(const BackwardArgs& args, const Destination& on) {
    using Config = BackwardConfig<Element, kD, kDv, kGradients>;
    launch<backward_kernel<Config>>(on, args.walk.num_sm, kThreads, Cta<typename Config::Tiles>::kBytes,
                                    with_lists<Config>(args, on));
  }
};

}  // namespace atomattn::sm80
