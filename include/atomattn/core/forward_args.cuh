// From forward's params to its kernel's arguments.
#pragma once

#include "atomattn/core/counters.cuh"
#include "atomattn/core/fp8.cuh"
#include "atomattn/core/variants.cuh"

namespace atomattn {

// The params as a kernel takes them, with its divisions prepared.
struct ForwardArgs : ForwardParams {
  // What a plain call reads lies together, since each line of params costs a small call a cache miss.
  Divisor by_group, by_page, by_alignment;
  bool rows_form_boxes;  // whether any aligned 16 rows are a rectangle of tokens and heads
  bool varies_by_head;   // whether finishing a row takes more than out_scale
  bool has_rare_band;    // chunks, spans or a tree
  float out_scale;
  ScoreRule rule;
  int is_raw;  // 1 for an FP8 cache, whose strides here count pairs of its numbers
  Widening widening;

  explicit ForwardArgs(const ForwardParams& params)
      : ForwardParams(params),
        by_group(h_h_k_ratio),
        by_page(greater(page_size, 1)),
        by_alignment(key_alignment),
        rows_form_boxes((h_h_k_ratio & (h_h_k_ratio - 1)) == 0 && tile_rows % h_h_k_ratio == 0),
        varies_by_head(variants.sinks_ptr || variants.v_scale.ptr),
        has_rare_band(attention_chunk > 0 || token_keys),
        out_scale(Dropout(variants).scale * variants.v_scale.on_host()),
        rule(params, params),
        is_raw(kv_type != CacheType::like_q),
        widening(params) {
    for (int64_t* stride :
         {&k_batch_stride, &k_row_stride, &k_head_stride, &v_batch_stride, &v_row_stride, &v_head_stride})
      *stride >>= is_raw;
  }
};

// Also launches what a call without a plan needs first.
static ForwardArgs prepare_forward(const ForwardParams& params, const Destination& on) {
  zero_counters(params.arrivals, params.num_counters, on);
  ForwardArgs args(params);
  args.rule.lists = list_tiles(args, args.rule.mask, on);
  return args;
}

}  // namespace atomattn
