// The arguments of the small operations around attention. Strides count elements.
#pragma once

#include <array>
#include <cstdint>

#include "atomattn/cache_scale.h"

namespace atomattn {

// Only a cache may be FP8.
enum class ElementType { float16, bfloat16, float32, float8_e4m3fn, float8_e5m2 };

// New keys or values [T, h_k, d], and their cache [num_pages, page_size, h_k, d].
struct CacheWrite {
  const void* new_ptr;
  void* cache_ptr;
  std::array<int64_t, 3> new_strides;
  std::array<int64_t, 4> cache_strides;
  int d;
  CacheScale scale;
};

// Tables [num_positions, num_angles], which rotate a head's first num_angles pairs of columns.
struct Rotary {
  const void *cos_ptr, *sin_ptr;
  std::array<int64_t, 2> cos_strides, sin_strides;
  IntVector positions;  // without a pointer, token t takes row t
  int num_positions, num_angles;
  ElementType type;
  bool interleaved;
};

struct AppendParams {
  CacheWrite k, v;
  CacheWrite q;  // its rotated columns; it is its own cache, with a page for each token
  IntVector slots;
  Rotary rotary;
  int num_tokens, num_pages, page_size, h_k, h;
  ElementType new_type, cache_type;
};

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

// Two aligned tensors without gaps, laid out alike, but that `parts` has num_parts heads for each of `total`.
struct SplitGradient {
  const void* parts;
  void* total;
  int64_t size, head_stride;  // the size is that of `total`, or 0 if there is nothing to add up
  int num_parts;
};

struct SumParams {
  std::array<SplitGradient, 3> gradients;
  bool is_bf16;
};

}  // namespace atomattn
