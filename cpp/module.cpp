#include <pybind11/stl.h>

#include "bind.h"

PYBIND11_MODULE(_C, module) {
  atomattn::bind_attention(module);
#ifdef ATOMATTN_ARCHS
  module.attr("archs") = std::vector<int>{ATOMATTN_ARCHS};
#else
  module.attr("archs") = std::vector<int>{};
#endif
}
