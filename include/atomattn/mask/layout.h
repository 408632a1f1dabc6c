// A packed mask: a bit for each score, and a summary of each block of 32 x 32. It suits every tile shape.
#pragma once

#include <utility>

#include "atomattn/params.h"

namespace atomattn {

inline constexpr int kMaskBlock = 32;
inline constexpr int kPackedBlockBytes = 2 * 4 * (kMaskBlock + 1);  // its words and its flags, for each side

// What a block or a tile holds. Without kVisible it is skipped, and with nothing else it runs as if unmasked.
enum MaskFlags : uint32_t { kVisible = 1, kHidden = 2, kBiased = 4 };

// The mask as one walk sees it: its rows are queries, or keys if it is mirrored. An index past the end reads the last
// entry, which is also how a size of 1 broadcasts.
struct MaskSide : Mask {
  int row_blocks, column_blocks;
  int has_pairs;    // whether an aligned word holds the biases of two neighbouring keys
  uint32_t* words;  // [plane, column block, row], so that a warp's rows lie together
  uint8_t* blocks;  // [plane, row block, column block]

  MaskSide(const Mask& mask, bool is_mirrored) : Mask(mask) {
    const int64_t odd = reinterpret_cast<uintptr_t>(ptr) / 2 | (batches > 1) * batch_stride |
                        (heads > 1) * head_stride | (rows > 1) * row_stride;
    has_pairs =
        (type == MaskType::float16 || type == MaskType::bfloat16) && columns > 1 && column_stride == 1 && odd % 2 == 0;
    if (is_mirrored) {
      std::swap(rows, columns);
      std::swap(row_stride, column_stride);
    }
    row_blocks = divide_up(rows, kMaskBlock);
    column_blocks = divide_up(columns, kMaskBlock);
    words = static_cast<uint32_t*>(packed) + is_mirrored * planes() * row_blocks * column_blocks * (kMaskBlock + 1);
    blocks = reinterpret_cast<uint8_t*>(words + planes() * column_blocks * rows);
  }

  ATOMATTN_HD int64_t planes() const { return int64_t(batches) * heads; }
  ATOMATTN_HD int64_t plane(int batch, int head) const {
    return lesser(batch, batches - 1) * heads + lesser(head, heads - 1);
  }

  ATOMATTN_HD uint32_t& word(int64_t plane, int row, int column_block) const {
    return (words + plane * column_blocks * rows +
            lesser(row, rows - 1))[int64_t(lesser(column_block, column_blocks - 1)) * rows];
  }

  ATOMATTN_HD uint8_t& block(int64_t plane, int row_block, int column_block) const {
    return blocks[(plane * row_blocks + lesser(row_block, row_blocks - 1)) * column_blocks +
                  lesser(column_block, column_blocks - 1)];
  }

  // In elements, from `ptr` to a row of the mask itself.
  ATOMATTN_HD int64_t row_offset(int batch, int head, int row) const {
    return lesser(batch, batches - 1) * batch_stride + lesser(head, heads - 1) * head_stride +
           lesser(row, rows - 1) * row_stride;
  }
};

}  // namespace atomattn
