// The structs that Python fills and the attention kernels take. Strides count elements. A field that
// Flash_fwd_params or Flash_bwd_params also has keeps its name and meaning from there.
#pragma once

#include "atomattn/atom.h"
#include "atomattn/cache_scale.h"

namespace atomattn {

// Which keys a query sees. core/band.h applies it.
struct BandParams {
  int32_t window_size_left, window_size_right;  // -1 is open
  int32_t attention_chunk;                      // 0 is off
  int32_t key_alignment = 1;  // an atom's first key tile starts at a multiple of this; a power of two in backward
  bool is_causal;
  bool is_mirrored;  // queries and keys have swapped sides
  bool is_listed;    // under a mask, atoms count their keys along a list of tiles
};

// A row tile under a mask, and the part of a list of key tiles that it takes. See mask/lists.h.
struct ListedTile {
  int64_t list;
  int32_t tile, begin, end;
};

// How a launch's work is cut into atoms, and where its CTAs find them.
struct Walk : BandParams {
  int32_t b, total_q;  // the extents of q; b is 1 unless q is dense
  int32_t h_k, h_h_k_ratio;
  bool is_paged;
  int32_t page_size;  // contiguous keys are one long page
  int32_t box_rows;   // keys in one TMA box, or 1 to load without TMA
  int32_t tile_rows, tile_keys;
  int32_t num_sm;  // CTAs to launch

  // A plan. Its live counts are in the schedule, and num_atoms is its capacity.
  const Atom* atoms;
  int32_t num_atoms;
  Schedule* schedule;
  const uint8_t* covered;  // for each token, whether it belongs to a request
  const Sharer* sharers;
  // With spans or a tree mask, the interval of keys that each query sees. A mirrored plan has only the spans here.
  const Interval* token_keys;
  // A tree's nodes see their request's new keys through these bits instead.
  const uint32_t* tree_bits;
  int32_t tree_words;  // for each token

  // Or, where `atoms` is null, a dense call of num_atoms atoms.
  int32_t causal_offset;
  int32_t num_splits, partial_stride;  // parts for each row tile, and scratch rows for each part
  int32_t last_heads;                  // see order_work
  bool reverses_heads;                 // the launch sets this
  uint32_t* draws;                     // CTAs draw their atoms from this counter, or take every num_sm-th if it is null

  // Under a mask, tile_list_bytes of memory. A launch fills it, and the two counts, which are 1 where it broadcasts.
  ListedTile* listed_tiles;
  int32_t listed_batches, listed_heads;
};

// What changes the scores or the weights, beside the scale and a mask. Zeros turn each off.
struct Variants {
  float softcap;
  const float *alibi_slopes_ptr, *sinks_ptr;  // contiguous [h]
  double p_dropout;
  const void* dropout_seed_ptr;  // 64 bits; with dropout, key_alignment must be a multiple of 16
  CacheScale k_scale, v_scale;   // forward only
};

enum class MaskType { boolean, float16, bfloat16, float32 };

// A dense call's [batch, head, query, key] mask, with a size of 1 where it broadcasts. Zeros turn it off.
struct Mask {
  const void* ptr;  // once it is packed, only a float mask's biases are read from here
  void* packed;     // kPackedBlockBytes for each of its blocks, which mask/pack.cuh fills
  MaskType type;
  int32_t batches, heads, rows, columns;
  int64_t batch_stride, head_stride, row_stride, column_stride;
};

enum class CacheType { like_q, e4m3, e5m2 };

struct ForwardParams : Walk {
  const void *q_ptr, *k_ptr, *v_ptr;
  void* o_ptr;
  float* softmax_lse_ptr;  // contiguous [b, h, total_q], or null

  // In a paged cache, the batch stride of k and v steps from page to page.
  int64_t q_batch_stride, q_row_stride, q_head_stride;
  int64_t k_batch_stride, k_row_stride, k_head_stride;
  int64_t v_batch_stride, v_row_stride, v_head_stride;
  int64_t o_batch_stride, o_row_stride, o_head_stride;

  int32_t h, num_pages;
  int32_t d, d_rounded, dv, dv_rounded;
  float scale_softmax, scale_softmax_log2;
  bool is_bf16;
  CacheType kv_type;  // FP8 needs a paged cache, whose head sizes and strides are multiples of 16
  Variants variants;
  Mask mask;

  void* workspace;             // the allocation that holds the plan and all that follows
  const int32_t* block_table;  // null for DeepSpeed's atoms, whose page lists count from address 0
  float* oaccum_ptr;           // partial results, in rows of dv_rounded
  float* partial_stats;        // the softmax's base and sum for each of those rows
  uint32_t* arrivals;          // a counter for each of those rows
  int32_t num_counters;        // a dense launch zeroes this many, from `arrivals` on
};

// A [batch, row, head, column] tensor with contiguous columns.
struct HeadTensor {
  void* ptr;
  int64_t batch_stride, row_stride, head_stride;
};

struct BackwardParams {
  HeadTensor q, k, v, o, grad_o;
  // A walk with several parts gives each part a head of its own in its gradients, for the caller to sum.
  HeadTensor grad_q, grad_k, grad_v;
  const float *softmax_lse_ptr, *grad_lse_ptr;  // contiguous [b, h, seqlen_q]; the second may be null

  int32_t b, seqlen_q, seqlen_k;  // packed sequences are one batch entry
  int32_t h, h_k;
  int32_t d, d_rounded, dv, dv_rounded;
  float scale_softmax, scale_softmax_log2;
  bool is_bf16;
  Variants variants;  // the sinks are in the LSE already
  Mask mask;

  // The walk over keys is a forward walk with queries and keys swapped, and so with a mirrored band. Neither packs
  // the heads of a group into rows.
  Walk over_keys, over_queries;

  void* workspace;                             // the allocation that holds the plans and all that follows
  float *softmax_lse_log2_ptr, *dsoftmax_sum;  // like the LSE; the second is rowsum(grad_o * o) - grad_lse
  // Where the walk over keys adds up grad_q, in any order. If null, the walk over queries computes it instead.
  float* dq_accum_ptr;
  uint32_t* counters;  // one for each pass over a dense walk
  bool side_by_side;   // whether both walks share a launch, where there is a kernel for that
};

// What DeepSpeed's atom builder writes.
struct DeepSpeedAtom {
  const int32_t* block_idx_list;
  int32_t q_start_idx, q_len, kv_blocks, total_extent, global_q_idx, unused;
};
static_assert(sizeof(DeepSpeedAtom) == 32);

// A matrix of integers or booleans, with a row for each token. It has no rows if the caller gives none.
struct TokenTable {
  IntVector first_row;
  int64_t row_stride;
  int32_t rows, columns;

  ATOMATTN_HD int64_t integer(int row, int column) const { return first_row.at_offset(offset(row, column)); }
  ATOMATTN_HD bool flag(int row, int column) const {
    return static_cast<const uint8_t*>(first_row.ptr)[offset(row, column)];
  }
  ATOMATTN_HD int64_t offset(int row, int column) const { return row * row_stride + column * first_row.stride; }
};

// One call's requests: lengths with a block table, offsets into packed keys, or DeepSpeed's atoms.
struct Batch {
  int32_t num_requests;
  IntVector cu_seqlens_q, kv_lens;
  IntVector block_table;  // its first row
  int64_t block_table_row_stride;
  int32_t num_columns;
  IntVector cu_seqlens_k;
  const DeepSpeedAtom* deepspeed_atoms;
  TokenTable spans, tree_mask;
  bool may_repeat;  // the workspace holds a plan, which stays if it is still right
};

// The device's speed, as the planner's cost model sees it.
struct Rates {
  float sm_flops_per_us;  // one SM on wide atoms
  float sm_bytes_per_us;  // one SM on narrow atoms, while memory keeps up
  float bytes_per_us;     // the whole device's memory
};

// What stays the same for a plan's lifetime.
struct PlanParams : BandParams {
  int32_t max_requests, max_tokens, max_columns;
  int32_t h_k, h_h_k_ratio;
  int32_t d_rounded, dv_rounded;
  int32_t kv_element_bytes;
  bool is_paged, shares_prefixes;
  bool has_spans;
  int32_t tree_words;           // of 32 bits, for each token's row of a tree mask
  int32_t page_size, box_rows;  // packed keys are one page
  int32_t tile_rows, tile_keys;
  // If positive, every request is cut as a wide one, into this many parts that the kernel does not merge.
  int32_t fixed_parts;
  int32_t head_lanes;  // neighbouring KV heads whose narrow atoms run side by side; it divides h_k
  int32_t num_sm;
  Rates rates;
  void* workspace;  // plan/workspace.h lays it out

  ATOMATTN_HD bool has_token_keys() const { return has_spans || tree_words > 0; }
};

}  // namespace atomattn
