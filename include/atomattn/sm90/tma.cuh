// TMA on [batch, row, head, column] tensors of 16-bit elements.
#pragma once

#include <cuda.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "atomattn/core/gather.cuh"
#include "atomattn/cuda_call.h"
#include "atomattn/sm90/ring.cuh"

namespace atomattn::sm90 {

struct Extent {
  int64_t size, stride;
};

// A box is `box_rows` rows of one panel of a SharedTile. Coordinates go (column, row, head, batch), and what lies
// outside the tensor reads as zeros.
inline CUtensorMap make_tensor_map(const void* address, int columns, Extent rows, Extent heads, Extent batches, int box_rows) {
  static const auto encode = [] {
    void* function;
    check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault), "finding the driver's TMA encoder");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const auto bytes = [](Extent extent) { return cuuint64_t(extent.size > 1 ? 2 * extent.stride : 16); };
  const cuuint64_t sizes[] = {cuuint64_t(columns), cuuint64_t(rows.size), cuuint64_t(heads.size), cuuint64_t(batches.size)};
  const cuuint64_t strides[] = {bytes(rows), bytes(heads), bytes(batches)};
  const cuuint32_t box[] = {kPanelColumns, cuuint32_t(box_rows), 1, 1}, steps[] = {1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(address), sizes, strides, box, steps,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw std::runtime_error("encoding a tensor map: driver error " + std::to_string(status));
  return map;
}

using CacheHint = cute::TMA::CacheHintSm90;

struct BoxCorner {
  int row, head, batch;
};

// A whole warp calls this. The box lands in every panel of the tile, from `first_row` on.
template <class Tile>
CUTE_DEVICE void load_box(Tile& tile, int first_row, const CUtensorMap& map, BoxCorner corner, Barrier& full,
                          CacheHint hint = CacheHint::EVICT_NORMAL) {
  if (cute::elect_one_sync()) {
    CUTE_UNROLL
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      cute::SM90_TMA_LOAD_4D::copy(&map, reinterpret_cast<uint64_t*>(&full), uint64_t(hint), tile.panels[panel][first_row],
                                   panel * kPanelColumns, corner.row, corner.head, corner.batch);
    }
  }
  __syncwarp();
}

}  // namespace atomattn::sm90
