// How an owner of keys adds its share of grad_q to the sum in memory: dQ += dS^T K.
//
// A tile's grad_q is two blocks of 64 x 64, one for each warpgroup, and each block needs the dS of both. So a tile's
// product starts a turn late. By then both warpgroups have staged their halves and fenced them, and the turns
// themselves tell so.
#pragma once

#include "atomattn/core/query_sums.cuh"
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
    writing_.advance();
    staged_ = {first_row + 64 * row_block() + 16 * (warp_ % 4), head};
  }

  // The three calls below take the tile that is due through its steps. A fence goes between the last two.

  // On an atom's first tile nothing is due, and the product is one of junk that is never sent. That keeps steps alike.
  template <class Keys>
  CUTE_DEVICE void start(const Keys& keys, Block& block) const {
    const auto panel_of = [](const auto& tile, int panel) {
      return local_tile(transposed(tile), Shape<Int<64>, Int<Config::kRows>>{}, cute::make_coord(opaque(panel), 0));
    };
    multiply_async<SharedMma<Element, 64, Major::MN, Major::MN>, Config::kRows>(panel_of(reading_.slot(), row_block()),
                                                                                panel_of(keys, column_block()), block);
  }

  // Waits for the product, after which kPending others may have started. Also makes the staged tile due.
  template <int kPending>
  CUTE_DEVICE void write(const BackwardArgs& args, const Request& request, Block& block) {
    const int first_token = request.first_key + due_.first_row, lane = lane_id(), own_row = lane / 4;
    target_ = QueryGradientSum::row(args, request.batch, first_token, due_.head, column_block());
    rows_ = due_.exists() ? min(request.num_keys - due_.first_row, 16) : 0;
    wait_for_stores_to_read();
    wait_for_product<kPending>(block);
    const auto rows = RowsAsM::view(block);
    CUTE_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int r = i % 2, first = i / 2 * 4;
      sums_[own_row + 8 * r][QueryGradientSum::slot(first_token + own_row, i / 2, lane % 4)] = {
          rows(r, first), rows(r, first + 1), rows(r, first + 2), rows(r, first + 3)};
    }
    if (due_.exists()) reading_.release();
    due_ = staged_;
    staged_ = {};
  }

  CUTE_DEVICE void send() const { add_floats_async(target_, sums_, rows_ * int(sizeof(sums_[0]))); }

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
  float4* target_;
  int rows_;
};

}  // namespace atomattn::sm90
