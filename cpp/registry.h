// The attention kernels in this build. Each instantiation adds itself when the module loads.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <vector>

namespace atomattn {

template <class Params>
struct Kernel {
  int arch;
  bool (*serves)(const Params&);
  void (*launch)(const Params&, int device, uintptr_t stream);
};

template <class Params>
std::vector<Kernel<Params>>& kernels() {
  static std::vector<Kernel<Params>> table;
  return table;
}

template <class Params>
bool register_kernel(int arch, bool (*serves)(const Params&), void (*launch)(const Params&, int, uintptr_t)) {
  kernels<Params>().push_back({arch, serves, launch});
  return true;
}

template <class Params>
void launch_kernel(const Params& params, int arch, int device, uintptr_t stream) {
  for (const Kernel<Params>& kernel : kernels<Params>()) {
    if (kernel.arch == arch && kernel.serves(params)) return kernel.launch(params, device, stream);
  }
  throw std::runtime_error("this build has no kernel for this dtype and head size: rebuild without ATOMATTN_KERNELS");
}

}  // namespace atomattn
