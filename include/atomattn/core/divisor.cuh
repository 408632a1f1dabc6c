#pragma once

#include <bit>
#include <cstdint>

namespace atomattn {

// Divides numbers in [0, 2^31) by multiplying. CUTLASS's FastDivmod tests for a divisor of 1, and ptxas then holds that
// test's result in a register through every loop.
class Divisor {
 public:
  Divisor(int divisor = 1)
      : divisor_(divisor),
        shift_(std::bit_width(unsigned(divisor - 1))),
        multiplier_(uint32_t((((uint64_t(1) << shift_) - divisor) << 32) / divisor + 1)) {}

  __device__ __forceinline__ int div(int number) const { return (__umulhi(number, multiplier_) + number) >> shift_; }

  __device__ __forceinline__ void operator()(int& quotient, int& remainder, int number) const {
    quotient = div(number);
    remainder = number - quotient * divisor_;
  }

 private:
  int divisor_, shift_;
  uint32_t multiplier_;
};

}  // namespace atomattn
