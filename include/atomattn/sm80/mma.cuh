// A warp's matrix products on shared tiles, with ldmatrix and mma.sync. It takes kBlocks blocks of 16 rows at once, so
// that they share each load of the other operand.
#pragma once

#include "atomattn/core/gather.cuh"

namespace atomattn::sm80 {

// Loads 16 x 16 blocks of a tile as four 8 x 8 matrices, whose order the lanes' rows and columns choose.
template <class Tile>
class BlockLoader {
 public:
  CUTE_DEVICE BlockLoader(const Tile& tile, int own_row, int own_column)
      : tile_(reinterpret_cast<const char*>(&tile)), own_(own_row * 128 + 2 * (own_column ^ own_row % 8 * 8)) {}

  template <class Instruction>
  CUTE_DEVICE void load(int row, int column, uint32_t (&block)[4]) const {
    const int offset = (own_ ^ 2 * (column % kPanelColumns)) + (column / kPanelColumns * Tile::kRows + row) * 128;
    Instruction::copy(*reinterpret_cast<const cute::uint128_t*>(tile_ + offset), block[0], block[1], block[2],
                      block[3]);
  }

 private:
  const char* tile_;
  int own_;
};

// Adds the product of two 16 x 16 blocks to 16 columns of an accumulator.
template <class Element, class A, class C>
CUTE_DEVICE void multiply_blocks(const A& a, const uint32_t (&b)[4], C& c, int column) {
  CUTE_UNROLL
  for (int half = 0; half < 2; ++half) {
    float* sum = &c(column / 2 + 4 * half);
    WarpMmaOperation<Element>::fma(sum[0], sum[1], sum[2], sum[3], a[0], a[1], a[2], a[3], b[2 * half], b[2 * half + 1],
                                   sum[0], sum[1], sum[2], sum[3]);
  }
}

// c = a b^T, for the rows of `a` from `first_row` on.
template <class TileA, class TileB, class C, int kBlocks>
CUTE_DEVICE void multiply(const TileA& a, int first_row, const TileB& b, C (&c)[kBlocks]) {
  const int lane = lane_id();
  const BlockLoader of_a(a, first_row + lane % 16, lane / 16 * 8);
  const BlockLoader of_b(b, lane % 8 + lane / 16 * 8, lane & 8);
  CUTE_UNROLL
  for (C& block : c) clear(block);
  CUTE_UNROLL
  for (int k = 0; k < TileA::kColumns; k += 16) {
    uint32_t a_blocks[kBlocks][4], b_block[4];
    CUTE_UNROLL
    for (int m = 0; m < kBlocks; ++m) of_a.template load<cute::SM75_U32x4_LDSM_N>(16 * m, k, a_blocks[m]);
    CUTE_UNROLL
    for (int n = 0; n < TileB::kRows; n += 16) {
      of_b.template load<cute::SM75_U32x4_LDSM_N>(n, k, b_block);
      CUTE_UNROLL
      for (int m = 0; m < kBlocks; ++m) multiply_blocks<typename TileA::Element>(a_blocks[m], b_block, c[m], n);
    }
  }
}

// c += a b, with `a` in registers. Each points to kBlocks blocks.
template <int kBlocks, class A, class Tile, class C>
CUTE_DEVICE void accumulate(A* a, const Tile& b, C* c) {
  const int lane = lane_id();
  const BlockLoader of_b(b, lane % 16, lane / 16 * 8);
  CUTE_UNROLL
  for (int k = 0; k < Tile::kRows; k += 16) {
    CUTE_UNROLL
    for (int n = 0; n < Tile::kColumns; n += 16) {
      uint32_t b_block[4];
      of_b.template load<cute::SM75_U16x8_LDSM_T>(k, n, b_block);
      CUTE_UNROLL
      for (int m = 0; m < kBlocks; ++m)
        multiply_blocks<typename Tile::Element>(&cute::recast<uint32_t>(a[m])(k / 4), b_block, c[m], n);
    }
  }
}

}  // namespace atomattn::sm80
