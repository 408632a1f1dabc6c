// Runs the planner on the GPU in one launch: CTA 0 plans, while the others copy the block table.
#pragma once

#include "atomattn/launch.cuh"
#include "atomattn/plan/block_team.cuh"
#include "atomattn/plan/planner.h"

namespace atomattn::plan {

inline constexpr int kSharedRecordBytes = 94 << 10;
inline constexpr int kColumnsPerCopy = 4 * BlockTeam::kThreads;

ATOMATTN_HD int64_t num_copies(const Batch& batch) {
  return int64_t(divide_up(batch.num_columns, kColumnsPerCopy)) * batch.num_requests;
}

// The planner's records are searched again and again, so they lie in shared memory if they fit.
template <bool kRecordsFit>
static __global__ void __launch_bounds__(BlockTeam::kThreads, 1)
    plan_kernel(const __grid_constant__ PlanParams params, const __grid_constant__ Workspace workspace,
                const __grid_constant__ Batch batch) {
  wait_for_tensors();
  if (blockIdx.x == 0) {
    extern __shared__ __align__(16) char shared_records[];
    BlockTeam team;
    make_plan(team, Context(params, workspace, batch, kRecordsFit ? shared_records : workspace.records));
  } else {
    for (int64_t copy = blockIdx.x - 1; copy < num_copies(batch); copy += gridDim.x - 1) {
      const int first = int(copy / batch.num_requests) * kColumnsPerCopy;
      copy_pages(params, workspace, batch, int(copy % batch.num_requests), first + threadIdx.x, first + kColumnsPerCopy,
                 BlockTeam::kThreads);
    }
  }
  // An attention kernel that launches early reads the plan as soon as this grid has exited.
  __threadfence();
}

inline void launch_planner(const PlanParams& params, const Batch& batch, const Destination& on) {
  const Workspace workspace(params);
  const int ctas = 1 + int(lesser<int64_t>(num_copies(batch), params.num_sm));
  if (workspace.record_bytes(params, batch.num_requests) <= kSharedRecordBytes) {
    launch<plan_kernel<true>>(on, ctas, BlockTeam::kThreads, kSharedRecordBytes, params, workspace, batch);
  } else {
    launch<plan_kernel<false>>(on, ctas, BlockTeam::kThreads, 0, params, workspace, batch);
  }
}

}  // namespace atomattn::plan
