// The float32 sum in which owners of keys add up grad_q. Each architecture lays it out as its kernels add to it
// fastest.
//
// A row of a panel is 64 columns, in 16 slots of four floats. In the end eight lanes read two slots each, and turn them
// into eight adjacent columns each.
#pragma once

#include "atomattn/core/gradients.cuh"

namespace atomattn {

// For bulk reductions. The sum is [batch, head, panel, token, slot], so a warp's 16 rows are one block. Lane i of the
// four that share a row holds columns 2i, 2i + 1, 2i + 8 and 2i + 9 of each 16, and odd tokens swap slots to stay clear
// of their neighbours' banks.
struct QueryGradientSum {
  static constexpr int kSlotStride = 1;

  static CUTE_DEVICE float4* row(const BackwardParams& params, int batch, int token, int head, int panel) {
    const int64_t plane = (int64_t(batch) * params.h + head) * (params.d_rounded / 64) + panel;
    return reinterpret_cast<float4*>(params.dq_accum_ptr) + (plane * params.seqlen_q + token) * 16;
  }

  static CUTE_DEVICE int slot(int token, int sixteen, int lane) { return (sixteen ^ (token & 1)) * 4 + lane; }

  // A pair of lanes takes 16 columns.
  static CUTE_DEVICE int slot_to_read(int token, int lane, int i) { return slot(token, lane / 2, lane % 2 * 2 + i); }

  template <class Element>
  static CUTE_DEVICE uint4 to_columns(const float4 (&slots)[2], float scale, int lane) {
    const bool is_high = lane % 2;
    uint32_t kept[2], traded[2];
    CUTE_UNROLL
    for (int i = 0; i < 2; ++i) {
      const uint32_t low = pack<Element>(slots[i].x * scale, slots[i].y * scale),
                     high = pack<Element>(slots[i].z * scale, slots[i].w * scale);
      kept[i] = is_high ? high : low;
      traded[i] = __shfl_xor_sync(kAllLanes, is_high ? low : high, 1);
    }
    return is_high ? uint4{traded[0], traded[1], kept[0], kept[1]} : uint4{kept[0], kept[1], traded[0], traded[1]};
  }
};

// For atomic adds of one float a lane. Of each eight columns, one slot holds the even and the next the odd. Eight rows
// interleave their slots, so that one element of a warp's accumulator is 128 adjacent bytes.
struct InterleavedQueryGradientSum {
  static constexpr int kSlotStride = 8;

  static CUTE_DEVICE float4* row(const BackwardParams& params, int batch, int token, int head, int panel) {
    const uint64_t index = query_index(params, batch, token, head);
    const uint64_t block = index / 8 * (params.d_rounded / 64) + panel;
    return reinterpret_cast<float4*>(params.dq_accum_ptr) + block * 16 * kSlotStride + index % 8;
  }

  static CUTE_DEVICE int slot_to_read(int, int lane, int i) { return 2 * lane + i; }

  template <class Element>
  static CUTE_DEVICE uint4 to_columns(const float4 (&slots)[2], float scale, int) {
    const auto pair = [&](float even, float odd) { return pack<Element>(even * scale, odd * scale); };
    const auto& [even, odd] = slots;
    return {pair(even.x, odd.x), pair(even.y, odd.y), pair(even.z, odd.z), pair(even.w, odd.w)};
  }
};

}  // namespace atomattn
