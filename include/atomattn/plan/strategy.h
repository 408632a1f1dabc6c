// The cost model: how the SMs are shared between the two kinds of work, and how finely each kind is cut.
#pragma once

#include <cmath>

#include "atomattn/plan/workspace.h"

namespace atomattn::plan {

inline constexpr float kWideAtomCost = 0.5f;    // key tiles, to start and finish an atom
inline constexpr float kWidePartCost = 2.5f;    // key tiles more, to write a partial result
inline constexpr float kWideMergeCost = 0.35f;  // key tiles, to merge one more part
inline constexpr int kMaxWideParts = 32;

// Narrow work is measured in bytes that an SM could read in the same time.
inline constexpr int kNarrowAtomBytes = 64'000;    // to start and finish an atom
inline constexpr int kNarrowMergeBytes = 2'800;    // to merge one more part
inline constexpr int kNarrowSplitBytes = 100'000;  // to split a unit at all
inline constexpr int kLeastSegmentBytes = 60'000;

ATOMATTN_HD int bytes_per_key(const PlanParams& params) { return 2 * (params.d_rounded + params.dv_rounded); }

// Keys that cost as much to read as a narrow atom costs to start and finish.
ATOMATTN_HD int narrow_atom_cost(const PlanParams& params) { return kNarrowAtomBytes / bytes_per_key(params); }

ATOMATTN_HD float wide_tile_us(const PlanParams& params) {
  return float(params.tile_rows * params.tile_keys) * bytes_per_key(params) / params.rates.sm_flops_per_us;
}

struct Strategy {
  int wide_limit;      // the most key tiles in a wide atom
  int round_segments;  // each has a CTA for every head lane, and those of the first round start the launch
  int rounds;          // the later ones wait in the queue
};

// Below this length, a shorter segment saves less in reading than it adds in merging.
ATOMATTN_HD float shortest_segment(const PlanParams& params, const Work& work) {
  const float longest_bytes = float(work.longest_narrow) * bytes_per_key(params);
  return fmaxf(kLeastSegmentBytes, sqrtf(longest_bytes * kNarrowMergeBytes)) / bytes_per_key(params);
}

// The fraction of the narrow work that precedes a round. Rounds shrink, so that the SMs finish together.
ATOMATTN_HD float before_round(int round, int rounds) {
  return round == rounds ? 1.f : round == 0 ? 0.f : 1.f - 0.3f / float(1 << (3 * (round - 1) / 2));
}

struct WideOption {
  int limit, ctas;
  float microseconds;
};

// Predicts the launch's time if the longest wide rows are cut into `parts`.
ATOMATTN_HD WideOption try_parts(const PlanParams& params, const Work& work, float narrow_us, int parts) {
  const float tile_us = wide_tile_us(params);
  const int limit = divide_up(work.longest_wide, parts);
  const int grain_parts = divide_up(work.wide_grain, limit);
  const float overhead = kWideAtomCost + (parts > 1 ? kWidePartCost : 0.f);

  // Wide work is taken to come in equal pieces, and so in waves. Pieces of mixed sizes only pack better.
  const float piece_us = (float(divide_up(work.wide_grain, grain_parts)) + overhead) * tile_us;
  const float pieces = fmaxf(1.f, roundf(work.wide_cost / (work.wide_grain + kWideAtomCost) * grain_parts));
  const float even_us = (pieces * piece_us + narrow_us) / params.num_sm;

  // Narrow work may get fewer SMs than its share, since those that finish their wide atoms will help.
  const int most_ctas = greater(1, params.num_sm - int(ceilf(0.75f * narrow_us / even_us)));
  const float waves = fmaxf(ceilf(pieces / most_ctas), floorf(even_us / piece_us));
  const float longest_us = (limit + overhead) * tile_us;
  const float last_merge_us = (parts - 1) * kWideMergeCost * tile_us;
  return {limit, int(ceilf(pieces / waves)), fmaxf(fmaxf(even_us, longest_us), waves * piece_us) + last_merge_us};
}

ATOMATTN_HD Strategy choose_strategy(const PlanParams& params, const Workspace& workspace, const Work& work) {
  const float narrow_bytes = float(work.narrow_length) * params.head_lanes * bytes_per_key(params);
  const float narrow_us = narrow_bytes / params.rates.sm_bytes_per_us;
  const float memory_us = narrow_bytes / params.rates.bytes_per_us;

  WideOption best{1, 0, INFINITY};
  const float fitting_parts = 2.f * workspace.max_wide_partials / float(work.wide_units + 1);
  const int most_parts = lesser(work.longest_wide, int(clamp<float>(fitting_parts, 1, kMaxWideParts)));
  for (int parts = 1; parts <= most_parts; parts += 1 + parts / 6) {
    WideOption option = try_parts(params, work, narrow_us, parts);
    option.microseconds = fmaxf(option.microseconds, memory_us);
    if (option.microseconds < 0.98f * best.microseconds) best = option;
    if (best.microseconds > 6 * work.longest_wide * wide_tile_us(params)) break;  // short enough to even out uncut
  }
  if (work.narrow_requests == 0) return {best.limit, 0, 0};

  const float segments = float(work.narrow_length) / shortest_segment(params, work);
  const int capacity = workspace.max_segments / params.head_lanes;
  const int most = clamp((params.num_sm - best.ctas) / params.head_lanes, 1, capacity);
  const int count = int(clamp<float>(segments, 1, most));
  if (work.wide_units > 0) {
    int rounds = lesser(kMaxRounds, capacity / count);
    while (rounds > 1 && (1.f - before_round(rounds - 1, rounds)) * segments < 4.f * count) --rounds;
    return {best.limit, count, rounds};
  }

  // Alone, narrow work balances itself: SMs that finish early leave their bandwidth to the rest. A few equal units each
  // get a whole number of CTAs, so that none runs two atoms.
  const int units = work.narrow_requests * (params.h_k / params.head_lanes);
  const bool are_equal = work.narrow_length == int64_t(units) * (work.longest_narrow + narrow_atom_cost(params));
  return {best.limit, are_equal && units < count ? count / units * units : count, 1};
}

}  // namespace atomattn::plan
