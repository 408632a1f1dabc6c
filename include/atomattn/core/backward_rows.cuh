// What backward does once for each row of q, and the two kernels that do it around a pass. Both run at memory speed.
#pragma once

#include "atomattn/core/query_sums.cuh"
#include "atomattn/launch.cuh"

namespace atomattn {

inline constexpr int kRowThreads = 256, kRowsPerBlock = kRowThreads / 8;
inline constexpr int kBackwardCounters = 3;

inline unsigned row_blocks(const BackwardParams& params) {
  return unsigned(params.b) * params.h * divide_up(params.seqlen_q, kRowsPerBlock);
}

// Neighbouring blocks take neighbouring heads, which most layouts keep together.
struct OwnRow {
  int batch, token, head, lane;

  explicit CUTE_DEVICE OwnRow(const BackwardParams& params) : head(blockIdx.x % params.h), lane(threadIdx.x % 8) {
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

// A query's base-2 LSE and its D, which kLanes neighbouring lanes find together. Loading is a step of its own, so that
// several rows can share its latency.
template <class Element, int kDv, int kLanes>
class QueryRow {
 public:
  using Eight = cutlass::AlignedArray<Element, 8>;

  CUTE_DEVICE QueryRow(const BackwardParams& params, int batch, int token, int head)
      : index_(query_index(params, batch, token, head)),
        lse_(params.softmax_lse_ptr[index_]),
        grad_lse_(params.grad_lse_ptr ? params.grad_lse_ptr[index_] : 0.f) {
    const Element* out = row_of<Element>(params.o, batch, token, head);
    CUTE_UNROLL
    for (int i = 0; i < kPieces; ++i) out_[i] = load(params, out, column(i));
  }

  // Past its end, the row's last columns stand in.
  static CUTE_DEVICE Eight load(const BackwardParams& params, const Element* row, int column) {
    return *reinterpret_cast<const Eight*>(row + min(column, params.dv - 8));
  }

  // Stores both, and returns them. `grad_o_at(column)` gives eight of the row's dO, or zeros past its end.
  template <class GradOAt>
  CUTE_DEVICE float2 finish(const BackwardParams& params, GradOAt grad_o_at) const {
    float sums[2] = {};
    CUTE_UNROLL
    for (int i = 0; i < kPieces; ++i) {
      const Eight gradient = grad_o_at(column(i));
      CUTE_UNROLL
      for (int j = 0; j < 8; ++j) sums[j % 2] = fmaf(float(out_[i][j]), float(gradient[j]), sums[j % 2]);
    }
    float delta = sums[0] + sums[1];
    CUTE_UNROLL
    for (int bit = 1; bit < kLanes; bit *= 2) delta += __shfl_xor_sync(kAllLanes, delta, bit);

    // A row without keys has no gradient, whatever arrives for its LSE.
    const float2 found = isinf(lse_) ? float2{INFINITY, 0.f} : float2{lse_ * float(M_LOG2E), delta - grad_lse_};
    if (lane_id() % kLanes == 0) params.softmax_lse_log2_ptr[index_] = found.x, params.dsoftmax_sum[index_] = found.y;
    return found;
  }

 private:
  static constexpr int kPieces = kDv / 8 / kLanes;

  static CUTE_DEVICE int column(int piece) { return 8 * (piece * kLanes + threadIdx.x % kLanes); }

  int64_t index_;
  float lse_, grad_lse_;
  Eight out_[kPieces];
};

// Computes D and the base-2 LSE, and zeroes what the main kernels add to.
template <class Element, int kDv, class Sum>
static __global__ void __launch_bounds__(kRowThreads)
    prepare_backward_kernel(const __grid_constant__ BackwardParams params) {
  const OwnRow own(params);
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
  const OwnRow own(params);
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
