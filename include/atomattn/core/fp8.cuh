// FP8 caches. They reach shared memory as they are, and are widened exactly from there on.
//
// Such a raw tile counts as one of 16-bit elements with half the columns, and takes the even panels of its slot. Rows
// past the slot's last run on into the odd panels, so a slot can hold twice the keys.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "atomattn/core/shared_tile.cuh"
#include "atomattn/params.h"

namespace atomattn {

// An FP8 number's bits, moved to where a 16-bit one has them, are off by only a power of two. The same steps serve both
// formats on every GPU. The codes for NaN and infinity may come out finite.
class Widening {
 public:
  explicit Widening(const ForwardParams& params) {
    const bool is_e4m3 = params.kv_type == CacheType::e4m3;
    const int mantissa = params.is_bf16 ? 7 : 10, bias = params.is_bf16 ? 127 : 15;
    shift_ = 1u << (mantissa - (is_e4m3 ? 3 : 2));
    kept_bits_ = 0x10001 * (0x8000 | 0x7f * shift_);
    factors_ = 0x10001 * uint32_t(2 * bias - (is_e4m3 ? 7 : 15)) << mantissa;
  }

  // Two of a word's four numbers.
  template <class Element, int kLow, int kHigh>
  CUTE_DEVICE uint32_t pair(uint32_t word) const {
    using Pair = std::conditional_t<std::is_same_v<Element, cutlass::half_t>, __half2, __nv_bfloat162>;
    uint32_t bits;  // each byte, with its sign spread over the next
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(bits) : "r"(word), "n"(0x8080 + 0x11 * kLow + 0x1100 * kHigh));
    bits = bits * shift_ & kept_bits_;
    const Pair wide = __hmul2(reinterpret_cast<const Pair&>(bits), reinterpret_cast<const Pair&>(factors_));
    return reinterpret_cast<const uint32_t&>(wide);
  }

  // A warp widens some rows of a raw tile in place. Both ends are multiples of 8.
  template <class Tile>
  CUTE_DEVICE void widen_rows(Tile& tile, Interval rows) const {
    using Element = typename Tile::Element;
    // Through a shuffle, or ptxas would keep these addresses in registers all through the caller's loop.
    const int lane = __shfl_sync(kAllLanes, lane_id(), lane_id()), own_row = lane % 8, quarter = lane / 8;
    CUTE_NO_UNROLL
    for (int row = rows.begin + own_row; row < rows.end; row += 8) {
      const auto chunk = [&](int panel, int index) -> uint4& {
        return reinterpret_cast<uint4*>(tile.panels[panel][row])[index ^ own_row];
      };
      uint4 raw[Tile::kPanels];
      CUTE_UNROLL
      for (int panel = 0; panel < Tile::kPanels; ++panel) raw[panel] = chunk(panel / 2 * 2, panel % 2 * 4 + quarter);
      __syncwarp();
      CUTE_UNROLL
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        chunk(panel, 2 * quarter) = eight<Element>(raw[panel].x, raw[panel].y);
        chunk(panel, 2 * quarter + 1) = eight<Element>(raw[panel].z, raw[panel].w);
      }
    }
  }

  // Where a raw tile has its n-th block of 32 numbers, in blocks of 16 elements.
  static constexpr CUTE_DEVICE int raw_block(int n) { return n / 4 * 8 + n % 4; }

 private:
  template <class Element>
  CUTE_DEVICE uint4 eight(uint32_t low, uint32_t high) const {
    return {pair<Element, 0, 1>(low), pair<Element, 2, 3>(low), pair<Element, 0, 1>(high), pair<Element, 2, 3>(high)};
  }

  uint32_t shift_, kept_bits_, factors_;
};

}  // namespace atomattn
