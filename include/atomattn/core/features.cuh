// A kernel may be built for fewer features than there are. Even untaken, their branches and their code cost short
// sequences a tenth of their speed.
#pragma once

#include "atomattn/core/variants.cuh"

namespace atomattn {

enum class Features { none, boolean_mask, all };

inline Features features_of(const ScoreRule& rule, const Walk& walk, bool is_raw = false) {
  return rule.is_varied || walk.token_keys || is_raw ? Features::all
         : rule.is_plain                             ? Features::none
                                                     : Features::boolean_mask;
}

// Calls `launch` with the features of the kernel to run, as a type. Large heads hide a mask's cost behind their
// products, so they need no kernel for it alone.
template <int kD, class Launch>
void with_features(Features needed, Launch launch) {
  if (needed == Features::none) return launch(cute::C<Features::none>{});
  if constexpr (kD <= 128) {
    if (needed == Features::boolean_mask) return launch(cute::C<Features::boolean_mask>{});
  }
  launch(cute::C<Features::all>{});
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

}  // namespace atomattn
