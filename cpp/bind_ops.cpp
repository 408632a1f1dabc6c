#include <pybind11/stl.h>

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "bind.h"
#include "launchers.h"
#include "tensors.h"

namespace atomattn {
namespace {

void bind_append(pybind11::module_& module) {
  auto scale = bind_struct<CacheScale>(module, "CacheScale");
  scale.def(pybind11::init([](float value, uintptr_t ptr, int stride) {
    return CacheScale{value, reinterpret_cast<const float*>(ptr), stride};
  }));
  ATOMATTN_FIELD(scale, value);
  ATOMATTN_FIELD(scale, ptr);
  ATOMATTN_FIELD(scale, stride);

  auto side = bind_struct<CacheWrite>(module, "CacheWrite");
  ATOMATTN_FIELD(side, new_ptr);
  ATOMATTN_FIELD(side, cache_ptr);
  ATOMATTN_FIELD(side, new_strides);
  ATOMATTN_FIELD(side, cache_strides);
  ATOMATTN_FIELD(side, d);
  ATOMATTN_FIELD(side, scale);

  auto rotary = bind_struct<Rotary>(module, "Rotary");
  ATOMATTN_FIELD(rotary, cos_ptr);
  ATOMATTN_FIELD(rotary, sin_ptr);
  ATOMATTN_FIELD(rotary, cos_strides);
  ATOMATTN_FIELD(rotary, sin_strides);
  ATOMATTN_FIELD(rotary, positions);
  ATOMATTN_FIELD(rotary, num_positions);
  ATOMATTN_FIELD(rotary, num_angles);
  ATOMATTN_FIELD(rotary, type);
  ATOMATTN_FIELD(rotary, interleaved);

  auto params = bind_struct<AppendParams>(module, "AppendParams");
  ATOMATTN_FIELD(params, k);
  ATOMATTN_FIELD(params, v);
  ATOMATTN_FIELD(params, q);
  ATOMATTN_FIELD(params, slots);
  ATOMATTN_FIELD(params, rotary);
  ATOMATTN_FIELD(params, num_tokens);
  ATOMATTN_FIELD(params, num_pages);
  ATOMATTN_FIELD(params, page_size);
  ATOMATTN_FIELD(params, h_k);
  ATOMATTN_FIELD(params, h);
  ATOMATTN_FIELD(params, new_type);
  ATOMATTN_FIELD(params, cache_type);

#ifdef ATOMATTN_ARCHS
  // The addresses go into a copy, because one struct serves every call with its layout.
  module.def("append_kv", [](AppendParams params, const std::array<uintptr_t, 5>& addresses,
                             const std::array<uintptr_t, 4>& rotary_addresses, const CacheScale& k_scale,
                             const CacheScale& v_scale, int device, uintptr_t stream) {
    set_pointers(addresses, params.k.new_ptr, params.v.new_ptr, params.k.cache_ptr, params.v.cache_ptr,
                 params.slots.ptr);
    set_pointers(rotary_addresses, params.q.cache_ptr, params.rotary.cos_ptr, params.rotary.sin_ptr,
                 params.rotary.positions.ptr);
    params.q.new_ptr = params.q.cache_ptr;
    params.k.scale = k_scale;
    params.v.scale = v_scale;
    launch_append(params, device, stream);
  });
#endif
}

void bind_merge(pybind11::module_& module) {
  auto state = bind_struct<MergeState>(module, "MergeState");
  ATOMATTN_FIELD(state, o_ptr);
  ATOMATTN_FIELD(state, lse_ptr);
  ATOMATTN_FIELD(state, o_strides);
  ATOMATTN_FIELD(state, lse_strides);
  ATOMATTN_FIELD(state, o_type);

  auto params = bind_struct<MergeParams>(module, "MergeParams");
  ATOMATTN_FIELD(params, merged);
  ATOMATTN_FIELD(params, rows);
  ATOMATTN_FIELD(params, d);
  // Setting the parts also sets their number, so that the two cannot disagree.
  params.def_readonly("num_parts", &MergeParams::num_parts);
  params.def_property(
      "parts",
      [](const MergeParams& self) { return std::vector(self.parts.begin(), self.parts.begin() + self.num_parts); },
      [](MergeParams& self, const std::vector<MergeState>& parts) {
        if (parts.size() > self.parts.size()) throw std::length_error("parts must number at most MAX_MERGE_PARTS");
        std::ranges::copy(parts, self.parts.begin());
        self.num_parts = parts.size();
      });
  module.attr("MAX_MERGE_PARTS") = kMaxMergeParts;

#ifdef ATOMATTN_ARCHS
  module.def("merge_states", &launch_merge);
#endif
}

void bind_sum(pybind11::module_& module) {
  auto gradient = bind_struct<SplitGradient>(module, "SplitGradient");
  ATOMATTN_FIELD(gradient, size);
  ATOMATTN_FIELD(gradient, head_stride);
  ATOMATTN_FIELD(gradient, num_parts);

  auto params = bind_struct<SumParams>(module, "SumParams");
  ATOMATTN_FIELD(params, gradients);
  ATOMATTN_FIELD(params, is_bf16);

#ifdef ATOMATTN_ARCHS
  module.def("sum_parts", [](SumParams params, const pybind11::tuple& tensors, int device, uintptr_t stream) {
    auto& [q, k, v] = params.gradients;
    point_at(tensors, q.parts, k.parts, v.parts, q.total, k.total, v.total);
    launch_sum_parts(params, device, stream);
  });
#endif
}

}  // namespace

void bind_ops(pybind11::module_& module) {
  pybind11::enum_<ElementType>(module, "ElementType")
      .value("float16", ElementType::float16)
      .value("bfloat16", ElementType::bfloat16)
      .value("float32", ElementType::float32)
      .value("float8_e4m3fn", ElementType::float8_e4m3fn)
      .value("float8_e5m2", ElementType::float8_e5m2);
  bind_append(module);
  bind_merge(module);
  bind_sum(module);
}

}  // namespace atomattn
