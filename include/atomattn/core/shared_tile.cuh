// The layout of a tile in shared memory.
#pragma once

#include "atomattn/core/fragment.cuh"

namespace atomattn {

inline constexpr int kPanelColumns = 64;

// Panels of 64 columns, whose 128-byte rows are swizzled as TMA writes them and as wgmma and ldmatrix read them.
template <class Element_, int kRows_, int kColumns_>
struct alignas(1024) SharedTile {
  using Element = Element_;
  static constexpr int kRows = kRows_, kColumns = kColumns_, kPanels = kColumns / kPanelColumns;

  Element panels[kPanels][kRows][kPanelColumns];

  // The (row, column) view of some rows. The first must be a multiple of 8.
  template <int kCount>
  CUTE_DEVICE auto rows(int first) const {
    using Plain = Layout<Shape<Int<kCount>, Shape<Int<kPanelColumns>, Int<kPanels>>>,
                         Stride<Int<kPanelColumns>, Stride<Int<1>, Int<kRows * kPanelColumns>>>>;
    return make_tensor(cute::make_smem_ptr(panels[0][first]), composition(cute::Swizzle<3, 3, 3>{}, Plain{}));
  }
};

// How much of a tile's width the data fills. A raw tile takes every other panel: see core/fp8.cuh.
struct Columns {
  int count, is_raw;

  CUTE_DEVICE Columns(int count, int is_raw = 0) : count(count), is_raw(is_raw) {}

  CUTE_DEVICE bool takes(int panel) const { return panel % 2 == 0 || !is_raw; }
  CUTE_DEVICE int first_of(int panel) const {
    return panel < 2 ? panel * kPanelColumns : panel * kPanelColumns >> is_raw;
  }
};

}  // namespace atomattn
