// What runs before the forward kernel in a call that has no plan.
#pragma once

#include "atomattn/core/counters.cuh"
#include "atomattn/core/rows.cuh"

namespace atomattn {

static ForwardArgs prepare_forward(const ForwardParams& params, const Destination& on) {
  zero_counters(params.arrivals, params.num_counters, on);
  ForwardArgs args(params);
  args.rule.lists = list_tiles(args, args.rule.mask, on);
  return args;
}

}  // namespace atomattn
