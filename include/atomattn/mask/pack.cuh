// Packs a mask, for both of its sides, in one pass.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>

#include "atomattn/launch.cuh"
#include "atomattn/mask/layout.h"

namespace atomattn {

inline constexpr int kPackWarps = 8;

// Bit j of lane i goes to bit i of lane j.
__device__ __forceinline__ uint32_t transpose_bits(uint32_t word, int lane) {
  uint32_t low = 0x0000ffff;
#pragma unroll
  for (int step = 16; step > 0; step /= 2, low ^= low << step) {
    const uint32_t other = __shfl_xor_sync(~0u, word, step);
    word = lane & step ? (word & ~low) | (other >> step & low) : (word & low) | (other << step & ~low);
  }
  return word;
}

// A warp takes a block, and each lane one of its columns. So rows need no alignment.
template <class Value>
__global__ void __launch_bounds__(32 * kPackWarps)
    pack_mask_kernel(const __grid_constant__ MaskSide side, const __grid_constant__ MaskSide other) {
  const unsigned strips = divide_up(side.column_blocks, kPackWarps), band = blockIdx.x / strips;
  const int lane = threadIdx.x % 32, column_block = blockIdx.x % strips * kPackWarps + threadIdx.x / 32;
  const int row_block = band % side.row_blocks, plane = band / side.row_blocks;
  const int first_row = row_block * kMaskBlock, column = column_block * kMaskBlock + lane;
  const Value* source = static_cast<const Value*>(side.ptr) +
                        side.row_offset(plane / side.heads, plane % side.heads, first_row) +
                        lesser(column, side.columns - 1) * side.column_stride;
  release_next_kernel();
  wait_for_tensors();
  if (column_block >= side.column_blocks) return;

  Value values[kMaskBlock];
#pragma unroll
  for (int row = 0; row < kMaskBlock; ++row) {
    values[row] = *source;
    if (row + 1 < side.rows - first_row) source += side.row_stride;
  }
  uint32_t column_word = 0;
  bool is_biased = false;
#pragma unroll
  for (int row = 0; row < kMaskBlock; ++row) {
    if constexpr (std::is_same_v<Value, uint8_t>) {
      if (values[row]) column_word |= 1u << row;
    } else if (const float bias = values[row]; bias != -INFINITY) {
      column_word |= 1u << row;
      is_biased |= bias != 0;
    }
  }

  const uint32_t row_word = transpose_bits(column_word, lane);
  const uint32_t flags =
      __reduce_or_sync(~0u, (column_word ? kVisible : 0) | (~column_word ? kHidden : 0) | (is_biased ? kBiased : 0));
  if (first_row + lane < side.rows) side.word(plane, first_row + lane, column_block) = row_word;
  if (column < side.columns) other.word(plane, column, row_block) = column_word;
  if (lane == 0) side.block(plane, row_block, column_block) = other.block(plane, column_block, row_block) = flags;
}

inline void launch_pack_mask(const Mask& mask, const Destination& on) {
  // Lanes go along the dimension that is closer in memory.
  const bool mirrors = mask.rows > 1 && (mask.columns == 1 || mask.row_stride < mask.column_stride);
  const MaskSide side(mask, mirrors), other(mask, !mirrors);
  const int64_t ctas = side.planes() * side.row_blocks * divide_up(side.column_blocks, kPackWarps);
  const auto pack = [&]<class Value>(Value) {
    launch<pack_mask_kernel<Value>>(on, ctas, 32 * kPackWarps, 0, side, other);
  };
  if (ctas == 0) return;
  switch (mask.type) {
    case MaskType::boolean:
      return pack(uint8_t{});
    case MaskType::float16:
      return pack(__half{});
    case MaskType::bfloat16:
      return pack(__nv_bfloat16{});
    case MaskType::float32:
      return pack(float{});
  }
}

}  // namespace atomattn
