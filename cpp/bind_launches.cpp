// Launches of the planner and of the attention kernels.
#include <pybind11/stl.h>

#include <numbers>

#include "atomattn/plan/on_host.h"
#include "bind.h"
#include "launchers.h"
#include "registry.h"
#include "tensors.h"

namespace py = pybind11;

namespace atomattn {
namespace {

// Follows a workspace that has moved by `distance` bytes.
template <class... T>
void move_pointers(uintptr_t distance, T*&... pointers) {
  ((pointers = pointers ? reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(pointers) + distance) : nullptr), ...);
}

template <class... T>
bool are_aligned(const T*... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...) % 16 == 0;
}

// These two point the params at a call's tensors, and tell whether the kernels can use them where they lie.

bool place(ForwardParams& p, const py::tuple& tensors) {
  const auto stand_in = reinterpret_cast<uintptr_t>(p.workspace);
  point_at(tensors, p.q_ptr, p.k_ptr, p.v_ptr, p.o_ptr, p.softmax_lse_ptr, p.workspace, p.mask.ptr, p.mask.packed);
  move_pointers(reinterpret_cast<uintptr_t>(p.workspace) - stand_in, p.atoms, p.schedule, p.block_table, p.covered,
                p.sharers, p.token_keys, p.tree_bits, p.draws, p.listed_tiles, p.oaccum_ptr, p.partial_stats,
                p.arrivals);
  return are_aligned(p.q_ptr, p.k_ptr, p.v_ptr, p.o_ptr);
}

bool place(BackwardParams& p, const py::tuple& tensors) {
  const auto stand_in = reinterpret_cast<uintptr_t>(p.workspace);
  point_at(tensors, p.grad_o.ptr, p.q.ptr, p.k.ptr, p.v.ptr, p.o.ptr, p.grad_q.ptr, p.grad_k.ptr, p.grad_v.ptr,
           p.softmax_lse_ptr, p.grad_lse_ptr, p.workspace, p.mask.ptr, p.mask.packed);
  const uintptr_t distance = reinterpret_cast<uintptr_t>(p.workspace) - stand_in;
  move_pointers(distance, p.softmax_lse_log2_ptr, p.dsoftmax_sum, p.dq_accum_ptr, p.counters);
  for (Walk* walk : {&p.over_keys, &p.over_queries})
    move_pointers(distance, walk->atoms, walk->schedule, walk->covered, walk->token_keys, walk->draws,
                  walk->listed_tiles);
  return are_aligned(p.grad_o.ptr, p.q.ptr, p.k.ptr, p.v.ptr, p.o.ptr);
}

// Params are built once for each layout. A call brings only what changes, into its own copy of them. It returns false
// instead of launching if a tensor is misaligned.
template <class Params>
py::cpp_function launcher(const Params& model, int arch, int device) {
  return [=](const py::tuple& tensors, double scale, py::handle variants, uintptr_t stream) {
    Params params = model;
    if (!place(params, tensors)) return false;
    params.scale_softmax = float(scale);
    params.scale_softmax_log2 = float(scale * std::numbers::log2e);
    if (!variants.is_none()) params.variants = variants.cast<const Variants&>();
    launch_kernel(params, arch, device, stream);
    return true;
  };
}

// The addresses are those of the workspace and of the metadata. The device -1 is the host.
void update_plan(PlanParams p, Batch b, const std::array<uintptr_t, 6>& addresses, [[maybe_unused]] int device,
                 [[maybe_unused]] uintptr_t stream) {
  set_pointers(addresses, p.workspace, b.cu_seqlens_q.ptr, b.kv_lens.ptr, b.block_table.ptr, b.spans.first_row.ptr,
               b.tree_mask.first_row.ptr);
#ifdef ATOMATTN_ARCHS
  if (device >= 0) return plan_on_device(p, b, device, stream);
#endif
  plan::plan_on_host(p, b);
}

}  // namespace

void bind_launches(py::module_& module) {
  module.def("launcher", &launcher<ForwardParams>).def("launcher", &launcher<BackwardParams>);
  module.def("plan_on_host", &plan::plan_on_host).def("update_plan", &update_plan);
#ifdef ATOMATTN_ARCHS
  module.def("plan_on_device", &plan_on_device);
  module.def("pack_mask", [](Mask mask, const std::array<uintptr_t, 2>& addresses, int device, uintptr_t stream) {
    set_pointers(addresses, mask.ptr, mask.packed);
    pack_mask(mask, device, stream);
  });
#endif
}

}  // namespace atomattn
