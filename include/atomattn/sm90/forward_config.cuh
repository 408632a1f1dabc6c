// The forward kernel's shape: its warps, its shared memory and the rings between them.
#pragma once

#include "atomattn/core/narrow_end.cuh"
#include "atomattn/sm90/scheduler.cuh"
#include "atomattn/sm90/tma.cuh"
#include "atomattn/tiles.h"

namespace atomattn::sm90 {

inline constexpr int kNarrowWarps = 8;

struct ForwardMaps {
  CUtensorMap keys, values;  // (row, head, page)
  CUtensorMap queries, out;  // (head, token, batch)
};

template <class Element_, int kD_, int kDv_, int kRows_, Features kFeatures_, int kMostColumns>
struct ForwardConfig {
  using Element = Element_;
  static constexpr int kD = kD_, kDv = kDv_;
  static constexpr int kUsed = lesser(kD, kMostColumns), kUsedV = lesser(kDv, kMostColumns);  // by wide products
  static constexpr Features kFeatures = kFeatures_;
  static constexpr int kRows = kRows_, kKeys = forward_tile(90, kD, kDv, kRows).keys;

  // A first warpgroup schedules and loads. Each of the others multiplies 64 rows.
  static constexpr int kMathGroups = kRows / 64, kMathWarps = 4 * kMathGroups, kLoadingWarps = 3;
  static constexpr int kThreads = 128 * (1 + kMathGroups);
  static constexpr bool kIsTight = kDv == 256 || (kFeatures == Features::all && (kMathGroups == 3 || kD > kDv));
  static constexpr int kMathRegisters = (kMathGroups == 3 ? 152 : 224) + (kIsTight ? 8 : 0);
  static constexpr int kProducerRegisters = (kMathGroups == 3 ? 512 : 504) - kMathGroups * kMathRegisters;

  static constexpr int kQueryStages = kD == 64 ? 3 : kD == 128 ? 2 : 1;
  static constexpr int kKeyStages = kD == 64 ? 4 : 2, kValueStages = kKeyStages;
  static constexpr bool kHasOutputTile = kD <= 128;

  // Narrow atoms need as many bytes in flight from an FP8 cache, so they fill a slot with two raw tiles where those
  // fit.
  static constexpr bool kDoublesRawTiles = kD % 128 == 0 && kDv % 128 == 0;

  static CUTE_DEVICE int is_raw(const ForwardArgs& args) { return kFeatures == Features::all ? args.is_raw : 0; }

  using QueryTile = SharedTile<Element, kRows, kD>;
  using KeyTile = SharedTile<Element, kKeys, kD>;
  using ValueTile = SharedTile<Element, kKeys, kDv>;
  using OutputTile = std::conditional_t<kHasOutputTile, SharedTile<Element, kRows, kDv>, cute::tuple<>>;
};

template <class Config>
struct ForwardShared {
  typename Config::QueryTile queries[Config::kQueryStages];
  typename Config::KeyTile keys[Config::kKeyStages];
  typename Config::ValueTile values[Config::kValueStages];
  typename Config::OutputTile output;
  typename NarrowExchange<Config::kDv, kNarrowWarps>::Stats
      narrow_stats[Config::kQueryStages];  // they live as long as a query slot

  RingBarriers<Config::kQueryStages> query_barriers;
  RingBarriers<Config::kKeyStages> key_barriers;
  RingBarriers<Config::kValueStages> value_barriers;
  Barrier raw_landed[2];  // of a wide atom's K and V
  AtomRing atoms;
  int32_t unused;  // where prefetches land

  CUTE_DEVICE void init_barriers() {
    query_barriers.init(Config::kMathWarps);
    key_barriers.init(Config::kMathWarps);
    value_barriers.init(Config::kMathWarps);
    raw_landed[0].init(1), raw_landed[1].init(1);
    atoms.init(Config::kMathWarps + Config::kLoadingWarps);
    cutlass::arch::fence_barrier_init();
  }
};

// One warp's positions in the four rings.
template <class Config>
struct Rings {
  AtomRing::Position atoms;
  Cursor<typename Config::QueryTile, Config::kQueryStages> queries;
  Cursor<typename Config::KeyTile, Config::kKeyStages> keys;
  Cursor<typename Config::ValueTile, Config::kValueStages> values;

  explicit CUTE_DEVICE Rings(ForwardShared<Config>& shared)
      : atoms(shared.atoms.start()),
        queries(shared.queries, shared.query_barriers),
        keys(shared.keys, shared.key_barriers),
        values(shared.values, shared.value_barriers) {}
};

}  // namespace atomattn::sm90
