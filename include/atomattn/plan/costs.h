// The cost model: what reading, multiplying and merging take.
#pragma once

#include <cmath>

#include "atomattn/params.h"

namespace atomattn::plan {

inline constexpr float kWideAtomCost = 0.5f;     // key tiles, to start and finish an atom
inline constexpr float kWidePartCost = 2.5f;     // key tiles more, to write a partial result
inline constexpr float kBusyPartCost = 2.f;      // and more again, where the SM has other atoms to get on with
inline constexpr float kWideMergeCost = 0.5f;    // key tiles, for one SM to merge one more part
inline constexpr float kOwnedMergeCost = 0.04f;  // the same, where each part merges the rows that it owns
inline constexpr float kLastMergeCost = 1.f;     // key tiles, of latency at the launch's end
inline constexpr float kWideningSlowdown = 2.f;  // of a wide tile from an FP8 cache
inline constexpr float kSharedAtomUs = 15;       // to gather queries, write a part and merge some rows

// Narrow work is measured in bytes that an SM could read in the same time.
inline constexpr int kNarrowAtomBytes = 32'000;    // to start and finish an atom
inline constexpr int kNarrowMergeBytes = 1'200;    // to merge one more part
inline constexpr int kNarrowSplitBytes = 100'000;  // to split a unit at all
inline constexpr int kLeastSegmentBytes = 66'000;

ATOMATTN_HD int bytes_per_key(const PlanParams& params) {
  return params.kv_element_bytes * (params.d_rounded + params.dv_rounded);
}

// Keys that cost as much to read as a narrow atom costs to start and finish.
ATOMATTN_HD int narrow_atom_cost(const PlanParams& params) { return kNarrowAtomBytes / bytes_per_key(params); }

ATOMATTN_HD float wide_tile_us(const PlanParams& params) {
  const float slowdown = params.kv_element_bytes == 1 ? kWideningSlowdown : 1.f;
  return slowdown * 2.f * (params.tile_rows * params.tile_keys) * (params.d_rounded + params.dv_rounded) /
         params.rates.sm_flops_per_us;
}

// What one SM takes to read some keys, while memory keeps up.
ATOMATTN_HD float reading_us(const PlanParams& params, float keys) {
  return keys * bytes_per_key(params) / params.rates.sm_bytes_per_us;
}

// The same while every other SM reads as well.
ATOMATTN_HD float crowded_reading_us(const PlanParams& params, float keys) {
  return fmaxf(reading_us(params, keys), keys * bytes_per_key(params) * params.num_sm / params.rates.bytes_per_us);
}

// An estimate for describing a plan. A crowded atom has only its share of the memory's speed.
inline float atom_us(const PlanParams& params, const Atom& atom, bool is_crowded) {
  const int keys = atom.key_end - atom.key_begin;
  const float memory_us = is_crowded ? crowded_reading_us(params, keys) : reading_us(params, keys);
  if (atom.is_narrow()) return memory_us + reading_us(params, narrow_atom_cost(params));
  const float overhead_us = (kWideAtomCost + (atom.num_parts > 1) * kWidePartCost) * wide_tile_us(params);
  return fmaxf(memory_us, divide_up(keys, params.tile_keys) * wide_tile_us(params)) + overhead_us;
}

}  // namespace atomattn::plan
