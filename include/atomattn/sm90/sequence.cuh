// TMA loads and stores that stop at a sequence's end, also where the next sequence follows it in a packed tensor.
//
// TMA clips only at the end of a dimension. So a packed tensor gets a huge dimension of rows, and a sequence takes its
// last ones. One more dimension then moves the address forward to the sequence's end, and another moves it back by the
// huge length, through a stride that wraps around. The base address has to stay inside the tensor: with one outside
// it, a box that lies wholly out of bounds faults.
#pragma once

#include "atomattn/params.h"
#include "atomattn/sm90/tma.cuh"

namespace atomattn::sm90 {

class Sequence {
  static constexpr int kHugeRows = kMaxLength;
  static constexpr int64_t kWrap = int64_t(1) << 33;  // times kHugeRows and two bytes, this is 2^64

 public:
  static CUtensorMap dense_map(const HeadTensor& t, int columns, int rows, int heads, int batch, int box_rows) {
    return make_tensor_map(t.ptr, columns,
                           {{rows, t.row_stride, box_rows}, {heads, t.head_stride}, {batch, t.batch_stride}, {1, 0}});
  }

  static CUtensorMap packed_map(const HeadTensor& t, int columns, int rows, int heads, int box_rows) {
    const int64_t stride = rows > 1 ? t.row_stride : 0;
    return make_tensor_map(t.ptr, columns,
                           {{kHugeRows, stride, box_rows},
                            {heads, t.head_stride},
                            {rows + 1, stride},
                            {kHugeRows + 1, kWrap - stride % kWrap}});
  }

  CUTE_DEVICE Sequence(bool is_packed, int batch, int first, int length)
      : first_row_(is_packed ? kHugeRows - length : 0),
        forward_(is_packed ? first + length : batch),
        back_(is_packed ? kHugeRows : 0) {}

  template <class Tile>
  CUTE_DEVICE void load(Tile& tile, const CUtensorMap& map, Barrier& full, int row, int head) const {
    load_tile(tile, map, full, first_row_ + row, head, forward_, back_);
  }

  template <class Tile>
  CUTE_DEVICE void store(const Tile& tile, const CUtensorMap& map, int row, int head) const {
    store_box(tile, 0, map, first_row_ + row, head, forward_, back_);
  }

  // Into L2.
  template <int kColumns>
  CUTE_DEVICE void prefetch(const CUtensorMap& map, int row, int head) const {
    if (cute::elect_one_sync()) {
      CUTE_UNROLL
      for (int column = 0; column < kColumns; column += kPanelColumns)
        cute::SM90_TMA_LOAD::PREFETCH::copy(&map, column, first_row_ + row, head, forward_, back_);
    }
    __syncwarp();
  }

 private:
  int first_row_, forward_, back_;
};

}  // namespace atomattn::sm90
