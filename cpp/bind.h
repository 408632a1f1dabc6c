// Helpers that show params structs to Python. Pointers cross the border as integers.
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <cstdint>
#include <type_traits>

namespace atomattn {

void bind_params(pybind11::module_& module);
void bind_atoms(pybind11::module_& module);
void bind_launches(pybind11::module_& module);
void bind_layouts(pybind11::module_& module);
void bind_locate(pybind11::module_& module);
void bind_ops(pybind11::module_& module);

template <class Class, class Struct, class Field>
void bind_field(Class& binding, const char* name, Field Struct::* field) {
  using Bound = typename Class::type;
  if constexpr (std::is_pointer_v<Field>) {
    binding.def_property(
        name, [field](const Bound& self) { return reinterpret_cast<uintptr_t>(self.*field); },
        [field](Bound& self, uintptr_t address) { self.*field = reinterpret_cast<Field>(address); });
  } else {
    binding.def_readwrite(name, field);
  }
}

// A struct that Python creates zeroed, or as a copy of another.
template <class Struct, class... Base>
pybind11::class_<Struct, Base...> bind_struct(pybind11::module_& module, const char* name) {
  return pybind11::class_<Struct, Base...>(module, name).def(pybind11::init<>()).def(pybind11::init<const Struct&>());
}

template <class... T>
void set_pointers(const std::array<uintptr_t, sizeof...(T)>& addresses, T*&... pointers) {
  int index = 0;
  ((pointers = reinterpret_cast<T*>(addresses[index++])), ...);
}

}  // namespace atomattn

#define ATOMATTN_FIELD(binding, name) bind_field(binding, #name, &decltype(binding)::type::name)
