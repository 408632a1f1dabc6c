// Reads torch's tensors through its DLPack interface, which is faster than Python and needs no link to libtorch.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>

namespace atomattn {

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

// All zeros for None.
inline TensorView view_of(pybind11::handle tensor) {
  static const ExchangeApi* const api = [] {
    const pybind11::capsule capsule =
        pybind11::module_::import("torch").attr("Tensor").attr("__dlpack_c_exchange_api__");
    const auto* found = capsule.get_pointer<const ExchangeApi>();
    if (found->major_version != 1) throw pybind11::import_error("atomattn needs a torch that speaks DLPack 1.x");
    return found;
  }();
  TensorView view{};
  if (!tensor.is_none() && api->view(tensor.ptr(), &view) != 0) {
    PyErr_Clear();
    throw pybind11::type_error("not a strided tensor in memory");
  }
  return view;
}

template <class... T>
void point_at(const pybind11::tuple& tensors, T*&... pointers) {
  if (tensors.size() != sizeof...(T)) throw pybind11::value_error("a launch was given the wrong number of tensors");
  const auto address = [](const TensorView& view) { return reinterpret_cast<uintptr_t>(view.data) + view.byte_offset; };
  auto tensor = tensors.begin();
  ((pointers = reinterpret_cast<T*>(address(view_of(*tensor++)))), ...);
}

}  // namespace atomattn
