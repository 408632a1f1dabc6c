// The layout of a plan's one allocation.
#pragma once

#include <cstddef>

#include "atomattn/plan/records.h"

namespace atomattn::plan {

inline constexpr int kSegmentsPerSm = 4;      // of narrow work
inline constexpr int kWidePartialsPerSm = 4;  // wide atoms that may write partial results
inline constexpr int kLeastSharedKeys = 256;  // fewer come from L2 about as fast as a merge takes
inline constexpr int kMaxSharedRows = 1 << 17;

// A split atom's first partial row is a multiple of four, so its rows' counters can be cleared four at a time.
struct alignas(16) FourCounters {
  uint32_t by_row[4];
};

// What Plan.update_if_changed compares a batch with.
struct LastBatch {
  int32_t num_requests;
  bool is_plain;  // whether the plan follows from its requests alone
};

struct Workspace {
  int max_wide_units, max_wide_partials, max_shared_atoms, max_segments, max_atoms;

  // The rows for partial results: first those of narrow atoms, then those of wide ones, and last the sharers' slots.
  // The last two kinds compete for the same rows.
  int narrow_partial_stride, first_wide_partial, partial_rows;

  // Read or written by the attention kernel.
  Schedule* schedule;
  Atom* atoms;
  uint8_t* covered;
  int32_t* block_table;
  Interval* token_keys;
  uint32_t* tree_bits;
  Sharer* sharers;
  uint32_t* arrivals;
  float *partial_stats, *partial_out;

  // The planner's own.
  int32_t* depths;
  LastBatch* last_batch;
  Request* last_requests;
  char* records;

  size_t bytes = 0;

  explicit Workspace(const PlanParams& params) : base_(reinterpret_cast<uintptr_t>(params.workspace)) {
    const int64_t rows = int64_t(params.max_tokens) * params.h_h_k_ratio, heads = params.h_k * params.h_h_k_ratio;
    const int64_t units = int64_t(params.max_requests) * params.h_k;
    // Small capacities need little scratch memory. DeepSpeed's atoms state none for their keys.
    const int64_t keys = !params.is_paged     ? params.page_size
                         : params.max_columns ? int64_t(params.max_columns) * params.page_size
                                              : kMaxLength;
    const int64_t key_tiles = lesser<int64_t>(keys, kMaxLength) / params.tile_keys + 1;
    max_segments = params.head_lanes * int(clamp<int64_t>(2 * key_tiles * lesser<int64_t>(units, params.num_sm), 1,
                                                          kSegmentsPerSm * params.num_sm / params.head_lanes));
    const bool merges = params.fixed_parts == 0, has_wide = rows > kNarrowRows || !merges;
    // Twice the rows: one bad offset can make requests overlap, and must not crowd out the others.
    max_wide_units = has_wide ? int(params.h_k * (2 * rows / params.tile_rows + params.max_requests)) : 0;
    max_wide_partials =
        merges ? int(lesser<int64_t>(kWidePartialsPerSm * params.num_sm, max_wide_units * (key_tiles - 1))) : 0;
    int64_t wide_rows = max_wide_partials * params.tile_rows;

    const bool can_share = params.shares_prefixes && merges && params.max_columns > 0 && params.max_requests > 1 &&
                           keys > kLeastSharedKeys && params.h_h_k_ratio <= kNarrowRows;
    const int split_shared_atoms = int(lesser<int64_t>(2 * params.num_sm, units * key_tiles));
    max_shared_atoms = can_share ? int(2 * units) + split_shared_atoms : 0;
    if (can_share) {
      // Every decode can share at least one part.
      wide_rows = greater(wide_rows, split_shared_atoms * lesser<int64_t>(rows, params.tile_rows)) +
                  2 * lesser<int64_t>(params.max_requests * heads, kMaxSharedRows);
    }

    max_atoms = params.num_sm + max_wide_units * greater(params.fixed_parts, 1) + max_wide_partials + max_shared_atoms +
                max_segments + int(units);
    narrow_partial_stride = int(lesser<int64_t>(round_up(rows, 4), kNarrowRows));
    first_wide_partial = merges * 2 * max_segments * narrow_partial_stride;
    partial_rows = first_wide_partial + int(wide_rows);

    const size_t tree_tokens = params.tree_words > 0 ? params.max_tokens : 0;
    take(schedule, 1);
    take(atoms, max_atoms);
    take(covered, params.max_tokens);
    take(block_table, size_t(params.max_requests) * params.max_columns);
    take(token_keys, params.has_spans && params.is_mirrored ? params.page_size
                     : params.has_spans                     ? params.max_tokens
                                                            : tree_tokens);
    take(tree_bits, tree_tokens * params.tree_words);
    take(sharers, can_share ? max_slots(params) : 0);
    take(arrivals, partial_rows);
    take(partial_stats, 2 * size_t(partial_rows));
    take(partial_out, size_t(partial_rows) * params.dv_rounded);
    take(depths, tree_tokens);
    take(last_batch, 1);
    take(last_requests, params.max_requests);
    take(records, record_bytes(params, params.max_requests));
  }

  ATOMATTN_HD bool can_share() const { return max_shared_atoms > 0; }

  ATOMATTN_HD int max_slots(const PlanParams& params) const {
    return (partial_rows - first_wide_partial) / (params.h_k * params.h_h_k_ratio);
  }

  ATOMATTN_HD Records records_at(char* start, const PlanParams& params, int num_requests) const {
    Records placed;
    placed.place(start, num_requests, max_segments, params.has_token_keys(), can_share());
    return placed;
  }

  size_t record_bytes(const PlanParams& params, int num_requests) const {
    return Records().place(reinterpret_cast<char*>(base_), num_requests, max_segments, params.has_token_keys(),
                           can_share());
  }

 private:
  template <class T>
  void take(T*& array, size_t count) {
    array = reinterpret_cast<T*>(base_ + bytes);
    bytes += round_up(count * sizeof(T), 256);
  }

  uintptr_t base_;
};

// All that the planner's functions work on.
struct Context : Records {
  const PlanParams& params;
  const Workspace& workspace;
  const Batch& batch;

  ATOMATTN_HD Context(const PlanParams& params, const Workspace& workspace, const Batch& batch, char* records)
      : Records(workspace.records_at(records, params, batch.num_requests)),
        params(params),
        workspace(workspace),
        batch(batch) {}

  ATOMATTN_HD const Work& all_work() const { return work_before[batch.num_requests]; }

  ATOMATTN_HD bool is_narrow(const Request& request) const {
    return request.num_tokens * params.h_h_k_ratio <= kNarrowRows && params.fixed_parts == 0;
  }

  ATOMATTN_HD RowTiles row_tiles(int index) const { return {params, requests[index], requests[index].reach}; }
};

}  // namespace atomattn::plan
