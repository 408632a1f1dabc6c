#include "atomattn/mask/pack.cuh"
#include "launchers.h"

namespace atomattn {

void pack_mask(const Mask& mask, int device, uintptr_t stream) { launch_pack_mask(mask, Destination(device, stream)); }

}  // namespace atomattn
