#include <pybind11/stl.h>

#include "atomattn/portable.h"
#include "bind.h"

namespace atomattn {

static void bind_int_vector(pybind11::module_& module) {
  auto vector = bind_struct<IntVector>(module, "IntVector");
  ATOMATTN_FIELD(vector, ptr);
  ATOMATTN_FIELD(vector, stride);
  ATOMATTN_FIELD(vector, is_int64);
}

}  // namespace atomattn

PYBIND11_MODULE(_C, module) {
  atomattn::bind_int_vector(module);
  atomattn::bind_params(module);
  atomattn::bind_atoms(module);
  atomattn::bind_launches(module);
  atomattn::bind_layouts(module);
  atomattn::bind_locate(module);
  atomattn::bind_ops(module);
#ifdef ATOMATTN_ARCHS
  module.attr("archs") = std::vector<int>{ATOMATTN_ARCHS};
#else
  module.attr("archs") = std::vector<int>{};
#endif
}
