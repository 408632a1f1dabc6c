// The frame of a persistent kernel whose four warps all load and all multiply. Two CTAs share an SM where its shared
// memory allows, so that one's waits and exponentials run beside the other's products.
#pragma once

#include "atomattn/core/gather.cuh"
#include "atomattn/core/queue.cuh"
#include "atomattn/plan/dense.h"

namespace atomattn::sm80 {

inline constexpr int kWarps = 4, kThreads = 32 * kWarps;
inline constexpr int kMostSharedBytes = 99 << 10;  // on sm86 and sm89

// Waits until at most kPending later groups of copies are on their way, for the whole CTA.
template <int kPending>
CUTE_DEVICE void wait_for_tiles() {
  cute::cp_async_wait<kPending>();
  __syncthreads();
}

// Each warp copies its share of a tile's rows. `address_of(row)` is as for gather_rows.
template <class Tile, class AddressOf>
CUTE_DEVICE void load_tile(Tile& tile, int warp, Columns columns, AddressOf address_of) {
  constexpr int kShare = greater(Tile::kRows / kWarps, 8);
  const int first = warp * kShare;
  if (first < Tile::kRows) gather_rows<kShare>(tile, first, address_of(first + lane_id() % kShare), columns);
}

// It lies in shared memory, to leave the registers to the maths.
struct AtomFinder {
  Atom atom;
  AtomQueues queues;
  int index;
  int32_t unused;  // where prefetches land

  // One warp calls this. It leaves an atom without rows when none remains.
  CUTE_DEVICE void find(const Walk& walk, bool is_first) {
    int next = blockIdx.x;
    if (walk.atoms) {
      AtomQueues own = is_first ? AtomQueues(walk.schedule) : queues;
      next = is_first ? own.first() : atom.next != kNoAtom ? atom.next : own.draw();
      __syncwarp();
      if (lane_id() == 0) queues = own;
    } else if (!is_first) {
      const unsigned drawn = gridDim.x + (walk.draws ? uniform(lane_id() == 0 ? atomicAdd(walk.draws, 1) : 0) : index);
      next = drawn < walk.num_atoms ? int(drawn) : kNoAtom;
      __syncwarp();
    }
    if (lane_id() > 0) return;
    index = next;
    atom = next == kNoAtom ? Atom{} : walk.atoms ? walk.atoms[next] : plan::dense_atom(walk, next);
  }
};

// Calls run(tiles, atom, unused) for each of this CTA's atoms.
template <class Tiles>
struct Cta {
  Tiles tiles;
  AtomFinder finder;

  template <class Run>
  static CUTE_DEVICE void for_each_atom(const Walk& walk, int warp, Run run) {
    static_assert(sizeof(Cta) <= kMostSharedBytes);
    extern __shared__ __align__(1024) char shared_bytes[];
    Cta& cta = *reinterpret_cast<Cta*>(shared_bytes);
    for (bool is_first = true;; is_first = false) {
      if (warp == 0) cta.finder.find(walk, is_first);
      __syncthreads();
      if (uniform(cta.finder.atom.num_rows) == 0) return;
      run(cta.tiles, cta.finder.atom, cta.finder.unused);
      cute::cp_async_fence();
      wait_for_tiles<0>();
    }
  }

  // Less the padding after the last member, which would cost the second CTA its place.
  static constexpr int kBytes = sizeof(Tiles) + sizeof(AtomFinder);
};

}  // namespace atomattn::sm80
