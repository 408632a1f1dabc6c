// The backward pass's maths on one tile.
//
//   P = exp(S - LSE),   dS = P * (dP - D),   where D = rowsum(dO * O) - grad_lse
#pragma once

#include "atomattn/core/scores.cuh"
#include "atomattn/core/softmax.cuh"
#include "atomattn/params.h"

namespace atomattn {

template <class Element>
CUTE_DEVICE Element* row_of(const HeadTensor& tensor, int batch, int row, int head) {
  return static_cast<Element*>(tensor.ptr) + batch * tensor.batch_stride + row * tensor.row_stride +
         head * tensor.head_stride;
}

// Into the LSE and D.
CUTE_DEVICE int64_t query_index(const BackwardParams& params, int batch, int token, int head) {
  return (int64_t(batch) * params.h + head) * params.seqlen_q + token;
}

// A value for each query gives the pair that goes with a pair of a RowsAsM accumulator's elements.

struct ByRow {
  float values[2];

  CUTE_DEVICE float2 pair(int index) const { return {values[index % 2], values[index % 2]}; }
};

struct ByColumn {
  const float* values;  // from this thread's first column on

  CUTE_DEVICE float2 pair(int index) const { return reinterpret_cast<const float2*>(values)[index / 2 * 4]; }
};

// Scores become probabilities, in place. Rounding in a huge LSE must not lift one above 1.
template <class Fragment, class PerQuery>
CUTE_DEVICE void to_probabilities(Fragment& scores, float scale, const PerQuery& lse_log2) {
  CUTE_UNROLL
  for (int i = 0; i < size(scores); i += 2) {
    const float2 lse = lse_log2.pair(i / 2);
    scores(i) = __saturatef(fast_exp2(fmaf(scores(i), scale, -lse.x)));
    scores(i + 1) = __saturatef(fast_exp2(fmaf(scores(i + 1), scale, -lse.y)));
  }
}

// From the gradient of the weights after dropout to that of the weights before it.
template <class Fragment>
CUTE_DEVICE void through_dropout(Fragment& gradients, const Dropout& dropout, Kept kept) {
  CUTE_UNROLL
  for (int i = 0; i < size(gradients); ++i) gradients(i) *= dropout.scale;
  Dropout::drop(gradients, kept);
}

// Multiplies dP - D, and so dS, by the slope of tanh.
template <class Fragment, class PerQuery>
CUTE_DEVICE void through_cap(Fragment& gradients, const Fragment& tanhs, const PerQuery& deltas) {
  CUTE_UNROLL
  for (int i = 0; i < size(gradients); ++i) {
    const float2 delta = deltas.pair(i / 2);
    gradients(i) = fmaf(tanhs(i) * tanhs(i), (i % 2 ? delta.y : delta.x) - gradients(i), gradients(i));
  }
}

// dP becomes dS, in place.
template <class Fragment, class PerQuery>
CUTE_DEVICE void to_score_gradients(Fragment& gradients, const Fragment& probabilities, const PerQuery& deltas) {
  CUTE_UNROLL
  for (int i = 0; i < size(gradients); i += 2) {
    const float2 delta = deltas.pair(i / 2);
    gradients(i) = probabilities(i) * (gradients(i) - delta.x);
    gradients(i + 1) = probabilities(i + 1) * (gradients(i + 1) - delta.y);
  }
}

}  // namespace atomattn
