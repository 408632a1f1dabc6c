// Runs the planner on the GPU in one launch: CTA 0 plans, while the others copy the block table.
#pragma once

#include <cub/block/block_scan.cuh>

#include "atomattn/cuda_call.h"
#include "atomattn/plan/planner.h"

namespace atomattn::plan {

inline constexpr int kPlannerThreads = 768;
inline constexpr int kSharedArrayBytes = 39 << 10;
inline constexpr int kColumnsPerCopy = 4 * kPlannerThreads;

struct BlockTeam {
  int* ranks;

  template <class Function>
  __device__ void for_each(int count, Function function) {
    for (int i = threadIdx.x; i < count; i += kPlannerThreads) function(i);
    __syncthreads();
  }

  template <class Function, class T>
  __device__ void scan(int count, Function value_of, T* before) {
    using Scan = cub::BlockScan<T, kPlannerThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ typename Scan::TempStorage storage;
    T carry{};
    for (int first = 0; first <= count; first += kPlannerThreads) {
      const int i = first + threadIdx.x;
      T sum, total;
      Scan(storage).ExclusiveScan(i < count ? value_of(i) : T{}, sum, T{}, [](T a, T b) { return a + b; }, total);
      if (i <= count) before[i] = carry + sum;
      carry = carry + total;
      __syncthreads();
    }
  }

  __device__ int increment(int& counter) { return atomicAdd(&counter, 1); }
};

static __global__ void __launch_bounds__(kPlannerThreads)
    plan_kernel(const __grid_constant__ PlanParams params, const __grid_constant__ Workspace workspace,
                const __grid_constant__ Batch batch) {
  if (blockIdx.x == 0) {
    __shared__ int ranks[kRanks + 1];
    BlockTeam team{ranks};
    // The planner's own arrays are searched again and again, so they stay in shared memory if they fit.
    __shared__ __align__(16) char own_arrays[kSharedArrayBytes];
    Workspace near = workspace;
    if (near.place_own_arrays(own_arrays, batch.num_requests) > kSharedArrayBytes) near = workspace;
    make_plan(team, params, near, batch);
  } else {
    const int64_t copies = int64_t(divide_up(batch.num_columns, kColumnsPerCopy)) * batch.num_requests;
    for (int64_t copy = blockIdx.x - 1; copy < copies; copy += gridDim.x - 1) {
      const int first = int(copy / batch.num_requests) * kColumnsPerCopy;
      copy_pages(params, workspace, batch, int(copy % batch.num_requests), first + threadIdx.x, first + kColumnsPerCopy,
                 kPlannerThreads);
    }
  }
  // An attention kernel that launches early reads the plan as soon as this grid has exited.
  __threadfence();
}

inline void launch_planner(const PlanParams& params, const Batch& batch, cudaStream_t stream) {
  const int64_t copies = int64_t(divide_up(batch.num_columns, kColumnsPerCopy)) * batch.num_requests;
  const int ctas = 1 + int(lesser<int64_t>(copies, 2 * params.num_sm));
  plan_kernel<<<ctas, kPlannerThreads, 0, stream>>>(params, Workspace(params), batch);
  check_cuda(cudaGetLastError(), "launching the planner");
}

}  // namespace atomattn::plan
