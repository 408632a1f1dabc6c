// Copies new keys and values into their slots of a paged cache.
#pragma once

#include "atomattn/ops/flat_grid.cuh"
#include "atomattn/ops/pack.cuh"
#include "atomattn/ops/params.h"

namespace atomattn {

// A thread moves one pack of K and the pack at the same place in V. The narrower of the two leaves some threads out.
template <int kWidth>
__global__ void __launch_bounds__(kFlatGridThreads) append_kernel(const __grid_constant__ AppendParams params) {
  using Bits = Pack<uint16_t, kWidth>;
  const auto place = flat_coordinates({params.h_k, greater(params.k.d, params.v.d) / kWidth});
  const uint32_t token = place[0], head = place[1], column = place[2] * kWidth;

  await_previous_kernel_and_release_next();
  if (token >= params.num_tokens) return;

  const auto load = [&](const CacheWrite& side, Bits& bits) {
    const int64_t offset = offset_of({token, head, column}, side.new_strides);
    if (column < side.d) bits.load(static_cast<const uint16_t*>(side.new_ptr) + offset);
  };
  // The data is asked for before the slot is known, so that the three loads wait together.
  Bits key, value;
  load(params.k, key);
  load(params.v, value);
  const uint64_t slot = params.slots[token];  // A negative slot wraps to beyond the end of any cache.
  if (slot >= static_cast<uint64_t>(params.num_pages) * params.page_size) return;
  const uint32_t page = slot / params.page_size, row = slot % params.page_size;

  const auto store = [&](const CacheWrite& side, const Bits& bits) {
    const int64_t offset = offset_of({page, row, head, column}, side.cache_strides);
    if (column < side.d) bits.store(static_cast<uint16_t*>(side.cache_ptr) + offset);
  };
  store(params.k, key);
  store(params.v, value);
}

}  // namespace atomattn
