// The arguments of the small operations around attention. Strides count elements.
#pragma once

#include <array>
#include <cstdint>

#include "atomattn/portable.h"

namespace atomattn {

// New 16-bit keys or values [T, h_k, d], and their cache [num_pages, page_size, h_k, d].
struct CacheWrite {
  const void* new_ptr;
  void* cache_ptr;
  std::array<int64_t, 3> new_strides;
  std::array<int64_t, 4> cache_strides;
  int d;
};

struct AppendParams {
  CacheWrite k, v;
  IntVector slots;
  int num_tokens, num_pages, page_size, h_k;
};

enum class ElementType { float16, bfloat16, float32 };

// An attention output and its LSE. Both have MergeParams::rows as their first three dimensions.
struct MergeState {
  void* o_ptr;
  float* lse_ptr;
  std::array<int64_t, 4> o_strides;
  std::array<int64_t, 3> lse_strides;
  ElementType o_type;
};

inline constexpr int kMaxMergeParts = 8;

// The merged output may be one of the parts' outputs, but the merged LSE needs memory of its own.
struct MergeParams {
  std::array<MergeState, kMaxMergeParts> parts;
  MergeState merged;
  std::array<int, 3> rows;
  int num_parts, d;
};

}  // namespace atomattn
