// Shares the SMs between the two kinds of work, and decides how finely each kind is cut.
#pragma once

#include "atomattn/plan/costs.h"
#include "atomattn/plan/workspace.h"

namespace atomattn::plan {

inline constexpr float kQueuedShare = 0.4f;        // of a mixed batch's narrow work
inline constexpr float kRoundRatio = 0.5f;         // what remains of that after each round
inline constexpr float kLeastNarrowShare = 0.75f;  // of the SMs that its cost would give it
inline constexpr float kSaturation = 1.55f;        // times the SMs that could just draw the memory's bandwidth

// The most segments that are worth cutting the narrow work into: a shorter one saves less in reading than it adds in
// merging.
ATOMATTN_HD float worthwhile_segments(const PlanParams& params, const Work& work) {
  const float longest_bytes = float(work.longest_narrow) * bytes_per_key(params);
  const float shortest_bytes = fmaxf(kLeastSegmentBytes, sqrtf(longest_bytes * kNarrowMergeBytes));
  return float(work.narrow_length) * bytes_per_key(params) / shortest_bytes;
}

// The fraction of the narrow work that precedes a round. Rounds shrink, so that the SMs finish together.
ATOMATTN_HD float before_round(int round, int rounds) {
  return round == rounds ? 1.f : 1.f - kQueuedShare * powf(kRoundRatio, round - 1);
}

// Counts the wide atoms that there are if the longest rows are cut into 2, 3 ... `most_parts` parts.
template <class Team>
ATOMATTN_HD void count_split_atoms(Team& team, const Context& c, int most_parts) {
  const int stride = greater(1, Team::kThreads / most_parts), longest = c.all_work().longest_wide;
  team.for_each((most_parts - 1) * stride, [&](int i) {
    const int option = 1 + i / stride, limit = divide_up(longest, option + 1);
    ATOMATTN_NO_UNROLL
    for (int r = i % stride; r < c.batch.num_requests; r += stride) {
      const int units = int(c.work_before[r + 1].wide_units - c.work_before[r].wide_units);
      if (units > 0) team.add(c.totals->options[option].atoms, units * divide_up(c.requests[r].longest_wide, limit));
    }
  });
}

// Predicts the launch's time if the longest wide rows are cut into `parts`, which makes so many atoms.
ATOMATTN_HD WideOption try_parts(const PlanParams& params, const Work& work, int parts, float atoms) {
  const float narrow_keys = float(work.narrow_length) * params.head_lanes, narrow_us = reading_us(params, narrow_keys);
  const float tile_us = wide_tile_us(params);
  const int limit = divide_up(work.longest_wide, parts);
  const float mean = fminf(limit, (work.wide_cost - kWideAtomCost * work.wide_units) / atoms);

  // The parts of one wave end together, and share their merges. Otherwise the last part merges alone.
  const bool is_busy = atoms > params.num_sm;
  const float overhead = kWideAtomCost + (parts > 1) * (kWidePartCost + is_busy * kBusyPartCost);
  const float merge = (parts > 1) * (kLastMergeCost + parts * (is_busy ? kWideMergeCost : kOwnedMergeCost));
  const float even_us = (atoms * (mean + overhead) * tile_us + narrow_us) / params.num_sm;

  // Narrow work may get fewer SMs than its share, since those that finish their wide atoms will help.
  const float most_ctas = fmaxf(1.f, params.num_sm - ceilf(kLeastNarrowShare * narrow_us / even_us));

  // The atoms' lengths are taken to fall evenly about their mean. Some SM runs one from each wave, and none of those is
  // shorter than the first of the last wave.
  const float waves = ceilf(atoms / most_ctas), spread = fminf(limit - mean, mean);
  const float last_length = mean + spread * (1.f - 2.f * (waves - 1.f) * most_ctas / atoms);
  const float waves_us = (fmaxf(limit + overhead, waves * (last_length + overhead)) + merge) * tile_us;
  const float memory_us = narrow_keys * bytes_per_key(params) / params.rates.bytes_per_us;

  // Wide atoms take the fewest SMs that end them in time, and narrow work gets the rest.
  const float most_waves = fmaxf(waves, floorf(even_us / ((mean + overhead) * tile_us)));
  return {int(fminf(atoms, params.num_sm)), limit, int(ceilf(atoms / most_waves)),
          fmaxf(fmaxf(even_us, waves_us), memory_us)};
}

// `options` holds try_parts for each count up to `most_parts`.
ATOMATTN_HD WideOption best_option(const PlanParams& params, const Work& work, const WideOption* options,
                                   int most_parts) {
  const float evens_out_us = 6 * work.longest_wide * wide_tile_us(params);  // so long a launch needs no cuts
  WideOption best{0, 1, 0, INFINITY};
  for (int parts = 1; parts <= most_parts; parts += 1 + parts / 6) {
    if (options[parts - 1].microseconds < 0.98f * best.microseconds) best = options[parts - 1];
    if (best.microseconds > evens_out_us) break;
  }
  return best;
}

// Alone, narrow work balances itself: SMs that finish early leave their bandwidth to the rest.
ATOMATTN_HD void run_alone(const Context& c, const Work& work, Strategy& strategy) {
  const PlanParams& params = c.params;
  const float segments = worthwhile_segments(params, work);
  // A short launch does without the last few SMs that the kernel before it leaves, which start microseconds late.
  const int ctas = params.num_sm - (segments * params.head_lanes < 8 * params.num_sm ? params.num_sm / 32 : 0);
  const int count =
      int(clamp<float>(segments, 1, greater(1, lesser(ctas, c.workspace.max_segments) / params.head_lanes)));

  // A few equal units each get a whole number of CTAs, so that none runs two atoms.
  const int units = work.narrow_requests * (params.h_k / params.head_lanes);
  const bool are_equal = work.narrow_length == int64_t(units) * (work.longest_narrow + narrow_atom_cost(params));
  strategy.add_round(are_equal && units < count ? count / units * units : count, 1.f);
}

// Narrow work runs beside the wide work, on the SMs that it leaves.
ATOMATTN_HD void run_side_by_side(const Context& c, const Work& work, const WideOption& wide, Strategy& strategy) {
  const PlanParams& params = c.params;
  const float segments = worthwhile_segments(params, work);
  int ctas = params.num_sm - wide.ctas;
  // More SMs than keep the memory busy gain nothing, and wide atoms disturb it less if they are soon over.
  const int enough = int(kSaturation * params.rates.bytes_per_us / params.rates.sm_bytes_per_us);
  if (segments * params.head_lanes > 64 * params.num_sm)
    ctas = lesser(ctas, greater(enough, params.num_sm - wide.atoms));

  const int capacity = c.workspace.max_segments / params.head_lanes;
  const int count = int(clamp<float>(segments, 1, clamp(ctas / params.head_lanes, 1, capacity)));
  int rounds = lesser(kMaxRounds, capacity / count);
  while (rounds > 1 && (1.f - before_round(rounds - 1, rounds)) * segments < 6.f * count) --rounds;
  for (int round = 1; round <= rounds; ++round) strategy.add_round(count, before_round(round, rounds));
}

// Wide atoms take all the SMs that they can use. Those SMs then get shorter segments than the others, and a last round
// makes up for errors in that estimate.
ATOMATTN_HD void run_wide_first(const Context& c, const Work& work, int wide_atoms, float wide_us, Strategy& strategy) {
  constexpr float kLastShare = 0.2f;
  const PlanParams& params = c.params;
  const float segments = worthwhile_segments(params, work);
  const int groups = lesser(params.num_sm, c.workspace.max_segments / 2) / params.head_lanes;
  const int early = clamp((params.num_sm - wide_atoms) / params.head_lanes, 0, groups), late = groups - early;
  const float first_share = kLastShare * segments >= 3 * groups ? 1.f - kLastShare : 1.f;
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

  if (most_parts > 1) count_split_atoms(team, c, most_parts);
  if (most_parts > 0) {
    team.for_each(most_parts, [&](int i) {
      WideOption& option = c.totals->options[i];
      option = try_parts(params, work, i + 1, float(i == 0 ? work.wide_units : option.atoms) + shared.atoms);
    });
  }
  team.for_each(1, [&](int) {
    const WideOption best = best_option(params, work, c.totals->options, most_parts);
    Strategy& strategy = c.totals->strategy = {best.limit};
    if (shared_leads) {
      const int64_t others = work.wide_units * divide_up(work.longest_wide, best.limit);
      run_wide_first(c, work, shared.atoms + int(lesser<int64_t>(others, params.num_sm)), shared_us + wide_us,
                     strategy);
    } else if (work.narrow_requests > 0) {
      work.wide_units > 0 ? run_side_by_side(c, work, best, strategy) : run_alone(c, work, strategy);
    }
  });
}

}  // namespace atomattn::plan
