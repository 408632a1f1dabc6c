// Reads tensors' layouts through DLPack's C interface, which is several times faster than their Python attributes.
#include <string>

#include "bind.h"

namespace py = pybind11;

namespace atomattn {
namespace {

// What is needed here of DLPack 1.x, whose ABI fixes both structs.
struct TensorView {
  void* data;
  struct {
    int32_t device_type, device_index, rank;
    uint32_t dtype;
  } kind;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct ExchangeApi {
  uint32_t major_version, minor_version;
  void *older_api, *allocate, *export_owned, *import_owned;
  int (*view)(void* tensor, TensorView* result);
};

// Equal for tensors of the same devices, dtypes, shapes and strides. An entry may be None.
py::bytes layout_key(const ExchangeApi& api, const py::tuple& tensors) {
  std::string key;
  key.reserve(80 * tensors.size());
  const auto append = [&](const auto* values, int count) {
    key.append(reinterpret_cast<const char*>(values), count * sizeof(*values));
  };
  for (const py::handle tensor : tensors) {
    TensorView view{};
    if (!tensor.is_none() && api.view(tensor.ptr(), &view) != 0) {
      PyErr_Clear();
      throw py::type_error("not a strided tensor in memory");
    }
    append(&view.kind, 1);
    if (view.kind.rank == 0) continue;
    append(view.shape, view.kind.rank);
    append(view.strides, view.kind.rank);
  }
  return py::bytes(key);
}

}  // namespace

void bind_layouts(py::module_& module) {
  module.def("layout_reader", [](const py::capsule& exchange_api) {
    const auto* api = exchange_api.get_pointer<const ExchangeApi>();
    if (api->major_version != 1) throw py::import_error("atomattn needs a torch that speaks DLPack 1.x");
    return py::cpp_function([api](const py::tuple& tensors) { return layout_key(*api, tensors); });
  });
}

}  // namespace atomattn
