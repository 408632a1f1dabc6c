// TMA on tensors of 16-bit elements.
#pragma once

#include <cuda.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "atomattn/core/shared_tile.cuh"
#include "atomattn/cuda_call.h"
#include "atomattn/sm90/ring.cuh"

namespace atomattn::sm90 {

// One of a tensor's outer dimensions, and how much of it a box takes.
struct Extent {
  int64_t size, stride;
  int box = 1;
};

// The extents go from the innermost outwards. A box fills some rows of one panel of a SharedTile. What lies outside the
// tensor reads as zeros, and is not written. With `reads_ahead`, L2 fetches whole blocks of 256 bytes.
inline CUtensorMap make_tensor_map(const void* address, int columns, std::initializer_list<Extent> extents,
                                   bool reads_ahead = true) {
  static const auto encode = [] {
    void* function;
    check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
               "finding the driver's TMA encoder");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  cuuint64_t sizes[5] = {cuuint64_t(columns)}, strides[4];
  cuuint32_t box[5] = {kPanelColumns}, steps[5] = {1, 1, 1, 1, 1}, rank = 1;
  for (const Extent& extent : extents) {
    strides[rank - 1] = extent.size > 1 ? 2 * extent.stride : 16;
    sizes[rank] = extent.size;
    box[rank++] = extent.box;
  }
  CUtensorMap map;
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, const_cast<void*>(address), sizes, strides,
                                 box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 reads_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_NONE,
                                 CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw std::runtime_error("encoding a tensor map: driver error " + std::to_string(status));
  return map;
}

using CacheHint = cute::TMA::CacheHintSm90;

// One thread calls this. A box covers every panel that the columns take, from `first_row` on. `corner` is where it
// starts.
template <class Tile, class... Coordinates>
CUTE_DEVICE void load_box_alone(Tile& tile, int first_row, Columns columns, const CUtensorMap& map, Barrier& full,
                                CacheHint hint, Coordinates... corner) {
  CUTE_UNROLL
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    if (!columns.takes(panel)) continue;
    cute::SM90_TMA_LOAD::copy(&map, reinterpret_cast<uint64_t*>(&full), uint64_t(hint), tile.panels[panel][first_row],
                              columns.first_of(panel), corner...);
  }
}

// A whole warp calls each function below.

template <class Tile, class... Coordinates>
CUTE_DEVICE void load_tile(Tile& tile, const CUtensorMap& map, Barrier& full, Coordinates... corner) {
  if (cute::elect_one_sync()) load_box_alone(tile, 0, Tile::kColumns, map, full, CacheHint::EVICT_NORMAL, corner...);
  __syncwarp();
}

// Shows TMA and wgmma what this warp has written to shared memory.
CUTE_DEVICE void fence_own_writes() {
  cute::tma_store_fence();
  __syncwarp();
}

// Stores rows that this warp has written, or whose writers it has waited for.
template <class Tile, class... Coordinates>
CUTE_DEVICE void store_box(const Tile& tile, int first_row, const CUtensorMap& map, Coordinates... corner) {
  fence_own_writes();
  if (cute::elect_one_sync()) {
    CUTE_UNROLL
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      cute::SM90_TMA_STORE::copy(&map, tile.panels[panel][first_row], panel * kPanelColumns, corner...);
    }
    cute::tma_store_arrive();
  }
  __syncwarp();
}

// Adds floats that this warp has written and fenced to those at `target`.
CUTE_DEVICE void add_floats_async(void* target, const void* shared_source, int bytes) {
  if (bytes > 0 && cute::elect_one_sync()) {
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(target),
                 "r"(cute::cast_smem_ptr_to_uint(shared_source)), "r"(bytes)
                 : "memory");
    cute::tma_store_arrive();
  }
  __syncwarp();
}

// After this, the rows of this warp's earlier stores may be overwritten, but for those of the last kPending.
template <int kPending = 0>
CUTE_DEVICE void wait_for_stores_to_read() {
  cute::tma_store_wait<kPending>();
  __syncwarp();
}

}  // namespace atomattn::sm90
