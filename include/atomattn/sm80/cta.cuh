// The frame of a persistent kernel whose warps all load and all multiply. Two CTAs of four warps share an SM where its
// shared memory allows, so that one's waits and exponentials run beside the other's products.
#pragma once

#include "atomattn/core/queue.cuh"
#include "atomattn/plan/dense.h"
#include "atomattn/sm80/loads.cuh"

namespace atomattn::sm80 {

inline constexpr int kWarps = 4;  // in forward

// For one CTA, and for each of two on sm80.
constexpr int most_shared_bytes(int arch) { return (arch == 86 ? 99 : 163) << 10; }
inline constexpr int kMostPairedBytes = 81 << 10;

// It lies in shared memory, to leave the registers to the maths. One warp calls its functions.
class AtomFinder {
 public:
  Atom atom;       // has no rows when none remains
  Atom next;       // has no rows unless `look_ahead` found it
  int32_t unused;  // where prefetches land

  CUTE_DEVICE void advance(const Walk& walk, bool is_first) {
    if (is_first || uniform(next.num_rows) == 0) find_next(walk, is_first);
    if (lane_id() > 0) return;
    atom = next;
    next.num_rows = 0;
    ends_plan_ = walk.atoms && atom.next == kNoAtom && !queues_.may_hold_more();
  }

  // Finds the next atom while this one's first tiles load. Near a launch's end the draw waits, which balances the SMs.
  CUTE_DEVICE void look_ahead(const Walk& walk) {
    const bool is_safe = walk.atoms ? atom.next != kNoAtom : !walk.draws || index_ + 4 * gridDim.x < walk.num_atoms;
    if (uniform(is_safe)) find_next(walk, false);
  }

  // Whether it is certain that no atom follows this one. Any warp may ask.
  CUTE_DEVICE bool is_last(const Walk& walk) const {
    return uniform(walk.atoms ? ends_plan_ : walk.num_atoms <= gridDim.x);
  }

 private:
  CUTE_DEVICE void find_next(const Walk& walk, bool is_first) {
    unsigned index = blockIdx.x;
    if (walk.atoms) {
      AtomQueues own = is_first ? AtomQueues(walk.schedule) : queues_;
      index = is_first ? own.first() : atom.next != kNoAtom ? atom.next : own.draw();
      __syncwarp();
      if (lane_id() == 0) queues_ = own;
    } else if (!is_first) {
      index = next_dense_index(walk, index_);
      __syncwarp();
    }
    if (lane_id() > 0) return;
    index_ = index;
    next = index >= walk.num_atoms ? Atom{} : walk.atoms ? walk.atoms[index] : plan::dense_atom(walk, index);
  }

  AtomQueues queues_;
  unsigned index_;
  bool ends_plan_;
};

// Calls run(tiles, atom, finder) for each of this CTA's atoms.
template <class Tiles>
struct Cta {
  Tiles tiles;
  AtomFinder finder;

  template <class Run>
  static CUTE_DEVICE void for_each_atom(const Walk& walk, int warp, Run run) {
    extern __shared__ __align__(1024) char shared_bytes[];
    // Compiled for a later GPU, each use of the array's own name would hold a register.
    Cta& cta =
        *static_cast<Cta*>(__cvta_shared_to_generic(uint32_t(opaque(cute::cast_smem_ptr_to_uint(shared_bytes)))));
    for (bool is_first = true;; is_first = false) {
      if (warp == 0) cta.finder.advance(walk, is_first);
      __syncthreads();
      if (uniform(cta.finder.atom.num_rows) == 0) return;
      run(cta.tiles, cta.finder.atom, cta.finder);
      cute::cp_async_fence();
      wait_for_tiles<0>();
    }
  }

  // Less the padding after the last member, which would cost the second CTA its place.
  static constexpr int kBytes = sizeof(Tiles) + sizeof(AtomFinder);
};

}  // namespace atomattn::sm80
