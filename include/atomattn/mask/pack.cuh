// Packs a mask, for both of its sides, in one pass.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>

#include "atomattn/core/divisor.cuh"
#include "atomattn/launch.cuh"
#include "atomattn/mask/layout.h"

namespace atomattn {

// A CTA takes a strip of blocks that lie side by side. It reads their rows in pieces that are aligned in memory.
inline constexpr int kPackWarps = 8, kPieceColumns = 16, kStripPieces = 32;
inline constexpr int kStripBlocks = kStripPieces * kPieceColumns / kMaskBlock;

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

template <class Value>
struct Piece {
  union {
    uint4 vectors[sizeof(Value)];
    Value values[kPieceColumns];
  };

  // A column outside the row reads as the nearest inside.
  __device__ __forceinline__ void load(const MaskSide& side, const Value* row, int first) {
    if (side.column_stride == 1 && first >= 0 && first + kPieceColumns <= side.columns) {
#pragma unroll
      for (int i = 0; i < sizeof(Value); ++i) vectors[i] = reinterpret_cast<const uint4*>(row + first)[i];
    } else {
#pragma unroll
      for (int i = 0; i < kPieceColumns; ++i)
        values[i] = row[clamp(first + i, 0, side.columns - 1) * side.column_stride];
    }
  }

  // A bit for each column: whether it is visible, and in the upper half whether it is biased.
  __device__ __forceinline__ uint32_t bits() const {
    if constexpr (sizeof(Value) == 1) {
      const auto eight = [](uint32_t low, uint32_t high) {
        return __dp4a(low, 0x08040201u, __dp4a(high, 0x80402010u, 0u));
      };
      return eight(vectors[0].x, vectors[0].y) | eight(vectors[0].z, vectors[0].w) << 8;
    } else {
      uint32_t visible = 0, biased = 0;
#pragma unroll
      for (int i = 0; i < kPieceColumns; ++i) {
        if (float(values[i]) != -INFINITY) visible |= 1u << i;
        if (float(values[i]) != 0) biased |= 1u << i;
      }
      return visible | (visible & biased) << 16;
    }
  }
};

struct PackArgs {
  MaskSide side, other;
  Divisor by_strips, by_row_blocks, by_heads;
};

template <class Value>
__global__ void __launch_bounds__(32 * kPackWarps) pack_mask_kernel(const __grid_constant__ PackArgs args) {
  const MaskSide& side = args.side;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int band, strip, plane, row_block, batch, head;
  args.by_strips(band, strip, blockIdx.x);
  args.by_row_blocks(plane, row_block, band);
  args.by_heads(batch, head, plane);
  const int first_row = row_block * kMaskBlock, first_column = strip * kStripBlocks * kMaskBlock;
  const Value* corner = static_cast<const Value*>(side.ptr) + side.row_offset(batch, head, first_row);
  const auto row_at = [&](int row) { return corner + lesser(row, side.rows - 1 - first_row) * side.row_stride; };
  // The columns by which a row's pieces start early. It then takes one piece more.
  const auto lead_of = [](const Value* row) { return int(reinterpret_cast<uintptr_t>(row) % 16 / sizeof(Value)); };
  const auto read = [&](int row, int index) {
    Piece<Value> piece{};
    const int first = first_column + index * kPieceColumns - lead_of(row_at(row));
    if (first < side.column_blocks * kMaskBlock) piece.load(side, row_at(row), first);
    return piece;
  };
  release_next_kernel();
  wait_for_tensors();

  __shared__ uint32_t bits[kMaskBlock][kStripPieces + 1];
  Piece<Value> pieces[kMaskBlock / kPackWarps];
#pragma unroll
  for (int i = 0; i < kMaskBlock / kPackWarps; ++i) pieces[i] = read(warp + i * kPackWarps, lane);
  const int lead = lead_of(row_at(lane));
  if (warp == 0) bits[lane][kStripPieces] = lead > 0 ? read(lane, kStripPieces).bits() : 0;
#pragma unroll
  for (int i = 0; i < kMaskBlock / kPackWarps; ++i) bits[warp + i * kPackWarps][lane] = pieces[i].bits();
  __syncthreads();

  // Now a warp takes a block, and a lane one of its rows.
#pragma unroll
  for (int block = warp; block < kStripBlocks; block += kPackWarps) {
    const int column_block = strip * kStripBlocks + block, column = column_block * kMaskBlock + lane;
    if (column_block >= side.column_blocks) return;
    const uint32_t* own = &bits[lane][2 * block];
    const uint32_t visible = __funnelshift_r(__byte_perm(own[0], own[1], 0x5410), own[2], lead);
    const uint32_t biased = __funnelshift_r(__byte_perm(own[0], own[1], 0x7632), own[2] >> 16, lead);
    const uint32_t flags = __reduce_or_sync(
        ~0u, (visible ? kVisible : 0) | (~visible ? kHidden : 0) | (sizeof(Value) > 1 && biased ? kBiased : 0));
    const uint32_t by_column = flags & kVisible && flags & kHidden ? transpose_bits(visible, lane) : visible;
    if (first_row + lane < side.rows) side.word(plane, first_row + lane, column_block) = visible;
    if (column < side.columns) args.other.word(plane, column, row_block) = by_column;
    if (lane == 0)
      side.block(plane, row_block, column_block) = args.other.block(plane, column_block, row_block) = flags;
  }
}

inline void launch_pack_mask(const Mask& mask, const Destination& on) {
  // Lanes go along the dimension that is closer in memory.
  const bool mirrors = mask.rows > 1 && (mask.columns == 1 || mask.row_stride < mask.column_stride);
  const MaskSide side(mask, mirrors);
  const int strips = divide_up(side.column_blocks, kStripBlocks);
  const int64_t ctas = side.planes() * side.row_blocks * strips;
  if (ctas == 0) return;
  const PackArgs args{side, MaskSide(mask, !mirrors), strips, side.row_blocks, side.heads};
  const auto pack = [&]<class Value>(Value) { launch<pack_mask_kernel<Value>>(on, ctas, 32 * kPackWarps, 0, args); };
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
