// The warp that finds a CTA's atoms and hands them to the other warps.
#pragma once

#include "atomattn/core/prefetch.cuh"
#include "atomattn/core/queue.cuh"
#include "atomattn/launch.cuh"
#include "atomattn/plan/dense.h"
#include "atomattn/sm90/ring.cuh"

namespace atomattn::sm90 {

struct AtomRing {
  static constexpr int kStages = 3;  // loads that run further ahead only leave more maths for the launch's end
  using Position = Cursor<Atom, kStages>;

  Atom atoms[kStages];
  RingBarriers<kStages> barriers;
  Barrier chain_ending;

  CUTE_DEVICE void init(int reading_warps) {
    barriers.init(reading_warps);
    chain_ending.init(1);
  }

  CUTE_DEVICE Position start() { return {atoms, barriers}; }

  // Drawing late keeps the SMs balanced. So one loading warp arrives at `chain_ending` when this many of an atom's
  // tiles remain, which is enough to hide the draw and the next atom's first loads.
  static CUTE_DEVICE int draw_point(const Atom& atom, int num_tiles) {
    return atom.next == kNoAtom ? min(num_tiles, 2) : 0;
  }
};

// Waits for the next atom, and tells whether it is real.
CUTE_DEVICE bool has_work(const AtomRing::Position& atoms) { return uniform(atoms.wait_full().num_rows) > 0; }

// Whether the atom at this position is its CTA's last. That may wait for the draw.
CUTE_DEVICE bool is_last(AtomRing::Position atoms) {
  atoms.advance();
  return !has_work(atoms);
}

// Starts to bring the CTA's first atom and the schedule into L1, while the barriers are set up.
CUTE_DEVICE void prefetch_plan(const Walk& walk, int32_t& unused_shared) {
  if (!walk.atoms || threadIdx.x / 4 != 8) return;
  const void* record = threadIdx.x % 4 < 2 ? static_cast<const void*>(walk.atoms + blockIdx.x) : walk.schedule;
  prefetch_to_l1(static_cast<const int32_t*>(record)[threadIdx.x % 2 * 8], unused_shared);
}

// It reads the plan without waiting for the kernel before ours.
class Scheduler {
  static constexpr int kAtomWords = sizeof(Atom) / 4;

 public:
  CUTE_DEVICE Scheduler(const Walk& walk, AtomRing& ring)
      : walk_(walk), atoms_(ring.start()), chain_ending_(ring.chain_ending) {}

  // Calls `prefetch` on each atom of a plan.
  template <class Prefetch>
  CUTE_DEVICE void run(Prefetch prefetch) {
    walk_.atoms ? follow_plan(prefetch) : derive_atoms();
    Atom& stop = atoms_.wait_empty();
    if (lane_id() == 0) stop.num_rows = 0, stop.narrow = true;
    publish();
    wait_for_tensors();
  }

 private:
  template <class Prefetch>
  CUTE_DEVICE void follow_plan(Prefetch prefetch) {
    const auto word_of = [&](int atom) {
      return reinterpret_cast<const int*>(walk_.atoms + atom)[lane_id() % kAtomWords];
    };
    int word = word_of(blockIdx.x);
    AtomQueues queues(walk_.schedule);
    for (int atom = queues.first(); atom != kNoAtom;) {
      Atom& slot = atoms_.wait_empty();
      if (lane_id() < kAtomWords) reinterpret_cast<int*>(&slot)[lane_id()] = word;
      publish();
      prefetch(slot);
      atom = __shfl_sync(kAllLanes, word, offsetof(Atom, next) / 4);
      if (atom == kNoAtom && queues.may_hold_more()) {
        wait_to_draw();
        atom = queues.draw();
      }
      if (atom != kNoAtom) word = word_of(atom);
    }
  }

  CUTE_DEVICE void derive_atoms() {
    if (walk_.is_listed) wait_for_tensors();
    for (unsigned index = blockIdx.x; index < walk_.num_atoms;) {
      Atom atom = plan::dense_atom(walk_, index);
      if (!walk_.draws) atom.next = 0;  // any but kNoAtom
      Atom& slot = atoms_.wait_empty();
      if (lane_id() == 0) slot = atom;
      publish();
      if (walk_.draws) wait_to_draw();
      index = next_dense_index(walk_, index);
    }
  }

  CUTE_DEVICE void publish() {
    atoms_.full().arrive_as_warp();
    atoms_.advance();
  }

  CUTE_DEVICE void wait_to_draw() {
    wait_for_tensors();
    chain_ending_.await(phase_);
    phase_ ^= 1;
  }

  const Walk& walk_;
  AtomRing::Position atoms_;
  const Barrier& chain_ending_;
  uint32_t phase_ = 0;
};

}  // namespace atomattn::sm90
