// A warp's matrix products, with ldmatrix and mma.sync. It takes several blocks of 16 rows at once, so that they share
// each load of the other operand.
#pragma once

#include "atomattn/core/shared_tile.cuh"

namespace atomattn::sm80 {

// A lane's own place in each 16 x 16 block of a shared tile, from the block at (first_row, first_column) on.
template <class Tile>
class LanePlace {
 public:
  CUTE_DEVICE LanePlace(const Tile& tile, int first_row, int first_column, int own_row, int own_column)
      : tile_(cute::cast_smem_ptr_to_uint(&tile)),
        own_((first_row + own_row) * 128 + 2 * (own_column ^ own_row % 8 * 8)),
        first_column_(first_column) {}

  CUTE_DEVICE uint32_t address(int row, unsigned column) const {
    // This takes four values at most. Kept apart from the rest, it leaves that to the instruction's own offset.
    const unsigned shifted = first_column_ + column % kPanelColumns;
    uint32_t varying = (own_ ^ 2 * (shifted % kPanelColumns)) + shifted / kPanelColumns * Tile::kRows * 128;
    asm("" : "+r"(varying));
    return tile_ + varying + (column / kPanelColumns * Tile::kRows + row) * 128;
  }

 private:
  uint32_t tile_, own_, first_column_;
};

// Which of a tile's dimensions a product sums over.
enum class SumOver { kColumns, kRows };

// An operand in shared memory. A block is four 8 x 8 matrices, which the two sides of a product take in different
// orders.
template <bool kIsLeft, SumOver kSum, class Tile>
class SharedOperand {
 public:
  using Element = typename Tile::Element;

  CUTE_DEVICE SharedOperand(const Tile& tile, int first_row, int first_column, int lane)
      : place_(tile, first_row, first_column, kGoesDownFirst ? lane % 16 : lane % 8 + lane / 16 * 8,
               kGoesDownFirst ? lane / 16 * 8 : lane & 8) {}

  // `k` counts along the sum, and `outer` along the other dimension.
  CUTE_DEVICE void load(int outer, int k, uint32_t (&block)[4]) const {
    if constexpr (kSum == SumOver::kColumns) {
      asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(block[0]), "=r"(block[1]), "=r"(block[2]), "=r"(block[3])
                   : "r"(place_.address(outer, k)));
    } else {
      asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(block[0]), "=r"(block[1]), "=r"(block[2]), "=r"(block[3])
                   : "r"(place_.address(k, outer)));
    }
  }

 private:
  static constexpr bool kGoesDownFirst = kIsLeft == (kSum == SumOver::kColumns);

  LanePlace<Tile> place_;
};

template <SumOver kSum, class Tile>
CUTE_DEVICE auto left_operand(const Tile& tile, int first_row = 0, int first_column = 0) {
  return SharedOperand<true, kSum, Tile>(tile, first_row, first_column, lane_id());
}

template <SumOver kSum, class Tile>
CUTE_DEVICE auto right_operand(const Tile& tile, int first_row = 0, int first_column = 0) {
  return SharedOperand<false, kSum, Tile>(tile, first_row, first_column, lane_id());
}

// A left operand of one RegisterOperand for each block of rows.
template <class Operand>
struct InRegisters {
  Operand* blocks;

  explicit CUTE_DEVICE InRegisters(Operand* blocks) : blocks(blocks) {}

  CUTE_DEVICE void load(int row, int k, uint32_t (&block)[4]) const {
    CUTE_UNROLL
    for (int i = 0; i < 4; ++i) block[i] = cute::recast<uint32_t>(blocks[row / 16])(k / 4 + i);
  }
};

// sums(m) += left right, for each of kBlocks blocks of rows.
template <int kBlocks, int kDepth, class Left, class Right, class Sums>
CUTE_DEVICE void accumulate(const Left& left, const Right& right, Sums sums) {
  CUTE_UNROLL
  for (int k = 0; k < kDepth; k += 16) {
    uint32_t a[kBlocks][4], b[4];
    CUTE_UNROLL
    for (int m = 0; m < kBlocks; ++m) left.load(16 * m, k, a[m]);
    CUTE_UNROLL
    for (int n = 0; n < 2 * size(sums(0)); n += 16) {
      right.load(n, k, b);
      CUTE_UNROLL
      for (int i = 0; i < 2 * kBlocks; ++i) {
        const int m = i / 2, half = i % 2;
        float* sum = &sums(m)(n / 2 + 4 * half);
        WarpMmaOperation<typename Right::Element>::fma(sum[0], sum[1], sum[2], sum[3], a[m][0], a[m][1], a[m][2],
                                                       a[m][3], b[2 * half], b[2 * half + 1], sum[0], sum[1], sum[2],
                                                       sum[3]);
      }
    }
  }
}

// products = left right.
template <int kDepth, class Left, class Right, class Product, int kBlocks>
CUTE_DEVICE void multiply(const Left& left, const Right& right, Product (&products)[kBlocks]) {
  CUTE_UNROLL
  for (Product& block : products) clear(block);
  accumulate<kBlocks, kDepth>(left, right, [&](int m) -> auto& { return products[m]; });
}

// Writes blocks of rows to a tile, for other warps to multiply.
template <class Tile, class Operand, int kBlocks>
CUTE_DEVICE void store_operand(Tile& tile, int first_row, int first_column, Operand (&blocks)[kBlocks]) {
  const LanePlace place(tile, first_row, first_column, RowsAsM::row(0), RowsAsM::first_column());
  CUTE_UNROLL
  for (int m = 0; m < kBlocks; ++m) {
    const auto pairs = cute::recast<uint32_t>(blocks[m]);
    CUTE_UNROLL
    for (int i = 0; i < size(pairs); ++i)
      asm volatile("st.shared.b32 [%0], %1;" ::"r"(place.address(16 * m + i % 2 * 8, i / 2 * 8)), "r"(pairs(i)));
  }
}

}  // namespace atomattn::sm80
