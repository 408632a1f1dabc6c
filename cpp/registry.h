// The attention kernels in this build. Each instantiation adds itself when the module loads.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <vector>

namespace atomattn {

template <class Params>
struct Kernel {
  bool is_bf16;
  int d_rounded, dv_rounded;
  void (*launch)(const Params&, int device, uintptr_t stream);
};

template <class Params>
std::vector<Kernel<Params>>& kernels() {
  static std::vector<Kernel<Params>> table;
  return table;
}

template <class Launcher>
bool register_kernel() {
  kernels<typename Launcher::Params>().push_back({Launcher::kIsBf16, Launcher::kD, Launcher::kDv, &Launcher::launch});
  return true;
}

template <class Params>
void launch_kernel(const Params& params, int device, uintptr_t stream) {
  for (const Kernel<Params>& kernel : kernels<Params>()) {
    if (kernel.is_bf16 == params.is_bf16 && kernel.d_rounded == params.d_rounded &&
        kernel.dv_rounded == params.dv_rounded) {
      return kernel.launch(params, device, stream);
    }
  }
  throw std::runtime_error("this build has no kernel for this dtype and head size: rebuild without ATOMATTN_KERNELS");
}

}  // namespace atomattn
