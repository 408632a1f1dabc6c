// Which kernel a call takes. One may be built for fewer features than there are: even untaken, their branches and
// their code cost short sequences a tenth of their speed.
#pragma once

#include "atomattn/core/variants.cuh"

namespace atomattn {

template <class Element, int kD, int kDv, class Params>
bool has_heads(const Params& params) {
  return params.is_bf16 == std::is_same_v<Element, cutlass::bfloat16_t> && params.d_rounded == kD &&
         params.dv_rounded == kDv;
}

enum class Features { none, boolean_mask, all };

inline Features features_of(const ScoreRule& rule, const Walk& walk, bool is_raw = false) {
  return rule.is_varied || walk.token_keys || is_raw ? Features::all
         : rule.is_plain                             ? Features::none
                                                     : Features::boolean_mask;
}

// Calls `launch` with the most columns that a plain kernel's products take, as a type. Heads of up to 96 have the tiles
// of 128, but kernels of their own.
template <int kD, class Launch>
void with_columns(int columns, Launch launch) {
  if constexpr (kD == 128) {
    if (columns <= 96) return launch(Int<96>{});
  }
  launch(Int<kD>{});
}

// The same with the features of the kernel to run first. Large heads hide a mask's cost behind their products, so they
// need no kernel for it alone.
template <int kD, bool kMayTrim = true, class Launch>
void with_features(Features needed, int columns, Launch launch) {
  if (needed == Features::none) {
    const auto plain = [&](auto used) { launch(cute::C<Features::none>{}, used); };
    if constexpr (kMayTrim) return with_columns<kD>(columns, plain);
    return plain(Int<kD>{});
  }
  if constexpr (kD <= 128) {
    if (needed == Features::boolean_mask) return launch(cute::C<Features::boolean_mask>{}, Int<kD>{});
  }
  launch(cute::C<Features::all>{}, Int<kD>{});
}

// Whether a kernel with these features has to do more than apply the band.
template <Features kFeatures>
CUTE_DEVICE bool goes_beyond_band(const ScoreRule& rule) {
  return kFeatures == Features::all ? !rule.is_plain : kFeatures == Features::boolean_mask;
}

// A whole warp calls this.
template <Features kFeatures>
CUTE_DEVICE ListedKey look_up(const ScoreRule& rule, const Request& request, int listed_key) {
  const bool is_listed = kFeatures == Features::all ? rule.lists.is_on : kFeatures == Features::boolean_mask;
  // Any of the next 16 keys will do. For a uniform division behind a test, ptxas holds two registers for good.
  const int key = listed_key + (kFeatures == Features::all ? lane_id() % 16 : 0);
  return {listed_key, is_listed ? uniform(rule.lists.entry_of(request, key)) : 0};
}

// A kernel for boolean masks has the registers to load a partial tile's bits as well, while the products run.
template <Features kFeatures, int kKeys, class Identify>
CUTE_DEVICE ListedKey look_up_with_bits(const ScoreRule& rule, const Request& request, int listed_key,
                                        Identify identify) {
  ListedKey tile = look_up<kFeatures>(rule, request, listed_key);
  tile.has_bits = kFeatures == Features::boolean_mask;
  if (tile.has_bits && tile.entry & kHidden) {
    CUTE_UNROLL
    for (int r = 0; r < 2; ++r) reread(rule).load_bits<kKeys>(tile.bits[r], identify(r), tile.place());
  }
  return tile;
}

}  // namespace atomattn
