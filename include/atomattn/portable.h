// Arithmetic and search for code that compiles both with nvcc and with a plain C++ compiler.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define ATOMATTN_HD __host__ __device__ __forceinline__
#else
#define ATOMATTN_HD inline
#endif

#ifdef __CUDA_ARCH__
#define ATOMATTN_UNROLL _Pragma("unroll")
#define ATOMATTN_NO_UNROLL _Pragma("unroll 1")
#else
#define ATOMATTN_UNROLL
#define ATOMATTN_NO_UNROLL
#endif

namespace atomattn {

// Tokens, keys and window sides stay below this, so that the sum of any two fits an int.
inline constexpr int kMaxLength = 1 << 30;

template <class T>
ATOMATTN_HD constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
ATOMATTN_HD constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
ATOMATTN_HD constexpr T clamp(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

template <class T, class U>
ATOMATTN_HD constexpr T divide_up(T value, U divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T, class U>
ATOMATTN_HD constexpr T round_up(T value, U multiple) {
  return divide_up(value, multiple) * multiple;
}

// The last index in [0, count) where `holds` is true. It must be true at 0, and stay false once it turns false.
template <class Predicate>
ATOMATTN_HD int last_where(int count, Predicate holds) {
  int low = 0, high = count;
  while (high - low > 1) {
    const int middle = low + (high - low) / 2;
    const bool found = holds(middle);
    low = found ? middle : low;
    high = found ? high : middle;
  }
  return low;
}

// A strided vector of int32 or int64, as callers keep their lengths, offsets and slots.
struct IntVector {
  const void* ptr;
  int64_t stride;
  bool is_int64;

  ATOMATTN_HD int64_t at_offset(int64_t offset) const {
    return is_int64 ? static_cast<const int64_t*>(ptr)[offset] : static_cast<const int32_t*>(ptr)[offset];
  }
  ATOMATTN_HD int64_t operator[](int64_t index) const { return at_offset(index * stride); }
};

}  // namespace atomattn
