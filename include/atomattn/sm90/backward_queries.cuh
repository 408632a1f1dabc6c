// How an owner of keys adds its share of grad_q to the sum in memory: dQ += dS^T K.
//
// A tile's grad_q is two blocks of 64 x 64, one for each warpgroup, and each block needs the dS of both. So a tile's
// product starts a step late, when the other warpgroup has long written its half, and neither waits for the other.
#pragma once

#include "atomattn/sm90/backward_config.cuh"
#include "atomattn/sm90/wgmma.cuh"

namespace atomattn::sm90 {

template <class Config>
class QueryGradientAdder {
  using Element = typename Config::Element;
  using Ring = Cursor<SharedTile<Element, Config::kRows, Config::kStreamed>, 2>;
  static_assert(Config::kStreamed * Config::kD == 2 * 64 * 64);

 public:
  using Block = Accumulator<64>;

  CUTE_DEVICE QueryGradientAdder(BackwardShared<Config>& shared, int warp)
      : warp_(warp),
        sums_(shared.query_gradients.sums[warp]),
        writing_(shared.query_gradients.score_gradients, shared.score_gradient_barriers),
        reading_(writing_) {}

  template <class Operand>
  CUTE_DEVICE void stage(Operand& score_gradients, int first_row, int head) {
    stage_operand(writing_.wait_empty(), 16 * warp_, score_gradients);
    fence_own_writes();
    writing_.full().arrive_as_warp();
    writing_.advance();
    staged_ = {first_row + 64 * row_block() + 16 * (warp_ % 4), head};
  }

  // The four calls below take the tile that is due through its steps. Only the middle two need the warpgroup's turn.

  CUTE_DEVICE void prepare() const {
    wait_for_stores_to_read();
    if (due_.exists()) reading_.wait_full();
  }

  // On an atom's first tile nothing is due, and the product is one of junk that is never sent. That keeps steps alike.
  template <class Keys>
  CUTE_DEVICE void start(const Keys& keys, Block& block) const {
    const auto panel_of = [](const auto& tile, int panel) {
      return local_tile(transposed(tile), Shape<Int<64>, Int<Config::kRows>>{}, cute::make_coord(opaque(panel), 0));
    };
    multiply_async<SharedMma<Element, 64, Major::MN, Major::MN>>(panel_of(reading_.slot(), row_block()),
                                                                 panel_of(keys, column_block()), block, false);
  }

  CUTE_DEVICE void write(Block& block, int first_token) {
    const auto rows = RowsAsM::view(block);
    const int lane = lane_id(), own_row = lane / 4, token = first_token + due_.first_row + own_row;
    CUTE_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int r = i % 2, first = i / 2 * 4;
      sums_[own_row + 8 * r][QueryGradientSum::slot(token, i / 2, lane % 4)] = {rows(r, first), rows(r, first + 1),
                                                                                rows(r, first + 2), rows(r, first + 3)};
    }
  }

  // Also makes the staged tile due.
  CUTE_DEVICE void send(const BackwardArgs& args, const Request& request) {
    if (due_.exists()) {
      reading_.release();
      const int rows = uniform(clamp(request.num_keys - due_.first_row, 0, 16));
      float4* target =
          QueryGradientSum::row(args, request.batch, request.first_key + due_.first_row, due_.head, column_block());
      add_floats_async(target, sums_, rows * sizeof(sums_[0]));
    }
    due_ = staged_;
    staged_ = {};
  }

 private:
  // Of the warp's 16 rows of a tile.
  struct Place {
    int first_row = 0, head = -1;

    CUTE_DEVICE bool exists() const { return head >= 0; }
  };

  CUTE_DEVICE int row_block() const { return Config::kD == 64 ? warp_ / 4 : 0; }
  CUTE_DEVICE int column_block() const { return Config::kD == 64 ? 0 : warp_ / 4; }

  const int warp_;
  float4 (&sums_)[16][16];
  Ring writing_, reading_;
  Place staged_, due_;
};

}  // namespace atomattn::sm90
