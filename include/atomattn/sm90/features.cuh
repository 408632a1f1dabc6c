// Each kernel is built three times, so that a call pays nothing for the features that it leaves off. Even untaken,
// their branches and their code cost short sequences a tenth of their speed.
#pragma once

#include "atomattn/core/variants.cuh"

namespace atomattn::sm90 {

enum class Features { none, boolean_mask, all };

// Calls `launch` with the fewest features that serve a rule, as a type.
template <class Launch>
void with_features(const ScoreRule& rule, const Walk& walk, bool is_raw, Launch launch) {
  if (rule.is_varied || walk.token_keys || is_raw) return launch(cute::C<Features::all>{});
  rule.is_plain ? launch(cute::C<Features::none>{}) : launch(cute::C<Features::boolean_mask>{});
}

// Told this at the start of a kernel, the compiler drops the code of the other features.
template <Features kFeatures>
CUTE_DEVICE void assume_features(const ScoreRule& rule, const Walk& walk) {
  if constexpr (kFeatures != Features::all) {
    constexpr bool kHasMask = kFeatures == Features::boolean_mask;
    __builtin_assume(rule.is_plain == !kHasMask);
    __builtin_assume(rule.is_varied == 0);
    __builtin_assume(rule.dropout.is_on == 0);
    __builtin_assume(rule.extra_keys.is_on == 0);
    __builtin_assume(walk.token_keys == nullptr);
    __builtin_assume(rule.lists.is_on == kHasMask);
    __builtin_assume(walk.is_listed == kHasMask);
  }
}

}  // namespace atomattn::sm90
