// Warpgroup matrix products on shared tiles.
#pragma once

#include <cute/atom/mma_atom.hpp>

#include "atomattn/core/shared_tile.cuh"

namespace atomattn::sm90 {

using Major = cute::GMMA::Major;

// A tile as an operand whose columns are the product's K.
template <class Tile>
CUTE_DEVICE auto k_major(const Tile& tile) {
  using Atom = cute::GMMA::Layout_K_SW128_Atom<typename Tile::Element>;
  return make_tensor(cute::make_smem_ptr(tile.panels[0][0]),
                     tile_to_shape(Atom{}, Shape<Int<Tile::kRows>, Int<Tile::kColumns>>{}));
}

// A warpgroup's 64 rows of such an operand.
template <class Tile>
CUTE_DEVICE auto rows_of_group(const Tile& tile, int group) {
  return local_tile(k_major(tile), Shape<Int<64>, Int<Tile::kColumns>>{}, cute::make_coord(opaque(group), 0));
}

// A tile as an operand whose rows are the product's K.
template <class Tile>
CUTE_DEVICE auto transposed(const Tile& tile) {
  using Atom = cute::GMMA::Layout_MN_SW128_Atom<typename Tile::Element>;
  return make_tensor(
      cute::make_smem_ptr(tile.panels[0][0]),
      tile_to_shape(Atom{}, Shape<Int<Tile::kColumns>, Int<Tile::kRows>>{}, cute::Step<Int<2>, Int<1>>{}));
}

// One warpgroup's 64 x kN product, with A in shared memory or in registers.
template <class Element, int kN, Major kMajorA = Major::K, Major kMajorB = Major::K>
using SharedMma = decltype(cute::make_tiled_mma(
    cute::GMMA::ss_op_selector<Element, Element, float, Shape<Int<64>, Int<kN>, Int<16>>, kMajorA, kMajorB>()));

template <class Element, int kN>
using RegisterMma = decltype(cute::make_tiled_mma(
    cute::GMMA::rs_op_selector<Element, Element, float, Shape<Int<64>, Int<kN>, Int<16>>, Major::K, Major::MN>()));

// Starts c = a b^T, or c += a b^T, over the first kDepth columns. The result is there after wait_for_product.
template <class Mma, int kDepth, class A, class B, class C, class Flag = cute::false_type>
CUTE_DEVICE void start_product(const A& a, const B& b, C& c, Flag accumulate = {}) {
  Mma mma;
  if (!std::is_same_v<Flag, cute::false_type>) warpgroup_fence_operand(c);
  cute::warpgroup_arrive();
  mma.accumulate_ = accumulate ? cute::GMMA::ScaleOut::One : cute::GMMA::ScaleOut::Zero;
  CUTE_UNROLL
  for (int k = 0; k < kDepth / 16; ++k) {
    gemm(mma, a(_, _, k), b(_, _, k), c);
    mma.accumulate_ = cute::GMMA::ScaleOut::One;
  }
  cute::warpgroup_commit_batch();
}

// c = a b^T, with both in shared memory.
template <class Mma, int kDepth, class A, class B, class C>
CUTE_DEVICE void multiply_async(const A& a, const B& b, C& c) {
  const auto slice = Mma{}.get_slice(0);  // descriptors are the same for every thread
  start_product<Mma, kDepth>(slice.partition_fragment_A(a), slice.partition_fragment_B(b), c);
}

// c = a tile, with a in registers, plus c if `accumulate`. Where c is narrower than the tile, it takes the first
// columns.
template <class A, class Tile, class C>
CUTE_DEVICE void add_product_async(A& a, const Tile& tile, C& c, bool accumulate) {
  using Whole = RegisterMma<typename Tile::Element, Tile::kColumns>;
  using Used = RegisterMma<typename Tile::Element, 2 * decltype(size(c))::value>;
  warpgroup_fence_operand(a);
  start_product<Used, Tile::kRows>(a, Whole{}.get_slice(0).partition_fragment_B(transposed(tile)), c, accumulate);
}

// Waits until at most kPending later products still run. Reads of `c` cannot move above this.
template <int kPending, class C>
CUTE_DEVICE void wait_for_product(C& c) {
  cute::warpgroup_wait<kPending>();
  warpgroup_fence_operand(c);
}

// Writes a warp's 16 rows of a register operand into a tile.
template <class Tile, class Operand>
CUTE_DEVICE void stage_operand(Tile& tile, int first_row, Operand& operand) {
  const auto blocks = cute::recast<uint32_t>(operand);
  const int lane = lane_id(), row = first_row + lane % 16;
  CUTE_UNROLL
  for (int first = 0; first < size(blocks); first += 4) {
    const int column = 4 * first % kPanelColumns + lane / 16 * 8;
    auto& target = tile.panels[4 * first / kPanelColumns][row][column ^ lane % 8 * 8];
    cute::SM90_U32x4_STSM_N::copy(blocks(first), blocks(first + 1), blocks(first + 2), blocks(first + 3),
                                  reinterpret_cast<cute::uint128_t&>(target));
  }
}

// The same for an accumulator, each row times its factor.
template <class Tile, class C>
CUTE_DEVICE void stage_rows(Tile& tile, int first_row, const C& c, const float (&factors)[2]) {
  C scaled;
  RegisterOperand<typename Tile::Element, 2 * decltype(size(c))::value> rounded;
  CUTE_UNROLL
  for (int i = 0; i < size(c); ++i) scaled(i) = c(i) * factors[RowsAsM::row_of_element(i)];
  round_into(scaled, rounded);
  stage_operand(tile, first_row, rounded);
}

}  // namespace atomattn::sm90
