// How an owner of keys adds its share of grad_q to the sum in memory: dQ += dS^T K.
#pragma once

#include "atomattn/core/query_sums.cuh"
#include "atomattn/sm80/backward_config.cuh"
#include "atomattn/sm80/mma.cuh"

namespace atomattn::sm80 {

// Each warp takes one rectangle of a tile's grad_q, in two pieces if it is large: atomic adds drain slowly, and best
// behind other products.
template <class Config>
class QueryGradientAdder {
  using Sum = InterleavedQueryGradientSum;
  static constexpr int kArea = Config::kStreamed * Config::kD / Config::kWarps;
  static constexpr int kBlocks = kArea % (32 * 16) == 0 ? 2 : 1;
  static constexpr unsigned kWarpsDown = Config::kStreamed / (16 * kBlocks);

 public:
  static constexpr int kPieces = kArea == 32 * 64 ? 2 : 1, kColumns = kArea / (16 * kBlocks * kPieces);

  static CUTE_DEVICE void add(const BackwardArgs& args, const Request& request, const typename Config::Tiles& tiles,
                              int warp, int piece, int first_query, int head) {
    const int first_row = warp % kWarpsDown * 16 * kBlocks;
    const int first_column = (warp / kWarpsDown * kPieces + piece) * kColumns;
    Accumulator<kColumns> blocks[kBlocks];
    multiply<Config::kRows>(left_operand<SumOver::kRows>(tiles.passed, 0, first_row),
                            right_operand<SumOver::kRows>(tiles.owned.for_scores, 0, first_column), blocks);

    const int query = first_query + first_row + RowsAsM::row(0), rows_left = request.num_keys - query;
    float4* slots = Sum::row(args, request.batch, request.first_key + query, head, 0);
    float* target = reinterpret_cast<float*>(slots + first_column / 4 * Sum::kSlotStride) + lane_id() % 4;
    asm("" : "+l"(target));  // which leaves the rest of each address to the instruction's own offset
    CUTE_UNROLL
    for (int row = 0; row < 16 * kBlocks; row += 8) {
      if (row >= rows_left) continue;
      const auto values = RowsAsM::view(blocks[row / 16])(row / 8 % 2, _);
      CUTE_UNROLL
      for (int slot = 0; slot < size(values); ++slot)
        asm volatile("red.global.add.f32 [%0], %1;" ::"l"(target + row * Config::kD + slot * 4 * Sum::kSlotStride),
                     "f"(values(slot)));
    }
  }
};

}  // namespace atomattn::sm80
