// Online softmax in base 2. A row's weights are exp2(score - base), and its base follows its largest score lazily.
#pragma once

#include <cfloat>

#include "atomattn/core/fragment.cuh"

namespace atomattn {

// exp2f spends extra instructions on subnormal results, which no sum of weights can notice.
CUTE_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

struct alignas(8) RowStats {
  float base, sum;

  // The base is finite, so that a masked score minus it is -inf and never NaN.
  static CUTE_DEVICE RowStats empty() { return {-FLT_MAX, 0}; }

  CUTE_DEVICE float normalizer() const { return sum == 0 ? 0.f : __fdividef(1.f, sum); }
  CUTE_DEVICE float lse() const { return (base + __log2f(sum)) * float(M_LN2); }
};

template <class View>
struct Softmax {
  // Weights may reach 2^kSlack, well inside fp16, before the base moves. So most tiles rescale nothing.
  static constexpr float kSlack = 8;
  // Past this, the rounding of the base is too coarse to leave in the exponent.
  static constexpr float kHuge = 1 << 20;

  RowStats rows[2] = {RowStats::empty(), RowStats::empty()};  // the sums are this thread's share
  bool has_huge = false;

  // What the results so far must be multiplied by.
  struct Rescale {
    bool needed;
    float factor[2];

    template <class Fragment>
    CUTE_DEVICE void apply(Fragment& accumulator) const {
      if (!needed) return;
      auto out = View::view(accumulator);
      CUTE_UNROLL
      for (int i = 0; i < size(out); ++i) out(i) *= factor[i % 2];
    }
  };

  // Turns scores into weights, in place. `scale` is positive.
  template <class Fragment>
  CUTE_DEVICE Rescale weigh(Fragment& fragment, float scale) {
    auto scores = View::view(fragment);
    float top[2], multiplier[2] = {scale, scale};
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) top[r] = __fmul_rn(largest(scores(r, _)), scale);

    const bool outgrown = top[0] - rows[0].base > kSlack || top[1] - rows[1].base > kSlack;
    Rescale rescale{bool(__any_sync(kAllLanes, outgrown || has_huge))};
    if (rescale.needed) {
      CUTE_UNROLL
      for (int r = 0; r < 2; ++r) rescale.factor[r] = move_base(rows[r], top[r]);
      has_huge = __any_sync(kAllLanes, is_huge(rows[0]) || is_huge(rows[1]));
      if (has_huge) round_huge_scores(scores, multiplier);
    }

    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      CUTE_UNROLL
      for (int column = 0; column < size<1>(scores); ++column) {
        scores(r, column) = fast_exp2(fmaf(scores(r, column), multiplier[r], -rows[r].base));
        rows[r].sum += scores(r, column);
      }
    }
    return rescale;
  }

  // A row's statistics over all the lanes that share it.
  CUTE_DEVICE RowStats total(int r) const { return {rows[r].base, reduce_row<View>(rows[r].sum, cute::plus{})}; }

 private:
  // Several chains, since each step waits for the one before it.
  template <class Row>
  static CUTE_DEVICE float largest(const Row& row) {
    constexpr int kChains = 2;
    float top[kChains] = {row(0), row(1)};
    CUTE_UNROLL
    for (int column = kChains; column < size(row); ++column) top[column % kChains] = fmaxf(top[column % kChains], row(column));
    return fmaxf(top[0], top[1]);
  }

  static CUTE_DEVICE float move_base(RowStats& row, float own_top) {
    const float top = reduce_row<View>(own_top, [](float a, float b) { return fmaxf(a, b); });
    const float base = top - row.base > kSlack ? top : row.base;
    const float factor = fast_exp2(row.base - base);
    row = {base, row.sum * factor};
    return factor;
  }

  static CUTE_DEVICE bool is_huge(const RowStats& row) { return fabsf(row.base) > kHuge && row.base > -FLT_MAX; }

  // Scales and rounds the scores first, as the base was, so that the largest one cancels it exactly.
  template <class Scores>
  CUTE_DEVICE void round_huge_scores(Scores& scores, float (&multiplier)[2]) const {
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) {
      const float early = is_huge(rows[r]) ? multiplier[r] : 1.f;
      multiplier[r] = is_huge(rows[r]) ? 1.f : multiplier[r];
      CUTE_UNROLL
      for (int column = 0; column < size<1>(scores); ++column) scores(r, column) *= early;
    }
  }
};

}  // namespace atomattn
