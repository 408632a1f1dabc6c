// The forward kernel's shape: its warps, its shared memory and the rings between them.
#pragma once

#include "atomattn/core/narrow.cuh"
#include "atomattn/sm90/ring.cuh"
#include "atomattn/tiles.h"

namespace atomattn::sm90 {

#ifndef Q_STAGES
#define Q_STAGES 2
#define K_STAGES 2
#define V_STAGES 3
#endif

template <class Element_, int kD_, int kDv_>
struct ForwardConfig {
  using Element = Element_;
  static constexpr int kD = kD_, kDv = kDv_;
  static constexpr int kRows = forward_tile(kD, kDv).rows, kKeys = forward_tile(kD, kDv).keys;

  // A first warpgroup schedules and loads. Each of the others multiplies 64 rows.
  static constexpr int kMathGroups = kRows / 64, kMathWarps = 4 * kMathGroups, kLoadingWarps = 3;
  static constexpr int kThreads = 128 * (1 + kMathGroups);
  static constexpr int kProducerRegisters = 56, kMathRegisters = 224;

  static constexpr int kAtomStages = 8;
  static constexpr int kQueryStages = kD == 64 ? 4 : kD == 128 ? Q_STAGES : 1;
  static constexpr int kKeyStages = kD == 64 ? 5 : kD == 128 ? K_STAGES : 2;
  static constexpr int kValueStages = kD == 64 ? 5 : kD == 128 ? V_STAGES : 2;

  using QueryTile = SharedTile<Element, kRows, kD>;
  using KeyTile = SharedTile<Element, kKeys, kD>;
  using ValueTile = SharedTile<Element, kKeys, kDv>;
};

template <class Config>
struct ForwardShared {
  typename Config::QueryTile queries[Config::kQueryStages];
  typename Config::KeyTile keys[Config::kKeyStages];
  typename Config::ValueTile values[Config::kValueStages];
  Atom atoms[Config::kAtomStages];
  typename NarrowExchange<Config::kDv>::Stats narrow_stats;

  RingBarriers<Config::kQueryStages> query_barriers;
  RingBarriers<Config::kKeyStages> key_barriers;
  RingBarriers<Config::kValueStages> value_barriers;
  RingBarriers<Config::kAtomStages> atom_barriers;
  Barrier chain_ending;  // the key loader tells the scheduler to draw
  int32_t unused;        // where prefetches land

  CUTE_DEVICE void init_barriers() {
    query_barriers.init(Config::kMathWarps);
    key_barriers.init(Config::kMathWarps);
    value_barriers.init(Config::kMathWarps);
    atom_barriers.init(Config::kMathWarps + Config::kLoadingWarps);
    if (lane_id() == 0) chain_ending.init(1);
    cutlass::arch::fence_barrier_init();
  }
};

// One warp's positions in the four rings.
template <class Config>
struct Rings {
  Cursor<Atom, Config::kAtomStages> atoms;
  Cursor<typename Config::QueryTile, Config::kQueryStages> queries;
  Cursor<typename Config::KeyTile, Config::kKeyStages> keys;
  Cursor<typename Config::ValueTile, Config::kValueStages> values;

  explicit CUTE_DEVICE Rings(ForwardShared<Config>& shared)
      : atoms(shared.atoms, shared.atom_barriers),
        queries(shared.queries, shared.query_barriers),
        keys(shared.keys, shared.key_barriers),
        values(shared.values, shared.value_barriers) {}
};

// Hardware barriers. Each math warpgroup has its own turn, from kFirstTurn on.
enum NamedBarrier : int { kNarrowMeeting = 1, kFirstTurn };

CUTE_DEVICE void sync_at(int barrier, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory"); }

CUTE_DEVICE void arrive_at(int barrier, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads)); }

}  // namespace atomattn::sm90
