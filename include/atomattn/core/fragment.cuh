// Views of tensor-core accumulators as (query row, column), so that masks and softmax are written once.
#pragma once

#include <cutlass/numeric_conversion.h>

#include <cute/tensor.hpp>

#include "atomattn/portable.h"

// For a large lambda. One that becomes a call sends its fragments through memory, and serialises wgmma.
#define ATOMATTN_INLINE __attribute__((always_inline))

namespace atomattn {

using cute::_;
using cute::Int;
using cute::Layout;
using cute::Shape;
using cute::Stride;

inline constexpr unsigned kAllLanes = 0xffffffffu;

// Tells the compiler that all lanes hold this value, which keeps it in a uniform register.
CUTE_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

template <class T>
CUTE_DEVICE T from_lane(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}

// Stops the compiler from hoisting what follows from this value out of a loop, where it would hold registers.
CUTE_DEVICE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// The same for all that a rare path reads from the params or from shared memory.
template <class T>
CUTE_DEVICE const T& reread(const T& object) {
  return *reinterpret_cast<const T*>(reinterpret_cast<const char*>(&object) + opaque(0) * alignof(T));
}

// In a persistent kernel, every address that follows from the lane would otherwise stay in a register for good.
CUTE_DEVICE int lane_id() { return opaque(threadIdx.x) & 31; }

CUTE_DEVICE int warp_id() { return uniform(threadIdx.x / 32); }

// A warp's share of 16 rows, for mma.sync and wgmma alike.
template <int kN>
using Accumulator = decltype(cute::make_tensor<float>(Shape<Shape<Int<2>, Int<2>, Int<kN / 8>>, Int<1>, Int<1>>{}));

template <class Element, int kK>
using RegisterOperand =
    decltype(cute::make_tensor<Element>(Shape<Shape<Int<2>, Int<2>, Int<2>>, Int<1>, Int<kK / 16>>{}));

template <class Element>
using WarpMmaOperation = std::conditional_t<std::is_same_v<Element, cutlass::half_t>,
                                            cute::SM80_16x8x16_F32F16F16F32_TN, cute::SM80_16x8x16_F32BF16BF16F32_TN>;

// In both views a thread holds two rows, and `kRun` adjacent columns out of every eight. Offsets count from
// its first column.

// Query rows are the product's M: a warp has 16 rows, and four lanes share each.
struct RowsAsM {
  static constexpr int kRun = 2, kLowLaneBit = 1, kHighLaneBit = 2;
  static CUTE_DEVICE int row(int r) { return lane_id() / 4 + 8 * r; }
  static CUTE_DEVICE int first_column() { return lane_id() % 4 * 2; }
  static constexpr CUTE_DEVICE int row_of_element(int index) { return index / 2 % 2; }
  static constexpr CUTE_DEVICE int offset_of_element(int index) { return index / 4 * 8 + index % 2; }
  static constexpr CUTE_DEVICE int offset_of_column(int column) { return column / 2 * 8 + column % 2; }

  template <class Fragment>
  static CUTE_DEVICE auto view(Fragment& fragment) {
    using Groups = Int<decltype(size(fragment))::value / 4>;
    return make_tensor(fragment.data(),
                       Layout<Shape<Int<2>, Shape<Int<2>, Groups>>, Stride<Int<2>, Stride<Int<1>, Int<4>>>>{});
  }
};

// Query rows are the product's N: a warp has 8 rows, and eight lanes share each.
struct RowsAsN {
  static constexpr int kRun = 1, kLowLaneBit = 4, kHighLaneBit = 16;
  static CUTE_DEVICE int row(int r) { return lane_id() % 4 * 2 + r; }
  static CUTE_DEVICE int first_column() { return lane_id() / 4; }
  static constexpr CUTE_DEVICE int row_of_element(int index) { return index % 2; }
  static constexpr CUTE_DEVICE int offset_of_element(int index) { return index / 2 * 8; }
  static constexpr CUTE_DEVICE int offset_of_column(int column) { return column * 8; }

  template <class Fragment>
  static CUTE_DEVICE auto view(Fragment& fragment) {
    return make_tensor(fragment.data(), Layout<Shape<Int<2>, Int<decltype(size(fragment))::value / 2>>>{});
  }
};

template <class View, class Combine>
CUTE_DEVICE float reduce_row(float value, Combine combine) {
  CUTE_UNROLL
  for (int bit = View::kLowLaneBit; bit <= View::kHighLaneBit; bit *= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, bit));
  }
  return value;
}

// The warp holds an 8 x 8 block of 16-bit values, two in each lane.
CUTE_DEVICE uint32_t transpose_block(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Two values rounded to 16 bits, in one register.
template <class Element>
CUTE_DEVICE uint32_t pack(float low, float high) {
  const auto pair = cutlass::NumericArrayConverter<Element, float, 2>()(cutlass::Array<float, 2>{low, high});
  return reinterpret_cast<const uint32_t&>(pair);
}

// Rounds an accumulator into an operand that has the same order.
template <class From, class To>
CUTE_DEVICE void round_into(const From& from, To& to) {
  auto pairs = cute::recast<uint32_t>(to);
  CUTE_UNROLL
  for (int i = 0; i < size(pairs); ++i) pairs(i) = pack<typename To::value_type>(from(2 * i), from(2 * i + 1));
}

}  // namespace atomattn
