// How the parts of a row meet in scratch memory, and who merges them.
//
// The last part to arrive can always merge. But all the rows of an atom would then fall to one SM, while the others
// have nothing left to do. So each row also has an owner among its parts, which may stay a little to merge it instead.
// An owner gives up after some microseconds, so nothing depends on CTAs being resident together.
#pragma once

#include "atomattn/core/partial_row.cuh"

namespace atomattn {

// Counts a row's parts. Whoever merges the row leaves it at 0, ready for the next launch.
struct Arrivals {
  static constexpr uint32_t kOwnerWaits = 1 << 16, kCount = kOwnerWaits - 1;

  uint32_t* word;

  // Publishes what the warp has stored, and sees what earlier arrivals have. Returns the word as it was.
  CUTE_DEVICE uint32_t add(uint32_t value) const {
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %0;" : "+r"(value) : "l"(word) : "memory");
    return value;
  }

  CUTE_DEVICE uint32_t look() const {
    uint32_t value;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    return value;
  }
};

// Each lane stands for one row, whose parts are adjacent rows of scratch memory. A whole warp calls the functions.
struct RowParts {
  static constexpr int kMostLooks = 32;

  int counter, first, count;

  // `index` counts among the rows whose scratch memory starts at `first_partial`.
  CUTE_DEVICE RowParts(int first_partial, int num_parts, int index)
      : counter(first_partial + index), first(first_partial + index * num_parts), count(num_parts) {}

  CUTE_DEVICE bool is_owned_by(const ForwardArgs& args, const RowPlace& place, int part) const {
    return unsigned(place.token * args.h_h_k_ratio + place.head) % unsigned(count) == part;
  }

  // Tells whether this lane's row is now the warp's to merge. Only a row's owner may wait.
  CUTE_DEVICE bool arrive(const ForwardParams& params, bool has_stored, bool waits) const {
    const Arrivals arrivals{params.arrivals + counter};
    __syncwarp();
    bool merges = has_stored && arrivals.add(waits ? 1 + Arrivals::kOwnerWaits : 1) == count - 1;
    __syncwarp();
    waits &= has_stored & !merges;
    // All lanes look, since a branch on the lane here would make ptxas take the whole kernel for divergent.
    CUTE_NO_UNROLL
    for (int looks = 0; looks < kMostLooks && __any_sync(kAllLanes, waits); ++looks) {
      const bool is_complete = (arrivals.look() & Arrivals::kCount) == count;
      merges |= waits & is_complete;
      waits &= !is_complete;
    }
    if (waits) merges = (arrivals.add(-Arrivals::kOwnerWaits) & Arrivals::kCount) == count;
    if (merges) *arrivals.word = 0;
    __syncwarp();
    return merges;
  }

  // Calls store(lane, result) for each lane that `merges`. A merge is bound by latency, and its code seldom lies in a
  // cache. So a few instructions load either many parts of one row, or a few parts of four rows.
  template <int kDv, class Store>
  CUTE_DEVICE void merge(const ForwardParams& params, bool merges, Store store) const {
    merge_by<kDv, 8>(params, __ballot_sync(kAllLanes, merges & count <= 8), store);
    merge_by<kDv, 32>(params, __ballot_sync(kAllLanes, merges & count > 8), store);
  }

 private:
  template <int kLanes>
  struct Neighbours {
    static constexpr int kLowLaneBit = 1, kHighLaneBit = kLanes / 2;
  };

  // Each row of `lanes` takes a team of kLanes.
  template <int kDv, int kLanes, class Store>
  CUTE_DEVICE void merge_by(const ForwardParams& params, uint32_t lanes, Store store) const {
    CUTE_NO_UNROLL
    while (lanes) {
      int row = 0;  // spare teams repeat the last
      CUTE_UNROLL
      for (int team = 0; team < 32 / kLanes; ++team, lanes &= lanes - 1)
        row = lanes && lane_id() >= team * kLanes ? __ffs(lanes) - 1 : row;
      store(row, add_parts<kDv, kLanes>(params, from_lane(first, row), from_lane(count, row)));
    }
  }

  // The order is fixed, so the bits do not depend on who merges. A team's lanes weigh one part each.
  template <int kDv, int kLanes>
  static CUTE_DEVICE PartialRow<kDv, kLanes> add_parts(const ForwardParams& params, int first, int count) {
    using Row = PartialRow<kDv, kLanes>;
    constexpr int kAtOnce = kLanes / 2;
    Row total;
    CUTE_NO_UNROLL
    for (int done = 0; __any_sync(kAllLanes, done < count); done += kAtOnce) {
      // Past the last part, that one is read again and given no weight. A branch would hold up the loads.
      const int own_part = done + lane_id() % kAtOnce;
      const RowStats stats = Row::load_stats(params, first + min(own_part, count - 1));
      typename Row::Share parts[kAtOnce];
      CUTE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) parts[i] = Row::load_values(params, first + min(done + i, count - 1));

      const float base = fmaxf(total.stats.base, reduce_row<Neighbours<kAtOnce>>(stats.base, Max{}));
      const float decay = fast_exp2(total.stats.base - base),
                  weight = own_part < count ? fast_exp2(stats.base - base) : 0.f;
      total.stats = {base, fmaf(weight, stats.sum, total.stats.sum * decay)};
      total.values.scale(decay);
      CUTE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) total.values.add(__shfl_sync(kAllLanes, weight, i, kAtOnce), parts[i]);
    }
    total.stats.sum = reduce_row<Neighbours<kAtOnce>>(total.stats.sum, cute::plus{});
    return total;
  }
};

}  // namespace atomattn
