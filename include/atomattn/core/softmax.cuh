// Online softmax in base 2. A row's weights are exp2(score - base), where the base is its first tile's largest score.
// Any base gives the same result while the weights stay in range. So later tiles look for no maximum and rescale
// nothing: only a tile whose weights come out too large is done again, with a new base.
#pragma once

#include <cfloat>

#include "atomattn/core/fragment.cuh"

namespace atomattn {

// exp2f spends extra instructions on subnormal results, which no sum of weights can notice.
CUTE_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

struct Max {
  CUTE_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

struct alignas(8) RowStats {
  float base, sum;

  // The base is finite, so that a masked score minus it is -inf and never NaN.
  static CUTE_DEVICE RowStats empty() { return {-FLT_MAX, 0}; }

  CUTE_DEVICE float normalizer() const { return sum == 0 ? 0.f : __fdividef(1.f, sum); }
  CUTE_DEVICE float lse() const { return (base + __log2f(sum)) * float(M_LN2); }
};

template <class View, class Element>
class Softmax {
  // A tile's weights must fit the element type, and leave the accumulators room.
  static constexpr float kMostWeight = std::is_same_v<Element, cutlass::half_t> ? 1 << 15 : 1 << 24;
  // Past this, the rounding of a base is too coarse to leave in the exponent.
  static constexpr float kHuge = 1 << 11;

 public:
  // Takes the bases from the first tile, which spares its `weigh` a second try. `scale` is positive.
  template <class Fragment>
  CUTE_DEVICE void start(Fragment& scores, float scale) {
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) rows_[r].base = fmaxf(largest(View::view(scores)(r, _), scale), -FLT_MAX);
    needs_care_ = __any_sync(kAllLanes, is_huge(0) || is_huge(1));
  }

  // Sets the weights of a tile of scores. `out` holds the results so far, and follows any move of the bases.
  template <class Fragment, class Weights, class Accumulator>
  CUTE_DEVICE void weigh(Fragment& scores, float scale, Weights& weights, Accumulator& out) {
    float sums[2];
    exponentiate(scores, {scale, scale}, weights, sums);
    const bool fits = !__any_sync(kAllLanes, needs_care_ || fmaxf(sums[0], sums[1]) > kMostWeight);
    if (__builtin_expect(!fits, false)) {
      float scales[2];
      CUTE_UNROLL
      for (int r = 0; r < 2; ++r) {
        move_base(r, View::view(scores)(r, _), scale, sums[r], View::view(out)(r, _));
        // A huge row is scaled and rounded first, as its base was, so that its largest score cancels exactly.
        scales[r] = is_huge(r) ? 1.f : scale;
      }
      needs_care_ = __any_sync(kAllLanes, is_huge(0) || is_huge(1));
      if (needs_care_) {
        CUTE_UNROLL
        for (int r = 0; r < 2; ++r) multiply(View::view(scores)(r, _), is_huge(r) ? scale : 1.f);
      }
      exponentiate(scores, scales, weights, sums);
    }
    rows_[0].sum += sums[0];
    rows_[1].sum += sums[1];
  }

  // A row's statistics over all the lanes that share it.
  CUTE_DEVICE RowStats total(int r) const { return {rows_[r].base, reduce_row<View>(rows_[r].sum, cute::plus{})}; }

 private:
  template <class Fragment, class Weights>
  CUTE_DEVICE void exponentiate(const Fragment& scores, const float (&scales)[2], Weights& weights,
                                float (&sums)[2]) const {
    auto pairs = cute::recast<uint32_t>(weights);
    sums[0] = sums[1] = -0.f;
    float paced[2] = {scales[0], scales[1]}, earlier[2];
    CUTE_UNROLL
    for (int pair = 0; pair < size(pairs); ++pair) {
      // Given the registers, ptxas leaves a long tile's additions for its end, which costs an eighth of the speed. So
      // later weights seem to need the earlier sums, which are never negative.
      if (size(pairs) > 20 && pair % 4 == 0) {
        CUTE_UNROLL
        for (int r = 0; r < 2; ++r) {
          if (pair >= 8) paced[r] = copysignf(scales[r], earlier[r]);
          earlier[r] = sums[r];
        }
      }
      float weight[2];
      CUTE_UNROLL
      for (int i = 0; i < 2; ++i) {
        const int r = View::row_of_element(2 * pair + i);
        weight[i] = fast_exp2(fmaf(scores(2 * pair + i), paced[r], -rows_[r].base));
        sums[r] += weight[i];
      }
      pairs(pair) = pack<Element>(weight[0], weight[1]);
    }
  }

  // A row decides alone whether its base moves, so that its bits do not depend on its neighbours.
  template <class Row, class Out>
  CUTE_DEVICE void move_base(int r, const Row& scores, float scale, float tile_sum, Out&& out) {
    const float top = largest(scores, scale), old_base = rows_[r].base;
    const bool moves = reduce_row<View>(tile_sum, Max{}) > kMostWeight || is_huge(r);
    const float base = moves ? fmaxf(top, old_base) : old_base, factor = fast_exp2(old_base - base);
    rows_[r] = {base, rows_[r].sum * factor};
    multiply(out, factor);
  }

  // Several chains, since each step waits for the one before it.
  template <class Row>
  static CUTE_DEVICE float largest(const Row& row, float scale) {
    float top[4] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
    CUTE_UNROLL
    for (int column = 0; column < size(row); ++column)
      top[column % 4] = column < 4 ? row(column) : fmaxf(top[column % 4], row(column));
    return __fmul_rn(reduce_row<View>(fmaxf(fmaxf(top[0], top[1]), fmaxf(top[2], top[3])), Max{}), scale);
  }

  template <class Row>
  static CUTE_DEVICE void multiply(Row&& row, float factor) {
    CUTE_UNROLL
    for (int column = 0; column < size(row); ++column) row(column) *= factor;
  }

  // So is a row that has no base yet.
  CUTE_DEVICE bool is_huge(int r) const { return fabsf(rows_[r].base) > kHuge; }

  RowStats rows_[2] = {RowStats::empty(), RowStats::empty()};  // the sums are this thread's share
  bool needs_care_ = true;
};

}  // namespace atomattn
