// The structs that Python fills and the attention kernels take. Strides count elements.
#pragma once

#include "atomattn/atom.h"

namespace atomattn {

// A field that Flash_fwd_params also has keeps its name and meaning from there.
struct ForwardParams {
  const void *q_ptr, *k_ptr, *v_ptr;
  void* o_ptr;
  float* softmax_lse_ptr;  // contiguous [b, h, total_q], or null

  // In a paged cache, the batch stride of k and v steps from page to page.
  int64_t q_batch_stride, q_row_stride, q_head_stride;
  int64_t k_batch_stride, k_row_stride, k_head_stride;
  int64_t v_batch_stride, v_row_stride, v_head_stride;
  int64_t o_batch_stride, o_row_stride, o_head_stride;

  int32_t b, total_q;  // the extents of q; b is 1 unless q is dense
  int32_t h, h_k, h_h_k_ratio;
  int32_t d, d_rounded, dv, dv_rounded;
  int32_t num_pages, page_size;  // the first two extents of k and v
  int32_t box_rows;              // keys in one TMA box, or 1 to load without TMA
  int32_t tile_rows, tile_keys;
  bool is_paged;

  float scale_softmax, scale_softmax_log2;
  int32_t window_size_left, window_size_right;  // -1 is open
  bool is_causal;
  bool is_bf16;

  void* workspace;  // the allocation that holds the plan and the scratch memory below

  // A plan. Its live counts are in the schedule, and num_atoms is its capacity.
  const Atom* atoms;
  int32_t num_atoms;
  Schedule* schedule;
  const int32_t* block_table;  // null for DeepSpeed's atoms, whose page lists count from address 0
  const uint8_t* covered;  // for each token, whether it belongs to a request

  // Or, where `atoms` is null, a dense call of num_atoms atoms.
  int32_t causal_offset;
  int32_t num_splits, partial_stride;  // parts for each row tile, and scratch rows for each part
  int32_t section_heads;
  uint32_t* draws;       // CTAs draw their atoms from this counter, or take every num_sm-th if it is null
  int32_t num_counters;  // the launch zeroes this many, from `arrivals` on

  float* oaccum_ptr;       // partial results, in rows of dv_rounded
  float* partial_stats;    // the softmax's base and sum for each of those rows
  uint32_t* arrivals;      // a counter for each of those rows
  int32_t num_sm;
  int32_t debug_flags;
  int64_t* trace;
};

// What DeepSpeed's atom builder writes.
struct DeepSpeedAtom {
  const int32_t* block_idx_list;
  int32_t q_start_idx, q_len, kv_blocks, total_extent, global_q_idx, unused;
};
static_assert(sizeof(DeepSpeedAtom) == 32);

// One call's requests: lengths with a block table, offsets into packed keys, or DeepSpeed's atoms.
struct Batch {
  int32_t num_requests;
  IntVector cu_seqlens_q, kv_lens;
  IntVector block_table;  // its first row
  int64_t block_table_row_stride;
  int32_t num_columns;
  IntVector cu_seqlens_k;
  const DeepSpeedAtom* deepspeed_atoms;
};

// The device's speed, as the planner's cost model sees it.
struct Rates {
  float sm_flops_per_us;  // one SM on wide atoms
  float sm_bytes_per_us;  // one SM on narrow atoms, while memory keeps up
  float bytes_per_us;     // the whole device's memory
  float tune[8];
};

// What stays the same for a plan's lifetime.
struct PlanParams {
  int32_t max_requests, max_tokens, max_columns;
  int32_t h_k, h_h_k_ratio;
  int32_t d_rounded, dv_rounded;
  bool is_paged;
  int32_t page_size, box_rows;  // packed keys are one page
  int32_t tile_rows, tile_keys;
  int32_t window_size_left, window_size_right;
  bool is_causal;
  int32_t num_sm;
  Rates rates;
  void* workspace;  // plan/workspace.h lays it out
};

}  // namespace atomattn
