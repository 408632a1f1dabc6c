#include <pybind11/stl.h>

#include <numbers>

#include "atomattn/plan/dense.h"
#include "atomattn/plan/on_host.h"
#include "atomattn/tiles.h"
#include "bind.h"
#include "launchers.h"
#include "registry.h"

namespace py = pybind11;

namespace atomattn {
namespace {

void bind_kernel_params(py::module_& module) {
  auto walk = bind_struct<Walk>(module, "Walk");
#define FIELD(name) ATOMATTN_FIELD(walk, name)
  FIELD(b), FIELD(total_q), FIELD(h_k), FIELD(h_h_k_ratio), FIELD(is_paged), FIELD(page_size), FIELD(box_rows);
  FIELD(tile_rows), FIELD(tile_keys), FIELD(window_size_left), FIELD(window_size_right), FIELD(is_causal);
  FIELD(num_sm), FIELD(atoms), FIELD(num_atoms), FIELD(schedule), FIELD(covered), FIELD(causal_offset);
  FIELD(num_splits), FIELD(partial_stride), FIELD(last_heads), FIELD(draws);
#undef FIELD

  auto forward = py::class_<ForwardParams, Walk>(module, "ForwardParams").def(py::init<>());
#define FIELD(name) ATOMATTN_FIELD(forward, name)
  FIELD(q_ptr), FIELD(q_batch_stride), FIELD(q_row_stride), FIELD(q_head_stride);
  FIELD(k_ptr), FIELD(k_batch_stride), FIELD(k_row_stride), FIELD(k_head_stride);
  FIELD(v_ptr), FIELD(v_batch_stride), FIELD(v_row_stride), FIELD(v_head_stride);
  FIELD(o_ptr), FIELD(o_batch_stride), FIELD(o_row_stride), FIELD(o_head_stride);
  FIELD(softmax_lse_ptr), FIELD(h), FIELD(num_pages), FIELD(d), FIELD(d_rounded), FIELD(dv), FIELD(dv_rounded);
  FIELD(scale_softmax), FIELD(scale_softmax_log2), FIELD(is_bf16), FIELD(workspace), FIELD(block_table);
  FIELD(oaccum_ptr), FIELD(partial_stats), FIELD(arrivals), FIELD(num_counters);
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
  FIELD(dsoftmax_sum), FIELD(dq_accum_ptr), FIELD(counters);
#undef FIELD

  auto tile = py::class_<Tile>(module, "Tile");
#define FIELD(name) ATOMATTN_FIELD(tile, name)
  FIELD(arch), FIELD(head_dim), FIELD(head_dim_v), FIELD(rows), FIELD(keys);
#undef FIELD
  module.def("forward_tile", &forward_tile).def("backward_tile", &backward_tile);
  module.def("can_fuse_backward", &can_fuse_backward);
}

void bind_plan_params(py::module_& module) {
  auto rates = py::class_<Rates>(module, "Rates");
#define FIELD(name) ATOMATTN_FIELD(rates, name)
  FIELD(sm_flops_per_us), FIELD(sm_bytes_per_us), FIELD(bytes_per_us);
#undef FIELD

  auto params = bind_struct<PlanParams>(module, "PlanParams");
#define FIELD(name) ATOMATTN_FIELD(params, name)
  FIELD(max_requests), FIELD(max_tokens), FIELD(max_columns), FIELD(h_k), FIELD(h_h_k_ratio);
  FIELD(is_paged), FIELD(d_rounded), FIELD(dv_rounded), FIELD(page_size), FIELD(box_rows), FIELD(tile_rows),
      FIELD(tile_keys);
  FIELD(window_size_left), FIELD(window_size_right), FIELD(is_causal), FIELD(fixed_parts), FIELD(head_lanes),
      FIELD(num_sm), FIELD(rates), FIELD(workspace);
#undef FIELD

  auto batch = bind_struct<Batch>(module, "Batch");
#define FIELD(name) ATOMATTN_FIELD(batch, name)
  FIELD(num_requests), FIELD(cu_seqlens_q), FIELD(kv_lens), FIELD(block_table), FIELD(block_table_row_stride);
  FIELD(num_columns), FIELD(cu_seqlens_k), FIELD(deepspeed_atoms);
#undef FIELD

  auto workspace = py::class_<plan::Workspace>(module, "Workspace").def(py::init<const PlanParams&>());
#define FIELD(name) ATOMATTN_FIELD(workspace, name)
  FIELD(bytes), FIELD(max_atoms), FIELD(schedule), FIELD(atoms), FIELD(covered), FIELD(arrivals);
  FIELD(block_table), FIELD(partial_stats), FIELD(partial_out);
#undef FIELD
}

// Read-only views of a plan, for the torch backend and for summaries.
void bind_atoms(py::module_& module) {
  auto request = py::class_<Request>(module, "Request");
#define FIELD(name) ATOMATTN_FIELD(request, name)
  FIELD(first_page), FIELD(batch), FIELD(first_token), FIELD(first_position), FIELD(first_key), FIELD(num_keys);
  FIELD(num_tokens);
#undef FIELD

  auto atom = py::class_<Atom>(module, "Atom").def_property_readonly("is_narrow", &Atom::is_narrow);
#define FIELD(name) ATOMATTN_FIELD(atom, name)
  FIELD(request), FIELD(first_row), FIELD(num_rows), FIELD(kv_head), FIELD(key_begin), FIELD(key_end);
  FIELD(part), FIELD(num_parts), FIELD(first_partial);
#undef FIELD

  // The chains of atoms that CTAs start with or draw. Both addresses are the host's.
  module.def("read_chains", [](uintptr_t schedule_address, uintptr_t atoms_address) {
    const auto* atoms = reinterpret_cast<const Atom*>(atoms_address);
    std::vector<std::vector<Atom>> chains(reinterpret_cast<const Schedule*>(schedule_address)->narrow.end);
    for (size_t head = 0; head < chains.size(); ++head) {
      for (int index = int(head); index != kNoAtom; index = atoms[index].next) chains[head].push_back(atoms[index]);
    }
    return chains;
  });

  module.def("dense_atom", &plan::dense_atom);

  // The ids of the pages that hold an atom's keys.
  module.def("read_pages", [](const ForwardParams& params, const Atom& atom) {
    const auto* pages =
        reinterpret_cast<const int32_t*>(reinterpret_cast<uintptr_t>(params.block_table) + 4 * atom.request.first_page);
    if (atom.key_begin == atom.key_end) return std::vector<int>();
    return std::vector<int>(pages + atom.key_begin / params.page_size,
                            pages + divide_up(atom.key_end, params.page_size));
  });

  // The first and one past the last of an atom's keys, for each of its rows.
  module.def("visible_keys", [](const Walk& params, const Atom& atom) {
    std::pair<std::vector<int>, std::vector<int>> ends;
    for (int row = atom.first_row; row < atom.first_row + atom.num_rows; ++row) {
      const Interval keys = Band::of(params).visible(atom, row / params.h_h_k_ratio);
      ends.first.push_back(keys.begin);
      ends.second.push_back(keys.end);
    }
    return ends;
  });
}

// Follows a workspace that has moved by `distance` bytes.
template <class... T>
void move_pointers(uintptr_t distance, T*&... pointers) {
  ((pointers = pointers ? reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(pointers) + distance) : nullptr), ...);
}

template <class... T>
void set_pointers(const std::array<uintptr_t, sizeof...(T)>& addresses, T*&... pointers) {
  int index = 0;
  ((pointers = reinterpret_cast<T*>(addresses[index++])), ...);
}

template <class Params>
void launch_scaled(Params& params, double scale, int arch, int device, uintptr_t stream) {
  params.scale_softmax = float(scale);
  params.scale_softmax_log2 = float(scale * std::numbers::log2e);
  launch_kernel(params, arch, device, stream);
}

// Params are built once for each layout. A call brings only what changes, into its own copy of them.

void forward(ForwardParams p, const std::array<uintptr_t, 5>& tensors, uintptr_t workspace, double scale, int arch,
             int device, uintptr_t stream) {
  set_pointers(tensors, p.q_ptr, p.k_ptr, p.v_ptr, p.o_ptr, p.softmax_lse_ptr);
  move_pointers(workspace - reinterpret_cast<uintptr_t>(p.workspace), p.atoms, p.schedule, p.block_table, p.covered,
                p.draws, p.oaccum_ptr, p.partial_stats, p.arrivals);
  launch_scaled(p, scale, arch, device, stream);
}

void backward(BackwardParams p, const std::array<uintptr_t, 10>& tensors, uintptr_t workspace, double scale, int arch,
              int device, uintptr_t stream) {
  set_pointers(tensors, p.grad_o.ptr, p.q.ptr, p.k.ptr, p.v.ptr, p.o.ptr, p.grad_q.ptr, p.grad_k.ptr, p.grad_v.ptr,
               p.softmax_lse_ptr, p.grad_lse_ptr);
  const uintptr_t distance = workspace - reinterpret_cast<uintptr_t>(p.workspace);
  move_pointers(distance, p.softmax_lse_log2_ptr, p.dsoftmax_sum, p.dq_accum_ptr, p.counters);
  for (Walk* walk : {&p.over_keys, &p.over_queries})
    move_pointers(distance, walk->atoms, walk->schedule, walk->covered, walk->draws);
  launch_scaled(p, scale, arch, device, stream);
}

}  // namespace

void bind_attention(py::module_& module) {
  bind_kernel_params(module);
  bind_plan_params(module);
  bind_atoms(module);
  module.attr("WIDE_ATOM_COST") = plan::kWideAtomCost;
  module.attr("WIDE_PART_COST") = plan::kWidePartCost;
  module.attr("WIDE_MERGE_COST") = plan::kWideMergeCost;
  module.attr("NARROW_ROWS") = kNarrowRows;
  module.attr("MAX_MATH_WARPS") = plan::kMaxMathWarps;
  module.def("forward", &forward).def("backward", &backward);
  module.def("plan_on_host", &plan::plan_on_host);
#ifdef ATOMATTN_ARCHS
  module.def("plan_on_device", &plan_on_device);
#endif
}

}  // namespace atomattn
