// What backward needs of each query before its first tile: D = rowsum(dO * O) - grad_lse, and the LSE in base 2.
#pragma once

#include "atomattn/core/gradients.cuh"

namespace atomattn {

// kLanes neighbouring lanes find them together. Loading is a step of its own, so that several rows can share its
// latency.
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

}  // namespace atomattn
