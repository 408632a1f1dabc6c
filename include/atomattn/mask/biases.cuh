// Adds a float mask's biases to a tile of scores, straight from the caller's tensor.
#pragma once

#include "atomattn/core/fragment.cuh"
#include "atomattn/mask/layout.h"

namespace atomattn {

// kMostLoads go out at once. The tests against `num_keys` also keep ptxas from starting more, and then spilling.
template <class View, bool kIsMirrored, int kMostLoads>
struct BiasAdder {
  const MaskSide& mask;
  const RowIdentity (&who)[2];
  float per_nat;
  int first_key, num_keys;

  template <class Fragment>
  CUTE_DEVICE void add_to(Fragment& scores) const {
    if constexpr (View::kRun == 2 && kMostLoads >= 8) {
      const bool has_whole_rows = !kIsMirrored || __all_sync(kAllLanes, who[1].token == who[0].token + 8);
      if (mask.has_pairs && has_whole_rows && first_key + 2 * int(size(scores)) <= mask.columns)
        return add_pairs(scores);
    }
    add_singly(View::view(scores));
  }

 private:
  // Biases such as finfo.min swamp their scores, and all give the one lowest score. It is small enough for the LSE to
  // still count them, which backward needs in a row that has no other.
  CUTE_DEVICE void add(float& score, float bias) const {
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(score) : "f"(fmaf(bias, per_nat, score)), "f"(-0x1.1p16f * per_nat));
  }

  // A load costs a cycle for each row that it touches, so two biases in one halve the time.
  template <class Fragment>
  CUTE_DEVICE void add_pairs(Fragment& scores) const {
    constexpr int kPairs = decltype(size(scores))::value / 2, kAtOnce = kPairs % kMostLoads ? 4 : kMostLoads;
    const int group = lane_id() / 4, column = View::first_column();
    const auto row_of = [&](int r, int token) {
      return static_cast<const uint16_t*>(mask.ptr) + mask.row_offset(who[r].batch, who[r].head, token);
    };
    // Keys are what lies side by side. So an owner of keys reads each 8 x 8 block as a query would, and transposes it.
    const uint16_t* rows[2];
    if constexpr (kIsMirrored) {
      rows[0] = row_of(0, who[0].token - group + column) + (first_key + group) * mask.column_stride;
      rows[1] = rows[0] + 8;
    } else {
      CUTE_UNROLL
      for (int r = 0; r < 2; ++r) rows[r] = row_of(r, who[r].token) + first_key + column;
    }
    CUTE_UNROLL
    for (int first = 0; first < kPairs; first += kAtOnce) {
      if (first_key + 4 * first >= num_keys) break;
      uint32_t pairs[kAtOnce];
      CUTE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const uint16_t* address = rows[i % 2] + (first + i) / 2 * 8 * (kIsMirrored ? mask.column_stride : 1);
        asm("ld.global.L2::128B.b32 %0, [%1];" : "=r"(pairs[i]) : "l"(address));
      }
      CUTE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (kIsMirrored) pairs[i] = transpose_block(pairs[i]);
        const float2 biases = mask.type == MaskType::float16
                                  ? __half22float2(reinterpret_cast<const __half2&>(pairs[i]))
                                  : float2{__uint_as_float(pairs[i] << 16), __uint_as_float(pairs[i] & 0xffff0000)};
        add(scores(2 * (first + i)), biases.x);
        add(scores(2 * (first + i) + 1), biases.y);
      }
    }
  }

  template <class Rows>
  CUTE_DEVICE void add_singly(Rows&& scores) const {
    constexpr int kCount = decltype(size(scores))::value,
                  kAtOnce = kCount % kMostLoads ? lesser(kCount, 8) : kMostLoads;
    const int size_of = mask.type == MaskType::float32 ? 4 : 2, own_key = first_key + View::first_column();
    const auto row_of = [&](const RowIdentity& row) {
      return static_cast<const char*>(mask.ptr) + mask.row_offset(row.batch, row.head, row.token) * size_of;
    };
    const char* rows[2] = {row_of(who[0]), row_of(who[1])};
    const int64_t stride = mask.column_stride * size_of;
    CUTE_UNROLL
    for (int first = 0; first < kCount; first += kAtOnce) {
      if (first_key + View::offset_of_column(first / 2) >= num_keys) break;
      CUTE_UNROLL
      for (int i = first; i < first + kAtOnce; ++i) {
        const unsigned key = min(own_key + View::offset_of_column(i / 2), mask.columns - 1);
        add(scores(i), load(rows[i % 2] + key * stride));
      }
    }
  }

  // Branches on the type would make each load wait for the one before it.
  CUTE_DEVICE float load(const void* address) const {
    float bias;
    asm("{ .reg .pred wide, half; .reg .b32 bits; .reg .b16 low;"
        "  setp.ne.b32 wide, %2, 0; setp.ne.b32 half, %3, 0;"
        "  mov.b32 bits, 0; @wide ld.global.L2::128B.b32 bits, [%1]; @!wide ld.global.L2::128B.u16 bits, [%1];"
        "  cvt.u16.u32 low, bits; prmt.b32 %0, bits, 0, %4; @half cvt.f32.f16 %0, low; }"
        : "=&f"(bias)
        : "l"(address), "r"(int(mask.type == MaskType::float32)), "r"(int(mask.type == MaskType::float16)),
          "r"(mask.type == MaskType::float32 ? 0x3210 : 0x1044));
    return bias;
  }
};

}  // namespace atomattn
