// The key under which launches are remembered for their tensors' layouts.
#include <string>

#include "bind.h"
#include "tensors.h"

namespace py = pybind11;

namespace atomattn {
namespace {

// Equal for tensors of the same devices, dtypes, shapes and strides. An entry may be None.
py::bytes layout_key(const py::tuple& tensors) {
  std::string key;
  key.reserve(80 * tensors.size());
  const auto append = [&](const auto* values, int count) {
    key.append(reinterpret_cast<const char*>(values), count * sizeof(*values));
  };
  for (const py::handle tensor : tensors) {
    const TensorView view = view_of(tensor);
    append(&view.kind, 1);
    if (view.kind.rank == 0) continue;
    append(view.shape, view.kind.rank);
    append(view.strides, view.kind.rank);
  }
  return py::bytes(key);
}

}  // namespace

void bind_layouts(py::module_& module) { module.def("layout_key", &layout_key); }

}  // namespace atomattn
