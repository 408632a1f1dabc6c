// The layout of a plan's one allocation.
#pragma once

#include <cstddef>

#include "atomattn/params.h"

namespace atomattn::plan {

// The work in a run of requests. Requests are summed with a scan, so each knows the work before it.
struct Work {
  int64_t narrow_length;  // narrow requests, laid end to end: keys, plus a fixed cost for each atom
  int64_t wide_units;     // row tiles times KV heads
  float wide_cost;        // in key tiles
  int32_t narrow_requests;
  int32_t longest_narrow;  // keys
  int32_t longest_wide;    // key tiles
  int32_t wide_grain;      // key tiles; the largest of the requests' shortest row tiles

  ATOMATTN_HD friend Work operator+(const Work& a, const Work& b) {
    return {a.narrow_length + b.narrow_length,
            a.wide_units + b.wide_units,
            a.wide_cost + b.wide_cost,
            a.narrow_requests + b.narrow_requests,
            greater(a.longest_narrow, b.longest_narrow),
            greater(a.longest_wide, b.longest_wide),
            greater(a.wide_grain, b.wide_grain)};
  }
};

// The wide atoms of a run of requests for each KV head, and those among them that write partial results.
struct WideCount {
  int32_t pieces, partial_pieces;

  ATOMATTN_HD friend WideCount operator+(const WideCount& a, const WideCount& b) {
    return {a.pieces + b.pieces, a.partial_pieces + b.partial_pieces};
  }
};

inline constexpr int kMaxRounds = 4;          // narrow segments for each SM
inline constexpr int kWidePartialsPerSm = 4;  // wide atoms that may write partial results
inline constexpr int kRanks = 1535;           // buckets of the sort that orders wide atoms
inline constexpr int kMaxMathWarps = 12;      // each counts its own rows' arrivals

struct Workspace {
  int max_wide_units, max_wide_partials, max_segments, max_atoms;
  int narrow_partial_stride;  // rows
  int first_wide_partial;     // the narrow partial rows come first

  // Read or written by the attention kernel.
  Schedule* schedule;
  Atom* atoms;
  uint8_t* covered;
  int32_t* block_table;
  uint32_t* arrivals;
  float *partial_stats, *partial_out;

  // The planner's own.
  Request* requests;
  Work* work_before;
  WideCount* wide_before;
  int64_t* cuts;

  size_t bytes = 0;

  explicit Workspace(const PlanParams& params) : base_(reinterpret_cast<uintptr_t>(params.workspace)) {
    const int64_t rows = int64_t(params.max_tokens) * params.h_h_k_ratio;
    // Small capacities need little scratch memory. DeepSpeed's atoms state none for their keys.
    const int64_t keys = !params.is_paged     ? params.page_size
                         : params.max_columns ? int64_t(params.max_columns) * params.page_size
                                              : kMaxLength;
    const int64_t key_tiles = lesser<int64_t>(keys, kMaxLength) / params.tile_keys + 1;
    max_segments =
        params.head_lanes * int(clamp<int64_t>(2 * key_tiles * lesser(params.max_requests * params.h_k, params.num_sm),
                                               1, kMaxRounds * params.num_sm / params.head_lanes));
    const bool merges = params.fixed_parts == 0, has_wide = rows > kNarrowRows || !merges;
    // Twice the rows: one bad offset can make requests overlap, and must not crowd out the others.
    max_wide_units = has_wide ? int(params.h_k * (2 * rows / params.tile_rows + params.max_requests)) : 0;
    max_wide_partials =
        merges ? int(lesser<int64_t>(kWidePartialsPerSm * params.num_sm, max_wide_units * (key_tiles - 1))) : 0;
    max_atoms = params.num_sm + max_wide_units * greater(params.fixed_parts, 1) + max_wide_partials + max_segments +
                params.max_requests * params.h_k;
    narrow_partial_stride = int(clamp<int64_t>(rows, kMaxMathWarps, kNarrowRows));
    first_wide_partial = merges * 2 * max_segments * narrow_partial_stride;
    const size_t partial_rows = first_wide_partial + size_t(max_wide_partials) * params.tile_rows;

    take(schedule, 1);
    take(atoms, max_atoms);
    take(covered, params.max_tokens);
    take(block_table, size_t(params.max_requests) * params.max_columns);
    take(arrivals, partial_rows);
    take(partial_stats, 2 * partial_rows);
    take(partial_out, partial_rows * params.dv_rounded);
    bytes += round_up(place_own_arrays(reinterpret_cast<char*>(base_ + bytes), params.max_requests), 256);
  }

  // Returns their size.
  ATOMATTN_HD size_t place_own_arrays(char* start, int num_requests) {
    requests = reinterpret_cast<Request*>(start);
    work_before = reinterpret_cast<Work*>(requests + num_requests);
    wide_before = reinterpret_cast<WideCount*>(work_before + num_requests + 1);
    cuts = reinterpret_cast<int64_t*>(wide_before + num_requests + 1);
    return reinterpret_cast<char*>(cuts + max_segments + 1) - start;
  }

 private:
  template <class T>
  void take(T*& array, size_t count) {
    array = reinterpret_cast<T*>(base_ + bytes);
    bytes += round_up(count * sizeof(T), 256);
  }

  uintptr_t base_;
};

}  // namespace atomattn::plan
