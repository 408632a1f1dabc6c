// A ring of shared-memory slots between writing warps and reading warps.
#pragma once

#include <cutlass/arch/barrier.h>

#include "atomattn/core/fragment.cuh"

namespace atomattn::sm90 {

#ifdef ATOMATTN_BOUNDED_WAITS
inline constexpr bool kBoundedWaits = true;
#else
inline constexpr bool kBoundedWaits = false;
#endif

struct Barrier : cutlass::arch::ClusterTransactionBarrier {
  // In a debug build a wait that never ends names its line, and stops the kernel.
  CUTE_DEVICE void await(uint32_t phase, int line = __builtin_LINE()) const {
    if constexpr (!kBoundedWaits) return wait(phase);
    const int64_t start = clock64();
    for (bool reported = false; !try_wait(phase);) {
      const int64_t waited = clock64() - start;
      if (waited > 2'000'000'000) __trap();
      if (waited > 1'000'000'000 && !reported && lane_id() == 0) {
        printf("CTA %d, warp %d hangs at line %d\n", blockIdx.x, threadIdx.x / 32, line);
        reported = true;
      }
    }
  }

  // One arrival for a warp whose lanes have all finished. A branch on the lane would make the compiler take the loop
  // around it for divergent, and keep wgmma descriptors out of the uniform registers.
  CUTE_DEVICE void arrive_as_warp() const {
    __syncwarp();
    asm volatile("{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
                     cute::cast_smem_ptr_to_uint(this))
                 : "memory");
  }

  // The same, on behalf of several warps.
  CUTE_DEVICE void arrive_as_warps(int count) const {
    __syncwarp();
    asm volatile("{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.shared::cta.b64 _, [%0], %1; }" ::"r"(
                     cute::cast_smem_ptr_to_uint(this)),
                 "r"(count)
                 : "memory");
  }

  // The same, for a warp that has asked TMA for this many bytes.
  CUTE_DEVICE void arrive_expecting(uint32_t bytes) const {
    __syncwarp();
    asm volatile(
        "{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1; }" ::"r"(
            cute::cast_smem_ptr_to_uint(this)),
        "r"(bytes)
        : "memory");
  }

  // Holds the barrier until this thread's cp.async copies have landed. It adds no arrival. As in CUTLASS's own
  // cp.async mainloop, wgmma then reads them without a proxy fence, which would wait for every store in flight.
  CUTE_DEVICE void track_async_copies() const {
    cutlass::arch::cpasync_barrier_arrive(reinterpret_cast<const uint64_t*>(this));
  }
};

template <int kStages>
struct RingBarriers {
  Barrier full[kStages], empty[kStages];

  CUTE_DEVICE void init(int reading_warps, int writing_warps = 1) {
    CUTE_UNROLL
    for (int stage = 0; stage < kStages; ++stage) full[stage].init(writing_warps), empty[stage].init(reading_warps);
  }
};

// A warp's position in a ring.
template <class Slot, int kStages>
class Cursor {
 public:
  CUTE_DEVICE Cursor(Slot (&slots)[kStages], RingBarriers<kStages>& barriers) : slots_(slots), barriers_(&barriers) {}

  CUTE_DEVICE int stage() const { return stage_; }
  CUTE_DEVICE int parity() const { return (stage_ + phase_ * kStages) % 2; }  // of the slots that it has passed
  CUTE_DEVICE Slot& slot() const { return slots_[stage_]; }
  CUTE_DEVICE Barrier& full() const { return barriers_->full[stage_]; }

  CUTE_DEVICE Slot& wait_full(int line = __builtin_LINE()) const {
    full().await(phase_, line);
    return slot();
  }

  CUTE_DEVICE Slot& wait_empty(int line = __builtin_LINE()) const {
    barriers_->empty[stage_].await(phase_ ^ 1, line);
    return slot();
  }

  // A reader is done with this slot, and moves on.
  CUTE_DEVICE void release() {
    barriers_->empty[stage_].arrive_as_warp();
    advance();
  }

  // The same, on behalf of several readers. The others `skip` the slot.
  CUTE_DEVICE void release_for(int readers) {
    barriers_->empty[stage_].arrive_as_warps(readers);
    advance();
  }

  // A barrier only tells odd laps from even ones. So before its next wait, a reader that skips must learn that the
  // skipped slots have been full.
  CUTE_DEVICE void skip(unsigned slots) {
    slots += stage_;
    stage_ = slots % kStages, phase_ ^= slots / kStages % 2;
  }

  CUTE_DEVICE void advance() {
    if (++stage_ == kStages) stage_ = 0, phase_ ^= 1;
  }

  // The position before this one, for a reader that has moved on without releasing it.
  CUTE_DEVICE Cursor behind() const {
    Cursor earlier = *this;
    earlier.stage_ = (stage_ == 0 ? kStages : stage_) - 1;
    earlier.phase_ ^= stage_ == 0;
    return earlier;
  }

 private:
  Slot* slots_;
  RingBarriers<kStages>* barriers_;
  int stage_ = 0;
  uint32_t phase_ = 0;
};

}  // namespace atomattn::sm90
