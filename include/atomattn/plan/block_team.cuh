// The team that planner.h describes, as one CTA.
#pragma once

#include <cub/warp/warp_scan.cuh>

#include "atomattn/atom.h"

namespace atomattn::plan {

struct BlockTeam {
  static constexpr int kWarps = 24, kThreads = 32 * kWarps;

  unsigned started = 0;

  template <class Function>
  __device__ void for_each(int count, Function function) {
    ATOMATTN_NO_UNROLL
    for (int i = threadIdx.x; i < count; i += kThreads) function(i);
    __syncthreads();
  }

  // It takes warps from the last one down, which are the least likely to have other work.
  template <class Function>
  __device__ void start(int count, Function function) {
    started = (started + round_up(unsigned(count), 32)) % kThreads;
    ATOMATTN_NO_UNROLL
    for (int i = (threadIdx.x + started) % kThreads; i < count; i += kThreads) function(i);
  }

  __device__ void wait() { __syncthreads(); }

  template <class Function>
  __device__ bool any(int count, Function function) {
    bool found = false;
    ATOMATTN_NO_UNROLL
    for (int i = threadIdx.x; i < count; i += kThreads) found |= function(i);
    return __syncthreads_or(found);
  }

  // Most scans are short, and warps past their end would only take time from the others.
  template <class Function, class T>
  __device__ void scan(int count, Function value_of, T* before) {
    using WarpScan = cub::WarpScan<T>;
    __shared__ typename WarpScan::TempStorage storage[kWarps];
    __shared__ T warp_sums[kWarps];
    const int warp = threadIdx.x / 32;
    __shared__ T carry;
    ATOMATTN_NO_UNROLL
    for (int first = 0; first <= count; first += kThreads) {
      const int i = first + threadIdx.x;
      const bool has_work = first + 32 * warp <= count;
      T sum, warp_sum, earlier = first > 0 ? carry : T{};
      if (has_work) {
        WarpScan(storage[warp])
            .ExclusiveScan(i < count ? value_of(i) : T{}, sum, T{}, [](T a, T b) { return a + b; }, warp_sum);
        warp_sums[warp] = warp_sum;
      }
      __syncthreads();
      if (has_work) {
#pragma unroll(sizeof(T) <= 8 ? 8 : 1)
        for (int other = 0; other < warp; ++other) earlier = earlier + warp_sums[other];
        if (i <= count) before[i] = earlier + sum;
        if (threadIdx.x == kThreads - 1) carry = earlier + warp_sum;
      }
      __syncthreads();
    }
  }

  __device__ int add(int& target, int value) { return atomicAdd(&target, value); }

  // Lanes often have the same target, and would otherwise wait for each other there.
  __device__ void lower(int& target, int value) {
    if (value >= peek(target)) return;
    const unsigned peers = __match_any_sync(__activemask(), reinterpret_cast<uintptr_t>(&target));
    value = __reduce_min_sync(peers, value);
    if (threadIdx.x % 32 == __ffs(peers) - 1) atomicMin(&target, value);
  }

  __device__ void raise(int& target, int value) {
    if (value > peek(target)) atomicMax(&target, value);
  }

  __device__ int claim(int& target, int value) {
    const int old = atomicCAS(&target, kNone, value);
    return old == kNone ? value : old;
  }

  // Scattered stores leave an SM one sector at a time, however little of it they fill. So neighbouring lanes that come
  // here together trade quarters of their atoms, and write whole sectors.
  __device__ void store(Atom& place, const Atom& atom) {
    uint4 quarters[4];
    memcpy(quarters, &atom, sizeof(atom));
    uint4* own = reinterpret_cast<uint4*>(&place);
    const unsigned active = __activemask(), lane = threadIdx.x % 32, is_odd = lane % 2;
    const unsigned even_lanes = active & active >> 1 & 0x55555555, paired = even_lanes | even_lanes << 1;
    if (!(paired >> lane & 1)) {
      for (int i = 0; i < 4; ++i) __stcg(own + i, quarters[i]);
      return;
    }
    const auto trade = [&](auto value) { return __shfl_xor_sync(paired, value, 1); };
    uint4* other = reinterpret_cast<uint4*>(trade(reinterpret_cast<uintptr_t>(own)));
    for (int i = 0; i < 4; i += 2) {
      const uint4 kept = is_odd ? quarters[i + 1] : quarters[i], sent = is_odd ? quarters[i] : quarters[i + 1];
      const uint4 received{trade(sent.x), trade(sent.y), trade(sent.z), trade(sent.w)};
      __stcg((is_odd ? other : own) + i + is_odd, is_odd ? received : kept);
      __stcg((is_odd ? own : other) + i + is_odd, is_odd ? kept : received);
    }
  }

  __device__ int peek(const int& target) { return *static_cast<const volatile int*>(&target); }
};

}  // namespace atomattn::plan
