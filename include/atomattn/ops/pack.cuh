// Neighbouring elements of a row that one thread moves together.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <type_traits>

#include "atomattn/ops/params.h"

namespace atomattn {

inline constexpr int kWidePack = sizeof(uint4) / sizeof(uint16_t);

template <class Element, int kWidth>
union Pack {
  // Memory is read and written as words, or the compiler would split the accesses to suit the arithmetic.
  using Word = std::conditional_t<kWidth == 1, Element, std::conditional_t<sizeof(Element) == 1, uint2, uint4>>;
  static constexpr int kWords = kWidth * sizeof(Element) / sizeof(Word);

  Element values[kWidth];
  Word words[kWords];

  __device__ __forceinline__ void load(const Element* from) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = reinterpret_cast<const Word*>(from)[i];
  }
  __device__ __forceinline__ void store(Element* to) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) reinterpret_cast<Word*>(to)[i] = words[i];
  }
};

template <class To, class From, int kWidth>
__device__ __forceinline__ Pack<To, kWidth> convert(const Pack<From, kWidth>& from) {
  Pack<To, kWidth> to;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) to.values[i] = static_cast<To>(from.values[i]);
  return to;
}

// Calls `visit` with a value of the type, which is not FP8.
template <class Visit>
__device__ __forceinline__ void visit_type(ElementType type, Visit visit) {
  if (type == ElementType::float16) {
    visit(__half{});
  } else if (type == ElementType::bfloat16) {
    visit(__nv_bfloat16{});
  } else {
    visit(float{});
  }
}

// Whether every row of a view consists of aligned wide packs. Other views are moved element by element.
template <size_t kDims>
bool has_wide_packs(const void* ptr, const std::array<int64_t, kDims>& strides, int row_size) {
  const auto in_whole_packs = [](int64_t elements) { return elements % kWidePack == 0; };
  return reinterpret_cast<uintptr_t>(ptr) % sizeof(uint4) == 0 && strides.back() == 1 && in_whole_packs(row_size) &&
         std::all_of(strides.begin(), strides.end() - 1, in_whole_packs);
}

template <size_t kDims>
__device__ __forceinline__ int64_t offset_of(const std::array<uint32_t, kDims>& index,
                                             const std::array<int64_t, kDims>& strides) {
  int64_t offset = 0;
#pragma unroll
  for (size_t dim = 0; dim < kDims; ++dim) offset += index[dim] * strides[dim];
  return offset;
}

}  // namespace atomattn
