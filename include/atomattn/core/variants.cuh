// The score variants, each written once for every kernel.
#pragma once

#include <cmath>
#include <numbers>

#include "atomattn/core/dropout.cuh"
#include "atomattn/core/extra_keys.cuh"
#include "atomattn/mask/biases.cuh"
#include "atomattn/mask/list_tiles.cuh"

namespace atomattn {

// Tiles start at multiples of their width, so some start in the middle of a word.
template <int kKeys>
inline constexpr int kWordsOfTile = divide_up(kKeys % 32 ? kKeys + 16 : kKeys, 32);

// Sets to -inf the columns whose bits are clear. The row starts at `first_bit`.
template <class View, class Row>
CUTE_DEVICE void hide_by_bits(Row&& row, int first_bit, const RowBits& bits) {
  constexpr int kKeys = decltype(size(row))::value / View::kRun * 8, kWords = kWordsOfTile<kKeys>;
  uint32_t words[kWords];
  CUTE_UNROLL
  for (int i = 0; i < kWords; ++i) {
    words[i] =
        __funnelshift_r(bits[i], i + 1 < kWords ? bits[i + 1] : 0, kKeys % 32 ? first_bit : 0) >> View::first_column();
  }
  CUTE_UNROLL
  for (int column = 0; column < size(row); ++column) {
    const int bit = View::offset_of_column(column);
    if (!(words[bit / 32] & 1u << bit % 32)) row(column) = -INFINITY;
  }
}

// How products become base-2 scores. Softmax folds a positive scale into its exponent for free, so scores stay in units
// of `softmax_scale` until then, and a plain rule leaves nothing to do.
struct ScoreRule {
  int is_varied;  // by more than a boolean mask
  int is_plain, is_capped;
  float early_scale;  // to the argument of tanh; without a cap it is 1, unless softmax cannot take the scale
  float softmax_scale;
  float per_nat;  // the units in a natural logarithm
  CacheScale k_scale;
  const float* slopes;
  MaskSide mask;
  KeyLists lists;
  Dropout dropout;
  ExtraKeys extra_keys;

  template <class Params>
  ScoreRule(const Params& params, const Walk& walk)
      : is_capped(params.variants.softcap > 0),
        k_scale(params.variants.k_scale),
        slopes(params.variants.alibi_slopes_ptr),
        mask(params.mask, walk.is_mirrored),
        dropout(params.variants),
        extra_keys(walk) {
    const float softcap = params.variants.softcap, scale = params.scale_softmax_log2 * k_scale.on_host();
    const bool adds = slopes || mask.type != MaskType::boolean;
    const bool folds = adds ? scale > 0x1p-40f && scale < 0x1p40f : scale > 0;
    early_scale = is_capped ? params.scale_softmax * k_scale.on_host() / softcap : folds ? 1.f : scale;
    softmax_scale = is_capped ? softcap * std::numbers::log2e_v<float> : folds ? scale : 1.f;
    per_nat = std::numbers::log2e_v<float> / softmax_scale;
    is_varied = !folds || is_capped || k_scale.ptr || adds || dropout.is_on;
    is_plain = !is_varied && !mask.packed;
  }

  template <class Fragment>
  CUTE_DEVICE void scale_and_cap(Fragment& products, const Atom& atom) const {
    if (early_scale != 1 || k_scale.ptr) {
      const float scale = early_scale * k_scale.on_device(atom.kv_head);
      CUTE_UNROLL
      for (int i = 0; i < size(products); ++i) products(i) *= scale;
    }
    if (is_capped) {
      CUTE_UNROLL
      for (int i = 0; i < size(products); ++i) asm("tanh.approx.f32 %0, %0;" : "+f"(products(i)));
    }
  }

  template <class View, bool kIsMirrored, int kMostLoads, class Fragment, class Identify>
  CUTE_DEVICE void add_biases(Fragment& products, const Atom& atom, int first_key, bool has_mask_bias,
                              Identify identify) const {
    auto scores = View::view(products);
    if (slopes) {
      CUTE_UNROLL
      for (int r = 0; r < 2; ++r) add_alibi<View>(scores(r, _), identify(r), first_key);
    }
    if (!has_mask_bias) return;
    const RowIdentity who[2] = {identify(0), identify(1)};
    BiasAdder<View, kIsMirrored, kMostLoads>{mask, who, per_nat, first_key, uniform(atom.request.num_keys)}.add_to(
        products);
  }

  template <int kKeys>
  CUTE_DEVICE void load_bits(RowBits& bits, const RowIdentity& who, int first_key) const {
    const int64_t plane = mask.plane(who.batch, who.head);
    CUTE_UNROLL
    for (int i = 0; i < kWordsOfTile<kKeys>; ++i) bits[i] = mask.word(plane, who.token, (first_key >> 5) + i);
  }

 private:
  template <class View, class Row>
  CUTE_DEVICE void add_alibi(Row&& row, const RowIdentity& who, int first_key) const {
    const float slope = slopes[who.head] * per_nat, ahead = first_key + View::first_column() - int64_t(who.position);
    CUTE_UNROLL
    for (int column = 0; column < size(row); ++column)
      row(column) = fmaf(fabsf(ahead + View::offset_of_column(column)), -slope, row(column));
  }
};

}  // namespace atomattn
