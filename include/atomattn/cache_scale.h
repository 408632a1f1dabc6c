#pragma once

#include "atomattn/portable.h"

namespace atomattn {

// What an FP8 cache's numbers are multiplied by. Zeros stand for 1.
struct CacheScale {
  float value;
  const float* ptr;  // or one for each KV head; a stride of 0 shares one
  int stride;

  ATOMATTN_HD float on_host() const { return value > 0 ? value : 1.f; }
  ATOMATTN_HD float on_device(int kv_head) const { return ptr ? ptr[kv_head * stride] : 1.f; }
};

}  // namespace atomattn
