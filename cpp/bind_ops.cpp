#include <pybind11/stl.h>

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "bind.h"
#include "ops.h"

namespace atomattn {
namespace {

void bind_append(pybind11::module_& module) {
  auto side = bind_struct<CacheWrite>(module, "CacheWrite");
  ATOMATTN_FIELD(side, new_ptr);
  ATOMATTN_FIELD(side, cache_ptr);
  ATOMATTN_FIELD(side, new_strides);
  ATOMATTN_FIELD(side, cache_strides);
  ATOMATTN_FIELD(side, d);

  auto params = bind_struct<AppendParams>(module, "AppendParams");
  ATOMATTN_FIELD(params, k);
  ATOMATTN_FIELD(params, v);
  ATOMATTN_FIELD(params, slots);
  ATOMATTN_FIELD(params, num_tokens);
  ATOMATTN_FIELD(params, num_pages);
  ATOMATTN_FIELD(params, page_size);
  ATOMATTN_FIELD(params, h_k);

#ifdef ATOMATTN_ARCHS
  // The addresses go into a copy, because one struct serves every call with its layout.
  module.def("append_kv", [](AppendParams params, uintptr_t k, uintptr_t v, uintptr_t k_cache, uintptr_t v_cache,
                             uintptr_t slots, int device, uintptr_t stream) {
    params.k.new_ptr = reinterpret_cast<const void*>(k);
    params.v.new_ptr = reinterpret_cast<const void*>(v);
    params.k.cache_ptr = reinterpret_cast<void*>(k_cache);
    params.v.cache_ptr = reinterpret_cast<void*>(v_cache);
    params.slots.ptr = reinterpret_cast<const void*>(slots);
    launch_append(params, device, stream);
  });
#endif
}

void bind_merge(pybind11::module_& module) {
  pybind11::enum_<ElementType>(module, "ElementType")
      .value("float16", ElementType::float16)
      .value("bfloat16", ElementType::bfloat16)
      .value("float32", ElementType::float32);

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

}  // namespace

void bind_ops(pybind11::module_& module) {
  bind_append(module);
  bind_merge(module);
}

}  // namespace atomattn
