// Writes new keys and values into a paged cache, and on the way rotates, scales and rounds them. Rotates queries too.
#pragma once

#include <cuda_fp8.h>

#include "atomattn/ops/flat_grid.cuh"
#include "atomattn/ops/pack.cuh"
#include "atomattn/ops/params.h"

namespace atomattn {

// A thread takes two packs of one head, which hold both members of each pair that it rotates. So q can turn in place.
template <int kWidth>
struct PackPair {
  uint32_t first, second;  // their columns
  bool has_first, has_second;
  Pack<float, kWidth> low, high;

  // The head's first `angles` pairs rotate. The columns after them are cut in halves, so that a warp's packs adjoin.
  __device__ __forceinline__ PackPair(uint32_t index, uint32_t d, uint32_t angles, bool interleaved) {
    const uint32_t half_rest = round_up(d - 2 * angles, 2 * kWidth) / 2;
    if (index < angles) {
      first = interleaved ? 2 * index : index;
      second = first + (interleaved ? kWidth : angles);
    } else {
      first = index + angles;
      second = first + half_rest;
    }
    has_first = index < angles + half_rest;
    has_second = second < d;
  }

  template <class Element>
  __device__ __forceinline__ void load(const Element* row, int64_t stride) {
    Pack<Element, kWidth> stored_low, stored_high;
    stored_low.load(row + first * stride);
    stored_high.load(row + (has_second ? second : first) * stride);
    low = convert<float>(stored_low);
    high = convert<float>(stored_high);
  }

  // Rounding to FP8 saturates.
  template <class Element>
  __device__ __forceinline__ void store(Element* row, int64_t stride) const {
    convert<Element>(low).store(row + first * stride);
    if (has_second) convert<Element>(high).store(row + second * stride);
  }

  __device__ __forceinline__ float& operator[](int i) { return i < kWidth ? low.values[i] : high.values[i - kWidth]; }

  template <bool kInterleaved>
  __device__ __forceinline__ void rotate(const Pack<float, kWidth>& cos, const Pack<float, kWidth>& sin) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      float &x = (*this)[kInterleaved ? 2 * i : i], &y = (*this)[kInterleaved ? 2 * i + 1 : i + kWidth];
      const float old_x = x;
      x = old_x * cos.values[i] - y * sin.values[i];
      y = old_x * sin.values[i] + y * cos.values[i];
    }
  }
};

template <int kWidth>
__device__ __forceinline__ void rotate(PackPair<kWidth>& pair, const Rotary& rotary, uint32_t position,
                                       uint32_t index) {
  Pack<float, kWidth> cos, sin;
  visit_type(rotary.type, [&]<class Element>(Element) {
    Pack<Element, kWidth> stored_cos, stored_sin;
    stored_cos.load(static_cast<const Element*>(rotary.cos_ptr) + offset_of({position, index}, rotary.cos_strides));
    stored_sin.load(static_cast<const Element*>(rotary.sin_ptr) + offset_of({position, index}, rotary.sin_strides));
    cos = convert<float>(stored_cos);
    sin = convert<float>(stored_sin);
  });
  rotary.interleaved ? pair.template rotate<true>(cos, sin) : pair.template rotate<false>(cos, sin);
}

// A token's heads are those of K, of V and of q, in that order.
ATOMATTN_HD int heads_of_all_sides(const AppendParams& params) { return 2 * params.h_k + params.h; }

template <int kWidth>
ATOMATTN_HD int pack_pairs(const AppendParams& params) {
  return divide_up(greater(params.k.d, params.v.d), 2 * kWidth);
}

template <int kWidth>
__global__ void __launch_bounds__(kFlatGridThreads)
    append_converted_kernel(const __grid_constant__ AppendParams params) {
  const auto place = flat_coordinates({heads_of_all_sides(params), pack_pairs<kWidth>(params)});
  const uint32_t token = place[0], index = place[2] * kWidth;
  const bool is_q = place[1] >= 2 * params.h_k, is_v = !is_q && place[1] >= params.h_k;
  const uint32_t head = place[1] - (is_q ? 2 : is_v) * params.h_k;
  const CacheWrite& side = is_q ? params.q : is_v ? params.v : params.k;
  const Rotary& rotary = params.rotary;
  const uint32_t angles = is_v ? 0 : rotary.num_angles;
  PackPair<kWidth> pair(index, side.d, angles, rotary.interleaved);

  await_previous_kernel_and_release_next();
  if (token >= params.num_tokens || !pair.has_first) return;

  const uint64_t slot = params.slots[token];  // A negative slot wraps to beyond the end of any cache.
  const int64_t position = rotary.positions.ptr ? rotary.positions[token] : token;
  const float scale = side.scale.on_host() * side.scale.on_device(head);
  visit_type(params.new_type, [&]<class Element>(Element) {
    pair.load(static_cast<const Element*>(side.new_ptr) + offset_of({token, head, 0}, side.new_strides),
              side.new_strides[2]);
  });
  if (index < angles) rotate(pair, rotary, clamp<int64_t>(position, 0, rotary.num_positions - 1), index);

  uint32_t page = token, row = 0;
  if (!is_q) {
    if (slot >= static_cast<uint64_t>(params.num_pages) * params.page_size) return;
    page = slot / params.page_size, row = slot % params.page_size;
  }
  const auto store = [&]<class Element>(Element) {
    pair.store(static_cast<Element*>(side.cache_ptr) + offset_of({page, row, head, 0}, side.cache_strides),
               side.cache_strides[3]);
  };
  if (is_q || params.cache_type == params.new_type) return visit_type(params.new_type, store);
#pragma unroll
  for (int i = 0; i < 2 * kWidth; ++i) pair[i] /= scale;
  params.cache_type == ElementType::float8_e4m3fn ? store(__nv_fp8_e4m3{}) : store(__nv_fp8_e5m2{});
}

}  // namespace atomattn
