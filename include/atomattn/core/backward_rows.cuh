// The two kernels that go over the rows of q, before and after the passes. Both run at memory speed.
#pragma once

#include "atomattn/core/deltas.cuh"
#include "atomattn/core/query_sums.cuh"
#include "atomattn/launch.cuh"

namespace atomattn {

inline constexpr int kRowThreads = 256, kRowsPerBlock = kRowThreads / 8;
inline constexpr int kBackwardCounters = 3;

inline unsigned row_blocks(const BackwardParams& params) {
  return unsigned(params.b) * params.h * divide_up(params.seqlen_q, kRowsPerBlock);
}

// Neighbouring blocks take neighbouring heads, which most layouts keep together.
struct ThreadRow {
  int batch, token, head, lane;

  explicit CUTE_DEVICE ThreadRow(const BackwardParams& params) : head(blockIdx.x % params.h), lane(threadIdx.x % 8) {
    const unsigned blocks = divide_up(params.seqlen_q, kRowsPerBlock), block = blockIdx.x / params.h;
    batch = block / blocks;
    token = block % blocks * kRowsPerBlock + threadIdx.x / 8;
    release_next_kernel();
    wait_for_tensors();
  }

  template <class Element>
  CUTE_DEVICE Element* in(const HeadTensor& tensor) const {
    return row_of<Element>(tensor, batch, token, head);
  }
};

// Computes D and the base-2 LSE, and zeroes what the main kernels add to.
template <class Element, int kDv, class Sum>
static __global__ void __launch_bounds__(kRowThreads)
    prepare_backward_kernel(const __grid_constant__ BackwardParams params) {
  const ThreadRow own(params);
  if (blockIdx.x == 0 && threadIdx.x < kBackwardCounters) params.counters[threadIdx.x] = 0;
  using Row = QueryRow<Element, kDv, 8>;
  const int token = min(own.token, params.seqlen_q - 1);
  const Element* grad_o = row_of<Element>(params.grad_o, own.batch, token, own.head);
  Row(params, own.batch, token, own.head).finish(params, [&](int column) {
    const typename Row::Eight loaded = Row::load(params, grad_o, column);
    const uint4 bits = column < params.dv ? reinterpret_cast<const uint4&>(loaded) : uint4{};
    return reinterpret_cast<const typename Row::Eight&>(bits);
  });
  if (own.token >= params.seqlen_q) return;
  for (int panel = 0; params.dq_accum_ptr && panel < params.d_rounded / 64; ++panel) {
    float4* sum = Sum::row(params, own.batch, own.token, own.head, panel);
    sum[own.lane * Sum::kSlotStride] = sum[(own.lane + 8) * Sum::kSlotStride] = {};
  }
}

// Scales and rounds the float32 sum into grad_q.
template <class Element, int kD, class Sum>
static __global__ void __launch_bounds__(kRowThreads)
    finish_backward_kernel(const __grid_constant__ BackwardParams params) {
  const ThreadRow own(params);
  const bool exists = own.token < params.seqlen_q;
  float4 slots[kD / 64][2] = {};
  CUTE_UNROLL
  for (int i = 0; i < kD / 32; ++i) {
    const float4* sum = Sum::row(params, own.batch, own.token, own.head, i / 2);
    if (exists) slots[i / 2][i % 2] = sum[Sum::slot_to_read(own.token, own.lane, i % 2) * Sum::kSlotStride];
  }
  CUTE_UNROLL
  for (int panel = 0; panel < kD / 64; ++panel) {
    const uint4 rounded = Sum::template to_columns<Element>(slots[panel], params.scale_softmax, own.lane);
    const int eight = 8 * panel + own.lane;
    if (exists && 8 * eight < params.d) reinterpret_cast<uint4*>(own.in<Element>(params.grad_q))[eight] = rounded;
  }
}

}  // namespace atomattn
