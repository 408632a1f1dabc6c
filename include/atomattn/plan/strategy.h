// Shares the SMs between the two kinds of work, and decides how finely each kind is cut.
#pragma once

#include "atomattn/plan/costs.h"
#include "atomattn/plan/workspace.h"

namespace atomattn::plan {

// The most segments that are worth cutting the narrow work into: a shorter one saves less in reading than it adds in
// merging.
ATOMATTN_HD float worthwhile_segments(const PlanParams& params, const Work& work) {
  const float longest_bytes = float(work.longest_narrow) * bytes_per_key(params);
  const float shortest_bytes = fmaxf(kLeastSegmentBytes, sqrtf(longest_bytes * kNarrowMergeBytes));
  return float(work.narrow_length) * bytes_per_key(params) / shortest_bytes;
}

// The fraction of the narrow work that precedes a round. Rounds shrink, so that the SMs finish together.
ATOMATTN_HD float before_round(int round, int rounds) {
  return round == rounds ? 1.f : 1.f - 0.3f / float(1 << (3 * (round - 1) / 2));
}

// Predicts the launch's time if the longest wide rows are cut into `parts`.
ATOMATTN_HD WideOption try_parts(const PlanParams& params, const Work& work, int parts) {
  const float narrow_keys = float(work.narrow_length) * params.head_lanes, narrow_us = reading_us(params, narrow_keys);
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
  const float memory_us = narrow_keys * bytes_per_key(params) / params.rates.bytes_per_us;
  return {limit, int(ceilf(pieces / waves)),
          fmaxf(fmaxf(fmaxf(even_us, longest_us), waves * piece_us) + last_merge_us, memory_us)};
}

// `options` holds try_parts for each count up to `most_parts`.
ATOMATTN_HD WideOption best_option(const PlanParams& params, const Work& work, const WideOption* options,
                                   int most_parts) {
  const float evens_out_us = 6 * work.longest_wide * wide_tile_us(params);  // so long a launch needs no cuts
  WideOption best{1, 0, INFINITY};
  for (int parts = 1; parts <= most_parts; parts += 1 + parts / 6) {
    if (options[parts - 1].microseconds < 0.98f * best.microseconds) best = options[parts - 1];
    if (best.microseconds > evens_out_us) break;
  }
  return best;
}

// Narrow work runs beside the wide work, on the SMs that it leaves.
ATOMATTN_HD void run_side_by_side(const Context& c, const Work& work, int wide_ctas, Strategy& strategy) {
  const PlanParams& params = c.params;
  const float segments = worthwhile_segments(params, work);
  const int capacity = c.workspace.max_segments / params.head_lanes;
  const int most = clamp((params.num_sm - wide_ctas) / params.head_lanes, 1, capacity);
  const int count = int(clamp<float>(segments, 1, most));
  if (work.wide_units > 0) {
    int rounds = lesser(kMaxRounds, capacity / count);
    while (rounds > 1 && (1.f - before_round(rounds - 1, rounds)) * segments < 4.f * count) --rounds;
    for (int round = 1; round <= rounds; ++round) strategy.add_round(count, before_round(round, rounds));
    return;
  }

  // Alone, narrow work balances itself: SMs that finish early leave their bandwidth to the rest. A few equal units each
  // get a whole number of CTAs, so that none runs two atoms.
  const int units = work.narrow_requests * (params.h_k / params.head_lanes);
  const bool are_equal = work.narrow_length == int64_t(units) * (work.longest_narrow + narrow_atom_cost(params));
  strategy.add_round(are_equal && units < count ? count / units * units : count, 1.f);
}

// Wide atoms take all the SMs that they can use. Those SMs then get shorter segments than the others, and a last round
// makes up for errors in that estimate.
ATOMATTN_HD void run_wide_first(const Context& c, const Work& work, int wide_atoms, float wide_us, Strategy& strategy) {
  constexpr float kLastShare = 0.2f;
  const PlanParams& params = c.params;
  const float segments = worthwhile_segments(params, work);
  const int groups = lesser(params.num_sm, c.workspace.max_segments / 2) / params.head_lanes;
  const int early = clamp((params.num_sm - wide_atoms) / params.head_lanes, 0, groups), late = groups - early;
  const float first_share = kLastShare * segments >= 4 * groups ? 1.f - kLastShare : 1.f;
  const float narrow_us = crowded_reading_us(params, work.narrow_length);
  const float delay_us = wide_us / lesser(wide_atoms, params.num_sm) + kSharedAtomUs;
  const float early_share = fminf(first_share, early * (first_share + late * delay_us / narrow_us) / groups);

  const auto add_round = [&](int most, float share_after) {
    const float share_before = strategy.share_before[strategy.rounds];
    const int count = int(fminf(most, (share_after - share_before) * segments));
    strategy.add_round(count, count > 0 ? share_after : share_before);
    if (count == 0 && strategy.rounds > 1) --strategy.rounds;
  };
  add_round(early, early_share);
  add_round(late, first_share);
  add_round(groups, 1.f);
  if (strategy.num_segments() == 0) strategy.add_round(1, 1.f);
  strategy.share_before[strategy.rounds] = 1.f;
}

// `shared` is the work of the shared atoms, and `max_partials` counts the other wide atoms that may be parts.
template <class Team>
ATOMATTN_HD void choose_strategy(Team& team, const Context& c, const SharedWork& shared, int max_partials) {
  const PlanParams& params = c.params;
  Work work = c.all_work();
  const float wide_us = work.wide_cost * wide_tile_us(params), shared_us = 1e-3f * shared.cost_ns;
  const bool shared_leads = shared.atoms > 0 && shared_us >= wide_us;
  const float fitting_parts = 2.f * max_partials / float(work.wide_units + 1);
  const int most_parts = lesser(work.longest_wide, int(clamp<float>(fitting_parts, 1, kMaxWideParts)));
  work.wide_cost += shared.steps;

  if (most_parts > 0) team.for_each(most_parts, [&](int i) { c.totals->options[i] = try_parts(params, work, i + 1); });
  team.for_each(1, [&](int) {
    const WideOption best = best_option(params, work, c.totals->options, most_parts);
    Strategy& strategy = c.totals->strategy = {best.limit};
    if (shared_leads) {
      const int64_t others = work.wide_units * divide_up(work.longest_wide, best.limit);
      run_wide_first(c, work, shared.atoms + int(lesser<int64_t>(others, params.num_sm)), shared_us + wide_us,
                     strategy);
    } else if (work.narrow_requests > 0) {
      run_side_by_side(c, work, best.ctas, strategy);
    }
  });
}

}  // namespace atomattn::plan
