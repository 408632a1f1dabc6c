// The structs that Python fills, and the constants that its builders share with the planner.
#include "atomattn/mask/lists.h"
#include "atomattn/plan/strategy.h"
#include "atomattn/tiles.h"
#include "bind.h"

namespace py = pybind11;

namespace atomattn {
namespace {

void bind_variants(py::module_& module) {
  py::enum_<CacheType>(module, "CacheType")
      .value("like_q", CacheType::like_q)
      .value("float8_e4m3fn", CacheType::e4m3)
      .value("float8_e5m2", CacheType::e5m2);

  auto variants = bind_struct<Variants>(module, "Variants");
#define FIELD(name) ATOMATTN_FIELD(variants, name)
  FIELD(softcap), FIELD(alibi_slopes_ptr), FIELD(sinks_ptr), FIELD(p_dropout), FIELD(dropout_seed_ptr);
  FIELD(k_scale), FIELD(v_scale);
#undef FIELD

  py::enum_<MaskType>(module, "MaskType")
      .value("bool", MaskType::boolean)
      .value("float16", MaskType::float16)
      .value("bfloat16", MaskType::bfloat16)
      .value("float32", MaskType::float32);

  auto mask = bind_struct<Mask>(module, "Mask");
#define FIELD(name) ATOMATTN_FIELD(mask, name)
  FIELD(ptr), FIELD(packed), FIELD(type), FIELD(batches), FIELD(heads), FIELD(rows), FIELD(columns);
  FIELD(batch_stride), FIELD(head_stride), FIELD(row_stride), FIELD(column_stride);
#undef FIELD
  module.def("tile_list_bytes", &tile_list_bytes);
  module.attr("MASK_BLOCK") = kMaskBlock;
  module.attr("PACKED_BLOCK_BYTES") = kPackedBlockBytes;
}

void bind_kernel_params(py::module_& module) {
  auto band = py::class_<BandParams>(module, "BandParams");
#define FIELD(name) ATOMATTN_FIELD(band, name)
  FIELD(window_size_left), FIELD(window_size_right), FIELD(attention_chunk), FIELD(key_alignment), FIELD(is_causal);
  FIELD(is_mirrored);
#undef FIELD
  band.def("copy_band", [](BandParams& self, const BandParams& other) { self = other; });

  auto walk = bind_struct<Walk, BandParams>(module, "Walk");
#define FIELD(name) ATOMATTN_FIELD(walk, name)
  FIELD(b), FIELD(total_q), FIELD(h_k), FIELD(h_h_k_ratio), FIELD(is_paged), FIELD(page_size), FIELD(box_rows);
  FIELD(tile_rows), FIELD(tile_keys);
  FIELD(num_sm), FIELD(atoms), FIELD(num_atoms), FIELD(schedule), FIELD(covered), FIELD(causal_offset);
  FIELD(num_splits), FIELD(partial_stride), FIELD(last_heads), FIELD(draws), FIELD(listed_tiles);
  FIELD(sharers), FIELD(token_keys), FIELD(tree_bits), FIELD(tree_words);
#undef FIELD

  auto forward = py::class_<ForwardParams, Walk>(module, "ForwardParams").def(py::init<>());
#define FIELD(name) ATOMATTN_FIELD(forward, name)
  FIELD(q_ptr), FIELD(q_batch_stride), FIELD(q_row_stride), FIELD(q_head_stride);
  FIELD(k_ptr), FIELD(k_batch_stride), FIELD(k_row_stride), FIELD(k_head_stride);
  FIELD(v_ptr), FIELD(v_batch_stride), FIELD(v_row_stride), FIELD(v_head_stride);
  FIELD(o_ptr), FIELD(o_batch_stride), FIELD(o_row_stride), FIELD(o_head_stride);
  FIELD(softmax_lse_ptr), FIELD(h), FIELD(num_pages), FIELD(d), FIELD(d_rounded), FIELD(dv), FIELD(dv_rounded);
  FIELD(scale_softmax), FIELD(scale_softmax_log2), FIELD(is_bf16), FIELD(workspace), FIELD(block_table);
  FIELD(oaccum_ptr), FIELD(partial_stats), FIELD(arrivals), FIELD(num_counters), FIELD(kv_type), FIELD(variants),
      FIELD(mask);
#undef FIELD

  auto tensor = bind_struct<HeadTensor>(module, "HeadTensor");
#define FIELD(name) ATOMATTN_FIELD(tensor, name)
  FIELD(ptr), FIELD(batch_stride), FIELD(row_stride), FIELD(head_stride);
#undef FIELD

  auto backward = bind_struct<BackwardParams>(module, "BackwardParams");
#define FIELD(name) ATOMATTN_FIELD(backward, name)
  FIELD(q), FIELD(k), FIELD(v), FIELD(o), FIELD(grad_o), FIELD(grad_q), FIELD(grad_k), FIELD(grad_v);
  FIELD(softmax_lse_ptr), FIELD(grad_lse_ptr), FIELD(b), FIELD(seqlen_q), FIELD(seqlen_k), FIELD(h), FIELD(h_k);
  FIELD(d), FIELD(d_rounded), FIELD(dv), FIELD(dv_rounded), FIELD(scale_softmax), FIELD(scale_softmax_log2);
  FIELD(is_bf16), FIELD(over_keys), FIELD(over_queries), FIELD(workspace), FIELD(softmax_lse_log2_ptr);
  FIELD(dsoftmax_sum), FIELD(dq_accum_ptr), FIELD(counters), FIELD(side_by_side), FIELD(variants), FIELD(mask);
#undef FIELD

  auto tile = py::class_<Tile>(module, "Tile");
#define FIELD(name) ATOMATTN_FIELD(tile, name)
  FIELD(arch), FIELD(head_dim), FIELD(head_dim_v), FIELD(rows), FIELD(keys), FIELD(warps);
#undef FIELD
  module.def("forward_tile", &forward_tile).def("backward_tile", &backward_tile);
  module.def("can_fuse_backward", &can_fuse_backward);
}

void bind_plan_params(py::module_& module) {
  auto rates = py::class_<Rates>(module, "Rates");
#define FIELD(name) ATOMATTN_FIELD(rates, name)
  FIELD(sm_flops_per_us), FIELD(sm_bytes_per_us), FIELD(bytes_per_us);
#undef FIELD

  auto params = bind_struct<PlanParams, BandParams>(module, "PlanParams");
#define FIELD(name) ATOMATTN_FIELD(params, name)
  FIELD(max_requests), FIELD(max_tokens), FIELD(max_columns), FIELD(h_k), FIELD(h_h_k_ratio);
  FIELD(is_paged), FIELD(d_rounded), FIELD(dv_rounded), FIELD(page_size), FIELD(box_rows), FIELD(tile_rows),
      FIELD(tile_keys);
  FIELD(fixed_parts), FIELD(head_lanes), FIELD(num_sm), FIELD(rates), FIELD(workspace);
  FIELD(kv_element_bytes), FIELD(shares_prefixes), FIELD(has_spans), FIELD(tree_words);
#undef FIELD

  auto table = bind_struct<TokenTable>(module, "TokenTable");
#define FIELD(name) ATOMATTN_FIELD(table, name)
  FIELD(first_row), FIELD(row_stride), FIELD(rows), FIELD(columns);
#undef FIELD

  auto batch = bind_struct<Batch>(module, "Batch");
#define FIELD(name) ATOMATTN_FIELD(batch, name)
  FIELD(num_requests), FIELD(cu_seqlens_q), FIELD(kv_lens), FIELD(block_table), FIELD(block_table_row_stride);
  FIELD(num_columns), FIELD(cu_seqlens_k), FIELD(deepspeed_atoms), FIELD(spans), FIELD(tree_mask), FIELD(may_repeat);
#undef FIELD

  auto workspace = py::class_<plan::Workspace>(module, "Workspace").def(py::init<const PlanParams&>());
#define FIELD(name) ATOMATTN_FIELD(workspace, name)
  FIELD(bytes), FIELD(max_atoms), FIELD(schedule), FIELD(atoms), FIELD(covered), FIELD(arrivals);
  FIELD(block_table), FIELD(token_keys), FIELD(tree_bits), FIELD(sharers), FIELD(partial_stats), FIELD(partial_out);
#undef FIELD
}

}  // namespace

void bind_params(py::module_& module) {
  bind_variants(module);
  bind_kernel_params(module);
  bind_plan_params(module);
  module.attr("WIDE_ATOM_COST") = plan::kWideAtomCost;
  module.attr("WIDE_PART_COST") = plan::kWidePartCost;
  module.attr("WIDE_MERGE_COST") = plan::kWideMergeCost;
  module.attr("OWNED_MERGE_COST") = plan::kOwnedMergeCost;
  module.attr("NARROW_ROWS") = kNarrowRows;
}

}  // namespace atomattn
