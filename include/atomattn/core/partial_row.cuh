// The result of some of a row's keys, as a team of lanes holds it, and how it reaches scratch memory or the output.
#pragma once

#include "atomattn/core/rows.cuh"
#include "atomattn/core/softmax.cuh"

namespace atomattn {

// A lane's share of a row: runs of adjacent columns, which it moves with one instruction each.
template <int kDv, int kLanes>
struct RowShare {
  static constexpr int kCount = kDv / kLanes, kRun = kCount % 4 == 0 ? 4 : 2, kRuns = kCount / kRun;
  using Run = std::conditional_t<kRun == 4, float4, float2>;

  Run runs[kRuns];

  // Of the first run. The others follow every kLanes runs.
  static CUTE_DEVICE int first_column() { return lane_id() % kLanes * kRun; }

  CUTE_DEVICE float& operator[](int i) { return reinterpret_cast<float*>(runs)[i]; }
  CUTE_DEVICE float operator[](int i) const { return reinterpret_cast<const float*>(runs)[i]; }

  CUTE_DEVICE void add(float weight, const RowShare& other) {
    CUTE_UNROLL
    for (int i = 0; i < kCount; ++i) (*this)[i] = fmaf(weight, other[i], (*this)[i]);
  }

  CUTE_DEVICE void scale(float factor) {
    CUTE_UNROLL
    for (int i = 0; i < kCount; ++i) (*this)[i] *= factor;
  }
};

template <int kDv, int kLanes = 32>
struct PartialRow {
  using Share = RowShare<kDv, kLanes>;

  RowStats stats = RowStats::empty();
  Share values{};  // a weighted sum, not yet normalized

  static CUTE_DEVICE float* values_at(const ForwardParams& params, int partial) {
    return params.oaccum_ptr + int64_t(partial) * kDv;
  }

  static CUTE_DEVICE RowStats& stats_at(const ForwardParams& params, int partial) {
    return reinterpret_cast<RowStats*>(params.partial_stats)[partial];
  }

  // Loads go past L1, which may hold these rows from before another SM wrote them.
  static CUTE_DEVICE RowStats load_stats(const ForwardParams& params, int partial) {
    const float2 stats = __ldcg(reinterpret_cast<float2*>(&stats_at(params, partial)));
    return {stats.x, stats.y};
  }

  static CUTE_DEVICE Share load_values(const ForwardParams& params, int partial) {
    Share share;
    CUTE_UNROLL
    for (int run = 0; run < Share::kRuns; ++run) share.runs[run] = __ldcg(own_runs(params, partial) + kLanes * run);
    return share;
  }

  CUTE_DEVICE void store(const ForwardParams& params, int partial) const {
    if (Share::first_column() == 0) stats_at(params, partial) = stats;
    CUTE_UNROLL
    for (int run = 0; run < Share::kRuns; ++run) own_runs(params, partial)[kLanes * run] = values.runs[run];
    __syncwarp();
  }

 private:
  static CUTE_DEVICE typename Share::Run* own_runs(const ForwardParams& params, int partial) {
    return reinterpret_cast<typename Share::Run*>(params.oaccum_ptr + Share::first_column() + int64_t(partial) * kDv);
  }
};

// What a finished row's weighted sum is multiplied by, and its LSE.
struct RowResult {
  float factor, lse;
};

CUTE_DEVICE RowResult finish_row(const ForwardArgs& args, RowStats stats, const Atom& atom, int head) {
  float factor = args.out_scale;
  if (__builtin_expect(args.varies_by_head, false)) {
    factor *= args.variants.v_scale.on_device(atom.kv_head);
    if (const float* sinks = args.variants.sinks_ptr) {
      if (stats.sum == 0) return {0.f, sinks[head]};
      const float sink = sinks[head] * float(M_LOG2E), base = fmaxf(stats.base, sink);
      const float decay = fast_exp2(stats.base - base);
      stats = {base, stats.sum * decay + fast_exp2(sink - base)};
      factor *= decay;
    }
  }
  return {factor * stats.normalizer(), stats.lse()};
}

// Each lane knows where one row goes, so a warp works out all its rows' addresses at once.
template <class Element>
struct RowOutputs {
  RowPlace place;
  Element* address;

  CUTE_DEVICE RowOutputs(const ForwardParams& params, const RowPlace& place)
      : place(place), address(place.exists ? place.out<Element>(params) : nullptr) {}

  // Each team finishes the row of one lane.
  template <int kDv, int kLanes>
  CUTE_DEVICE void store(const ForwardArgs& args, const Atom& atom, int lane, PartialRow<kDv, kLanes> row) const {
    using Share = RowShare<kDv, kLanes>;
    using Rounded = std::conditional_t<Share::kRun == 4, uint2, uint32_t>;
    const int column = Share::first_column(), head = from_lane(place.head, lane);
    const auto target = reinterpret_cast<Element*>(from_lane(reinterpret_cast<uintptr_t>(address), lane));
    const auto [factor, lse] = finish_row(args, row.stats, atom, head);
    row.values.scale(factor);
    Rounded rounded[Share::kRuns];
    CUTE_UNROLL
    for (int i = 0; i < Share::kCount; i += 2)
      reinterpret_cast<uint32_t*>(rounded)[i / 2] = pack<Element>(row.values[i], row.values[i + 1]);
    const int columns_left = target ? args.dv - column : 0;
    CUTE_UNROLL
    for (int run = 0; run < Share::kRuns; ++run) {
      if (run * kLanes * Share::kRun < columns_left)
        __stcg(reinterpret_cast<Rounded*>(target + column) + run * kLanes, rounded[run]);
    }
    if (__builtin_expect(args.softmax_lse_ptr != nullptr, false)) {
      const RowPlace own{place.batch, from_lane(place.token, lane), head};
      if (target && column == 0) own.store_lse(reread(args), lse);
    }
    __syncwarp();
  }
};

}  // namespace atomattn
